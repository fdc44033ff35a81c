//! Deleting, resetting and sweeping. Like the real client, it acts on a VM by its id.

use super::{Answer, Client, is_transient};
use crate::engine::{InstanceTarget, RequestId};
use crate::provider::Verb;
use crate::time::Time;
use crate::world::{Refusal, RequestState, VmId, World};

impl Client {
    /// Returns whether to try again after a pause.
    pub(super) fn delete(&mut self, now: Time, target: InstanceTarget, last_try: bool) -> bool {
        let failure = match self.begin_delete(now, target) {
            Ok(true) => return false,
            Ok(false) => None,
            Err(refusal) if is_transient(refusal) && !last_try => return true,
            Err(refusal) => Some(self.classify(refusal)),
        };
        self.answers.push(Answer::Deleted { target, failure });
        false
    }

    /// Returns whether there is a VM to wait for.
    fn begin_delete(&mut self, now: Time, target: InstanceTarget) -> Result<bool, Refusal> {
        let (zone, name) = (self.zone(target.location), self.name_of(target.node));
        self.reach(now, zone)?;
        let Some((id, group)) = self.world.vm(VmId(target.id)).map(|vm| (vm.id, vm.group)) else {
            return Ok(false);
        };
        match group {
            Some(group) => self.world.delete_members(now, (zone, group), &[name], true, None)?,
            None => self.world.delete(now, zone, name, None)?,
        };
        if self.world.loses_reply() {
            return Err(Refusal::Unavailable);
        }
        self.deleting.insert(id, target);
        Ok(true)
    }

    pub(super) fn act(&mut self, now: Time, verb: Verb, target: InstanceTarget) -> Result<(), Refusal> {
        let zone = self.zone(target.location);
        self.reach(now, zone)?;
        let call = match verb {
            Verb::Reset => World::reset,
            Verb::Start => World::start_vm,
            Verb::StartMaintenance => World::perform_maintenance,
            Verb::ReportFaulty => World::report_faulty,
        };
        let Some(name) = self.world.vm(VmId(target.id)).map(|vm| vm.name) else { return Ok(()) };
        call(&mut self.world, now, zone, name, None).map(drop)
    }

    /// Returns whether all that should go has gone. A group with members should not.
    pub(super) fn sweep(&mut self, now: Time, is_due: impl Fn(RequestId) -> bool) -> bool {
        let world = &mut self.world;
        let mut clean = world.api_call(now).is_ok();
        if !clean {
            return false;
        }
        let due = world.groups().filter(|group| group.payload.ours && is_due(group.payload.serial));
        let empty = due.filter(|group| group.members.is_empty()).map(|group| {
            let open = group.requests.iter().any(|request| request.state == RequestState::Accepted);
            ((group.zone, group.name), open)
        });
        for (key, open) in empty.collect::<Vec<_>>() {
            // Either takes time, so the next sweep finishes the work.
            let _ = if open {
                world.cancel_request(now, key, key.1, None)
            } else {
                world.delete_group(now, key, None)
            };
            clean = false;
        }
        let in_group =
            |name| world.groups().any(|group| group.template == name || group.placement == Some(name));
        let unused = world
            .templates()
            .filter(|one| one.payload.ours && is_due(one.payload.serial) && !in_group(one.name));
        let templates: Vec<_> = unused.map(|template| (template.scope, template.name)).collect();
        let unused =
            world.policies().filter(|one| one.payload.placement.is_some_and(&is_due) && !in_group(one.name));
        for key in unused.map(|policy| (policy.region, policy.name)).collect::<Vec<_>>() {
            clean &= world.delete_policy(now, key, None).is_ok();
        }
        for key in templates {
            clean &= world.delete_template(now, key, None).is_ok();
        }
        clean
    }
}
