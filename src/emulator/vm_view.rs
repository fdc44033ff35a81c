//! Reading instances: one, a listing and a machine type.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::call::Call;
use super::cloud::Payload;
use super::errors::{Problem, Reply};
use super::listing::Row;
use super::properties::known_machine_type;
use super::wire::{Object, PROJECT_NUMBER, Wanted, items, public_id, timestamp};
use crate::machines::{self, GpuModel};
use crate::world::{Kind, Maintenance, Scope, Status, Vm, Zone};

pub fn status_name(status: Status) -> &'static str {
    match status {
        Status::Pending => "PENDING",
        Status::Provisioning => "PROVISIONING",
        Status::Running => "RUNNING",
        Status::Stopping => "STOPPING",
        Status::Repairing => "REPAIRING",
        Status::Terminated => "TERMINATED",
    }
}

impl Call<'_> {
    pub fn find_vm(&self, zone: Zone, name: &str) -> Result<&Vm<Payload>, Problem> {
        let vm = self.world.find_name(name).and_then(|name| self.world.get(zone, name));
        vm.ok_or_else(|| self.not_found())
    }

    pub fn get_instance(&self, zone: Zone, name: &str) -> Reply {
        let vm = self.find_vm(zone, name)?;
        Ok(self.vm_view(vm, vm.address, None))
    }

    pub fn list_instances(&self) -> Reply {
        let rows = self.world.list(self.now).map(|item| Row {
            id: item.vm.id.0,
            scope: Scope::Zone(item.vm.zone),
            item,
        });
        self.list("instance", rows, |listed, wanted| self.vm_view(listed.vm, listed.address, wanted))
    }

    fn vm_view(&self, vm: &Vm<Payload>, address: Option<Ipv4Addr>, wanted: Wanted) -> Value {
        let (scope, properties, name) =
            (Scope::Zone(vm.zone), &vm.payload["properties"], self.world.text(vm.name));
        let machine_type = self.world.machine_type_name(vm.spec.machine_type);
        Object::new(wanted)
            .resource("instance", vm.id.0, name, vm.created)
            .put("status", || status_name(vm.status))
            .put("zone", || self.zone_link(vm.zone))
            .put("selfLink", || self.link(scope, Kind::Vm, vm.name))
            .put("machineType", || format!("{}/machineTypes/{machine_type}", self.zone_link(vm.zone)))
            .put("lastStartTimestamp", || vm.started.map(timestamp))
            .put("lastStopTimestamp", || vm.stopped.filter(|_| vm.status != Status::Stopping).map(timestamp))
            .put("resourcePolicies", || vm.spec.placement.map(|policy| vec![self.link(scope, Kind::Policy, policy)]))
            .put("resourceStatus", || self.resource_status(vm))
            .put("metadata", || self.metadata(vm))
            .put("scheduling", || {
                let run = vm.spec.run_duration.map(|run| json!({"seconds": run.secs().to_string()}));
                Object::new(None).put("maxRunDuration", || run).rest(&properties["scheduling"]).done()
            })
            .put("networkInterfaces", || {
                let interfaces = items(&properties["networkInterfaces"]).iter().enumerate();
                Value::from_iter(interfaces.map(|(index, interface)| {
                    let address = address.filter(|_| index == 0).map(|address| address.to_string());
                    Object::new(None).put("name", || format!("nic{index}")).put("networkIP", || address).rest(interface).done()
                }))
            })
            .put("disks", || {
                Value::from_iter(items(&properties["disks"]).iter().enumerate().map(|(index, disk)| {
                    let source = format!("{}/disks/{name}-{index}", self.zone_link(vm.zone));
                    json!({"index": index, "boot": index == 0, "autoDelete": disk["autoDelete"] == true, "source": source})
                }))
            })
            .rest(properties)
            .done()
    }

    fn metadata(&self, vm: &Vm<Payload>) -> Value {
        let mut entries = items(&vm.payload["properties"]["metadata"]["items"]).to_vec();
        if let Some(group) = vm.group.and_then(|group| self.world.group(vm.zone, group).ok()) {
            // Google writes these two with the project's number, not its name.
            let numbered = |kind, name| {
                let path = self.resource_path(Scope::Zone(vm.zone), kind, name);
                path.replacen(&format!("projects/{}", self.project), &format!("projects/{PROJECT_NUMBER}"), 1)
            };
            entries
                .push(json!({"key": "instance-template", "value": numbered(Kind::Template, group.template)}));
            entries.push(json!({"key": "created-by", "value": numbered(Kind::Group, group.name)}));
        }
        Object::new(None)
            .put("kind", || "compute#metadata")
            .put("items", || (!entries.is_empty()).then_some(entries))
            .done()
    }

    fn resource_status(&self, vm: &Vm<Payload>) -> Value {
        let mut status = Object::new(None);
        if let Some(topology) =
            vm.topology.filter(|_| matches!(vm.status, Status::Running | Status::Repairing))
        {
            let (cluster, block) = (self.cluster_id(vm.zone), block_id(topology.block));
            let (sub_block, host) = (
                sub_block_id(topology.block, topology.sub_block),
                format!("{:032x}", public_id(topology.host)),
            );
            status.put("physicalHost", || format!("/{block}/{sub_block}/{host}"));
            status.put(
                "physicalHostTopology",
                || json!({"cluster": cluster, "block": block, "subblock": sub_block, "host": host}),
            );
        }
        let consumed = self
            .world
            .reservations()
            .iter()
            .find(|each| (each.zone, Some(each.name)) == (vm.zone, vm.reservation));
        status
            .put("scheduling", || vm.expires.map(|at| json!({"terminationTimestamp": timestamp(at)})))
            .put("upcomingMaintenance", || {
                vm.maintenance
                    .map(|window| maintenance_view(window, self.world.faults().older_maintenance_shape))
            })
            .put("reservationConsumptionInfo", || {
                consumed.map(|each| json!({"consumedReservation": self.reservation_path(each)}))
            })
            .done()
    }

    pub fn cluster_id(&self, zone: Zone) -> String {
        format!("{}-cluster-1", self.world.zone_name(zone))
    }

    pub fn get_machine_type(&mut self, zone: Zone, name: &str) -> Reply {
        let machine = known_machine_type(self.world, name).and_then(|known| self.world.hardware(known));
        let machine = machine.ok_or_else(|| self.not_found())?;
        let chips = machine.gpus + machine.tpu_chips;
        let mut accelerator = json!({"guestAcceleratorCount": chips});
        let tpu = (machine.tpu_chips > 0).then(|| machines::series(name));
        if let Some(model) = machine.gpu_model.as_ref().map(GpuModel::name).or(tpu) {
            accelerator["guestAcceleratorType"] = json!(model);
        }
        let is_arm = machines::family(name).map(|family| family.is_arm);
        let ssds = json!({"partitionCount": machine.local_ssds, "defaultInterface": "NVME"});
        Ok(Object::new(None)
            .put("kind", || "compute#machineType")
            .put("name", || name)
            .put("zone", || self.world.zone_name(zone))
            .put("guestCpus", || machine.vcpus)
            .put("memoryMb", || machine.memory_mib)
            .put("architecture", || is_arm.map(|is_arm| if is_arm { "ARM64" } else { "X86_64" }))
            .put("accelerators", || (chips > 0).then_some([accelerator]))
            .put("bundledLocalSsds", || (machine.local_ssds > 0).then_some(ssds))
            .done())
    }
}

pub fn block_id(block: u64) -> String {
    format!("b10c{block:028x}")
}

pub fn sub_block_id(block: u64, sub_block: u32) -> String {
    format!("5b10c{block:019x}{sub_block:08x}")
}

fn maintenance_view(window: Maintenance, older_shape: bool) -> Value {
    let kind = if window.can_reschedule { "SCHEDULED" } else { "UNSCHEDULED" };
    if older_shape {
        let starts = timestamp(window.starts);
        let window_of_start = json!({"earliest": starts, "latest": starts});
        return json!({"type": kind, "canReschedule": window.can_reschedule, "startTimeWindow": window_of_start});
    }
    json!({
        "type": kind,
        "maintenanceStatus": if window.ongoing { "ONGOING" } else { "PENDING" },
        "canReschedule": window.can_reschedule && !window.ongoing,
        "windowStartTime": timestamp(window.starts),
        "latestWindowStartTime": timestamp(window.starts),
        "windowEndTime": timestamp(window.ends),
        "maintenanceReasons": ["PLANNED_UPDATE"],
    })
}
