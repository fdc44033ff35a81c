//! Reading VMs. One is ours only if it carries our cluster's label and the compute role.

use compact_str::CompactString;
use serde::Deserialize;
use serde_json::Value;

use super::api::Call;
use super::errors::ApiError;
use super::names::{self, CLUSTER_LABEL, ROLE_LABEL};
use super::wire::{Long, linked_name, timestamp};
use super::{Attempt, Client, Found, Listing, Vm, maintenance};
use crate::machines::{Capacity, region_of};
use crate::names::bare_name;
use crate::provider::{Failure, Maintenance, VmStatus};
use crate::time::Time;

const FIELDS: &str = "name,id,status,machineType,creationTimestamp,lastStartTimestamp,labels,\
    networkInterfaces/networkIP,scheduling(provisioningModel,onHostMaintenance),reservationAffinity(consumeReservationType,values),\
    resourceStatus(physicalHost,physicalHostTopology,scheduling,reservationConsumptionInfo,upcomingMaintenance)";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Instance {
    name: String,
    id: Long,
    status: CompactString,
    #[serde(deserialize_with = "linked_name")]
    machine_type: String,
    #[serde(deserialize_with = "timestamp")]
    creation_timestamp: Option<Time>,
    #[serde(deserialize_with = "timestamp")]
    last_start_timestamp: Option<Time>,
    labels: Labels,
    network_interfaces: Vec<Interface>,
    scheduling: Scheduling,
    reservation_affinity: Affinity,
    resource_status: ResourceStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Labels {
    slurm_cluster_name: CompactString,
    slurm_instance_role: CompactString,
    slurm_nodeset: CompactString,
    ebbtide_capacity: CompactString,
    ebbtide_rung: CompactString,
    ebbtide_placement: CompactString,
    ebbtide_attempt: CompactString,
    ebbtide_template: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Interface {
    #[serde(rename = "networkIP")]
    network_ip: CompactString,
}

/// Both the VM's `scheduling` and that of its `resourceStatus`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scheduling {
    provisioning_model: CompactString,
    on_host_maintenance: CompactString,
    #[serde(deserialize_with = "timestamp")]
    termination_timestamp: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    consume_reservation_type: CompactString,
    values: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceStatus {
    physical_host: String,
    physical_host_topology: Topology,
    scheduling: Scheduling,
    reservation_consumption_info: Consumption,
    /// Untyped, so that a notice of a new shape cannot spoil the listing.
    upcoming_maintenance: Option<Box<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Topology {
    cluster: CompactString,
    block: CompactString,
    subblock: CompactString,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Consumption {
    consumed_reservation: String,
}

impl Instance {
    fn is_ours(&self, cluster: &str) -> bool {
        self.labels.slurm_cluster_name == cluster && self.labels.slurm_instance_role == "compute"
    }

    /// The waiting insert that it is, if it is one of ours and still queued.
    pub fn queued_attempt(&self, cluster: &str, zone: &str) -> Option<Attempt> {
        let is_flex = self.labels.ebbtide_capacity == Capacity::FlexStart.name();
        if self.status != "PENDING" || !is_flex || !self.is_ours(cluster) {
            return None;
        }
        Some(Attempt {
            serial: self.labels.ebbtide_attempt.parse().ok()?,
            pool: self.labels.slurm_nodeset.to_string(),
            zone: zone.to_owned(),
            capacity: Capacity::FlexStart,
            names: vec![self.name.clone()],
            sent_at: self.creation_timestamp.unwrap_or_else(Time::now),
        })
    }

    /// `None` if it is not ours.
    pub fn into_vm(self, cluster: &str, zone: &str) -> Option<Vm> {
        if !self.is_ours(cluster) {
            return None;
        }
        let consumed = &self.resource_status.reservation_consumption_info.consumed_reservation;
        let link =
            [consumed].into_iter().chain(&self.reservation_affinity.values).find(|link| !link.is_empty());
        let reservation = link.and_then(|link| names::after(link, "reservations").or(link.split('/').next()));
        // A VM adopted from other tooling has no label.
        let apparent = match self.scheduling.provisioning_model.as_str() {
            "SPOT" => Capacity::Spot,
            "FLEX_START" => Capacity::FlexStart,
            _ if reservation.is_some() => Capacity::Reservation,
            _ => Capacity::OnDemand,
        };
        // Google makes a VM that may consume any reservation on demand, if none has room for it.
        let is_unreserved = self.reservation_affinity.consume_reservation_type == "ANY_RESERVATION"
            && self.status == "RUNNING"
            && reservation.is_none();
        let capacity = match Capacity::from_name(&self.labels.ebbtide_capacity) {
            Some(Capacity::Reservation) if is_unreserved => Capacity::OnDemand,
            labelled => labelled.unwrap_or(apparent),
        };
        // A VM that migrates does not notice its maintenance.
        let migrates = self.scheduling.on_host_maintenance == "MIGRATE";
        let maintenance =
            self.resource_status.upcoming_maintenance.as_ref().filter(|_| !migrates).and_then(|notice| {
                let window = maintenance::read(notice, Time::now());
                if window.is_none() && notice.as_object().is_some_and(|fields| !fields.is_empty()) {
                    static WARNED: std::sync::Once = std::sync::Once::new();
                    WARNED.call_once(
                        || tracing::warn!(vm = self.name, %notice, "cannot read a notice of maintenance"),
                    );
                }
                window
            });
        // Not every shape of notice says that its maintenance has begun.
        let maintenance =
            maintenance.map(|window| match self.status == "REPAIRING" && window.starts <= Time::now() {
                true => Maintenance { ongoing: true, can_reschedule: false, ..window },
                false => window,
            });
        Some(Vm {
            zone: zone.to_owned(),
            id: self.id.0,
            status: match self.status.as_str() {
                "PENDING" => VmStatus::Queued,
                "PROVISIONING" | "STAGING" => VmStatus::Starting,
                "PENDING_STOP" | "STOPPING" | "STOPPED" | "TERMINATED" | "SUSPENDING" | "SUSPENDED"
                | "DEPROVISIONING" | "REPAIRING" => VmStatus::Stopped,
                _ => VmStatus::Running,
            },
            address: self.network_interfaces.first().and_then(|first| first.network_ip.parse().ok()),
            capacity,
            rung: self.labels.ebbtide_rung.parse().ok(),
            reservation: reservation.map(str::to_owned),
            placement: self.labels.ebbtide_placement.parse().ok(),
            machine_type: self.machine_type,
            created_at: self.creation_timestamp.unwrap_or_else(Time::now),
            started_at: self.last_start_timestamp,
            expires_at: self.resource_status.scheduling.termination_timestamp,
            block: self.resource_status.block(),
            maintenance,
            template: self.labels.ebbtide_template,
            name: self.name,
        })
    }
}

impl ResourceStatus {
    fn block(&self) -> Option<String> {
        let Topology { cluster, block, subblock } = &self.physical_host_topology;
        let mut levels: Vec<&str> = vec![cluster, block, subblock];
        if levels.iter().all(|level| level.is_empty()) {
            // The last of its three ids is the host's own.
            levels = self.physical_host.split('/').collect();
            levels.pop();
        }
        levels.retain(|level| !level.is_empty());
        (!levels.is_empty()).then(|| levels.join("/"))
    }
}

impl Client {
    /// Our VMs in every zone. The listing may lag; a failed page fails all of it.
    pub async fn list(&self) -> Result<Listing, Failure> {
        Ok(self.list_with_queued().await?.0)
    }

    pub(super) async fn list_with_queued(&self) -> Result<(Listing, Vec<Attempt>), ApiError> {
        let cluster = &self.policy.cluster;
        let (mut vms, mut queued) = (Vec::new(), Vec::new());
        let take = |scope: &str, instance: Instance| {
            let zone = bare_name(scope);
            queued.extend(instance.queued_attempt(cluster, zone));
            vms.extend(instance.into_vm(cluster, zone));
        };
        let unreachable = self.each_everywhere("instances", self.label_filter(), FIELDS, take).await?;
        // Pages may overlap when the fleet changes between them.
        vms.sort_by(|a, b| (&a.name, &a.zone).cmp(&(&b.name, &b.zone)));
        vms.dedup_by(|a, b| a.name == b.name && a.zone == b.zone);
        Ok((Listing { vms, unreachable: self.with_zones_of_regions(unreachable) }, queued))
    }

    /// Adds the policy's zones that lie in any region among `scopes`.
    pub(super) fn with_zones_of_regions(&self, mut scopes: Vec<String>) -> Vec<String> {
        for zone in self.zones() {
            if scopes.iter().any(|scope| scope == region_of(zone)) {
                scopes.push(zone.to_owned());
            }
        }
        super::sorted(scopes)
    }

    pub(super) async fn list_labelled(
        &self,
        zone: &str,
        label: &str,
        value: &str,
    ) -> Result<Vec<Vm>, ApiError> {
        let filter = format!("{} AND (labels.{label} = \"{value}\")", self.label_filter());
        let call = Call::list(self.zone_path(zone, "instances")).with("filter", filter).urgent();
        let listed = self.list_all::<Instance>(call, FIELDS).await?;
        Ok(listed.into_iter().filter_map(|instance| instance.into_vm(&self.policy.cluster, zone)).collect())
    }

    fn label_filter(&self) -> String {
        format!(
            "(labels.{CLUSTER_LABEL} = \"{}\") AND (labels.{ROLE_LABEL} = \"compute\")",
            self.policy.cluster
        )
    }

    /// Unlike a listing, this does not lag.
    pub async fn get(&self, zone: &str, name: &str) -> Result<Found, Failure> {
        Ok(self.find(zone, &self.instance_call(zone, name)).await?)
    }

    pub(super) fn instance_call(&self, zone: &str, name: &str) -> Call {
        Call::get(self.instance_path(zone, name)).with("fields", FIELDS)
    }

    pub(super) fn instance_path(&self, zone: &str, name: &str) -> String {
        self.zone_path(zone, format_args!("instances/{name}"))
    }

    pub(super) async fn find(&self, zone: &str, call: &Call) -> Result<Found, ApiError> {
        Ok(match self.fetch::<Instance>(call).await? {
            Some(instance) => {
                instance.into_vm(&self.policy.cluster, zone).map_or(Found::Foreign, Found::Ours)
            }
            None => Found::Absent,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_vm_made_by_other_tooling_is_read_from_its_own_fields() {
        let instance = json!({
            "name": "hpc-a-0", "id": "18446744073709551615", "status": "A_NEW_STATUS", "lastStartTimestamp": "",
            "labels": {"slurm_cluster_name": "hpc", "slurm_instance_role": "compute"},
            "reservationAffinity": {"values": ["projects/owner/reservations/r/reservationBlocks/b"]},
            "resourceStatus": {"physicalHost": "/aa/bb/cc"},
        });
        let read = |cluster| Instance::deserialize(&instance).unwrap().into_vm(cluster, "z");
        let vm = read("hpc").unwrap();
        assert_eq!((vm.id, vm.status, vm.capacity), (u64::MAX, VmStatus::Running, Capacity::Reservation));
        assert_eq!((vm.reservation.as_deref(), vm.block.as_deref()), (Some("r"), Some("aa/bb")));
        assert_eq!(read("other"), None);
    }
}
