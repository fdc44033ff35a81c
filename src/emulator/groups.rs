//! The API for zonal managed instance groups. Groups start empty and grow only by resize request.

use std::sync::Arc;

use serde_json::{Value, json};

use super::call::Call;
use super::cloud::{Payload, World};
use super::errors::{Problem, Reply};
use super::instances::check_link;
use super::listing::Row;
use super::shapes;
use super::vm_view::status_name;
use super::wire::{Object, Wanted, duration, items, public_id};
use crate::names::bare_name;
use crate::time::Time;
use crate::world::{
    Group, Kind, Name, OperationId, Refusal, RequestId, RequestState, ResizeRequest, Scope, Status, Vm, Zone,
};

const MAX_RESIZE: i64 = 1000;

type Key = (Zone, Name);
type Change = fn(&mut World, Time, Key, Name, RequestId) -> Result<OperationId, Refusal>;

impl Call<'_> {
    fn find_group(&self, (zone, name): Key) -> Result<&Group<Payload>, Problem> {
        self.world.group(zone, name).map_err(|refusal| self.refuse(refusal))
    }

    pub fn insert_group(&mut self, zone: Zone) -> Reply {
        let body = self.body(&shapes::GROUP)?;
        let name = self.new_name(&body)?;
        match body["targetSize"].as_i64() {
            None => return Err(Problem::required("resource.targetSize")),
            Some(0) => {}
            Some(size) => {
                return Err(Problem::invalid(
                    "resource.targetSize",
                    &size.to_string(),
                    "The emulator makes only empty groups.",
                ));
            }
        }
        if !body["distributionPolicy"].is_null() {
            return Err(Problem::invalid(
                "resource.distributionPolicy",
                "",
                "Only a regional group takes a distribution policy.",
            ));
        }
        let link = body["versions"][0]["instanceTemplate"].as_str().or(body["instanceTemplate"].as_str());
        let link = link.ok_or_else(|| Problem::required("resource.instanceTemplate"))?;
        let template = self.linked_template("resource.instanceTemplate", link)?;
        let (policy, region) =
            (&body["resourcePolicies"]["workloadPolicy"], self.world.text(self.world.region(zone)));
        check_link(
            "resource.resourcePolicies.workloadPolicy",
            policy,
            ["regions", region, "resourcePolicies"],
        )?;
        let policy = policy.as_str().map(|link| self.world.name(bare_name(link)));
        self.mutate(|world, now, id| {
            world.create_group(now, (zone, name), template, policy, Arc::new(body), id)
        })
    }

    pub fn get_group(&self, key: Key) -> Reply {
        Ok(self.group_view(self.find_group(key)?, None))
    }

    pub fn list_groups(&self) -> Reply {
        let rows = self.world.groups().map(|item| Row { id: item.id, scope: Scope::Zone(item.zone), item });
        self.list("instanceGroupManager", rows, |group, wanted| self.group_view(group, wanted))
    }

    fn members<'a>(&'a self, group: &'a Group<Payload>) -> impl Iterator<Item = &'a Vm<Payload>> {
        group.members.iter().filter_map(|&id| self.world.vm(id))
    }

    fn group_view(&self, group: &Group<Payload>, wanted: Wanted) -> Value {
        let (scope, name) = (Scope::Zone(group.zone), self.world.text(group.name));
        let count = |status| self.members(group).filter(|vm| vm.status == status).count();
        let queued: usize = group.open_requests().map(|request| request.vms.len()).sum();
        let (creating, deleting) = (queued + count(Status::Provisioning), count(Status::Stopping));
        let size = queued + group.members.len() - deleting;
        let template = self.link(scope, Kind::Template, group.template);
        Object::new(wanted)
            .resource("instanceGroupManager", group.id, name, group.created)
            .put("zone", || self.zone_link(group.zone))
            .put("selfLink", || self.link(scope, Kind::Group, group.name))
            .put("versions", || json!([{"instanceTemplate": template}]))
            .put("instanceTemplate", || template)
            .put("baseInstanceName", || group.payload["baseInstanceName"].as_str().unwrap_or(name))
            .put("targetSize", || size)
            .put(
                "currentActions",
                || json!({"creating": creating, "deleting": deleting, "none": size - creating}),
            )
            .put("status", || json!({"isStable": creating + deleting == 0 && !group.deleting}))
            .rest(&group.payload)
            .done()
    }

    pub fn list_members(&self, key: Key) -> Reply {
        let rows =
            self.members(self.find_group(key)?).map(|item| Row { id: item.id.0, scope: self.scope, item });
        let page = self.page(&["managedInstances"], rows, |vm, _| {
            json!({
                "id": public_id(vm.id.0).to_string(),
                "name": self.world.text(vm.name),
                "instance": self.link(self.scope, Kind::Vm, vm.name),
                "instanceStatus": status_name(vm.status),
                "currentAction": match vm.status {
                    Status::Pending | Status::Provisioning => "CREATING",
                    Status::Stopping => "DELETING",
                    Status::Running | Status::Repairing | Status::Terminated => "NONE",
                },
            })
        })?;
        let members: Vec<_> = page.items.into_iter().map(|(_, member)| member).collect();
        let members = (!members.is_empty()).then_some(members);
        Ok(Object::new(None).put("managedInstances", || members).put("nextPageToken", || page.next).done())
    }

    pub fn delete_members(&mut self, key: Key) -> Reply {
        const FIELD: &str = "resource.instances";
        let body = self.body(&shapes::DELETE_INSTANCES)?;
        let mut names = Vec::new();
        for link in items(&body["instances"]) {
            check_link(FIELD, link, ["zones", self.world.zone_name(key.0), "instances"])?;
            names.push(self.name(FIELD, bare_name(link.as_str().unwrap_or_default()))?);
        }
        if names.is_empty() {
            return Err(Problem::required(FIELD));
        }
        let skip = body["skipInstancesOnValidationError"] == true;
        self.mutate(|world, now, id| world.delete_members(now, key, &names, skip, id))
    }

    pub fn insert_request(&mut self, key: Key) -> Reply {
        let body = self.body(&shapes::RESIZE_REQUEST)?;
        let name = self.new_name(&body)?;
        if self.find_group(key)?.payload["instanceLifecyclePolicy"]["defaultActionOnFailure"] != "DO_NOTHING"
        {
            let why = "Resize requests need a group whose defaultActionOnFailure is DO_NOTHING.";
            return Err(Problem::invalid("instanceGroupManager", self.world.text(key.1), why));
        }
        let vms = self.requested_names(key, &body)?;
        let run_duration = duration(&body["requestedRunDuration"]);
        let operation =
            self.mutate(|world, now, id| world.create_request(now, key, name, &vms, run_duration, id))?;
        self.script_request(key);
        Ok(operation)
    }

    fn requested_names(&mut self, key: Key, body: &Value) -> Result<Vec<Name>, Problem> {
        let named = items(&body["instances"]);
        if named.iter().any(|instance| !instance["preservedState"].is_null()) {
            return Err(Problem::invalid(
                "resource.instances",
                "",
                "A resize request takes no per-instance configuration.",
            ));
        }
        match body["resizeBy"].as_i64() {
            None => named.iter().map(|instance| self.new_name(instance)).collect(),
            Some(count @ 1..=MAX_RESIZE) if named.is_empty() => {
                let base = self.find_group(key)?.payload["baseInstanceName"]
                    .as_str()
                    .unwrap_or(self.world.text(key.1))
                    .to_owned();
                // The count of operations so far differs for each request.
                let serial = self.world.operations().next_back().map_or(0, |operation| operation.id.0);
                (0..count)
                    .map(|index| {
                        self.name("resource.baseInstanceName", &format!("{base}-{serial:x}x{index}"))
                    })
                    .collect()
            }
            Some(count) => Err(Problem::invalid(
                "resource.resizeBy",
                &count.to_string(),
                "Must be between 1 and 1000, and excludes instances.",
            )),
        }
    }

    pub fn change_request(&mut self, key: Key, name: &str, change: Change) -> Reply {
        let name = self.name("resizeRequest", name)?;
        self.mutate(|world, now, id| change(world, now, key, name, id))
    }

    pub fn get_request(&mut self, key: Key, name: &str) -> Reply {
        let name = self.name("resizeRequest", name)?;
        Ok(self.request_view(key, self.find_group(key)?.request(name).map_err(|_| self.not_found())?, None))
    }

    pub fn list_requests(&self, key: Key) -> Reply {
        let rows =
            self.find_group(key)?.requests.iter().map(|item| Row { id: item.id, scope: self.scope, item });
        self.list("instanceGroupManagerResizeRequest", rows, |request, wanted| {
            self.request_view(key, request, wanted)
        })
    }

    fn request_view(&self, (zone, group): Key, request: &ResizeRequest, wanted: Wanted) -> Value {
        let name = self.world.text(request.name);
        let error = |refusal| json!({"error": {"errors": [self.describe(self.scope, refusal).entry()]}});
        let (state, status) = match request.state {
            RequestState::Accepted => {
                ("ACCEPTED", request.last_attempt.map(|refusal| json!({"lastAttempt": error(refusal)})))
            }
            RequestState::Succeeded => ("SUCCEEDED", None),
            RequestState::Failed(refusal) => ("FAILED", Some(error(refusal))),
            RequestState::Cancelled => ("CANCELLED", None),
        };
        Object::new(wanted)
            .resource("instanceGroupManagerResizeRequest", request.id, name, request.created)
            .put("zone", || self.zone_link(zone))
            .put("selfLink", || {
                format!("{}/resizeRequests/{name}", self.link(self.scope, Kind::Group, group))
            })
            .put("instances", || {
                Value::from_iter(request.vms.iter().map(|&vm| json!({"name": self.world.text(vm)})))
            })
            .put("requestedRunDuration", || {
                request.run_duration.map(|run| json!({"seconds": run.secs().to_string()}))
            })
            .put("state", || state)
            .put("status", || status)
            .done()
    }
}
