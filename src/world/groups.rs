//! Zonal managed instance groups and their resize requests.
//!
//! Members come only from the group's template, all of a request at once, and leave only through the group.

use std::collections::BTreeSet;

use super::flex::Waiter;
use super::random::Purpose;
use super::refusal::require;
use super::timers::Timer;
use super::{
    Cause, Happened, Kind, Name, Operation, OperationId, Order, Provisioning, Refusal, RequestId, Scope,
    Spec, Termination, Verb, VmId, World, Zone,
};
use crate::time::{Span, Time};

const MAX_GROUP_SIZE: usize = 1000;
const NOT_ACCEPTED: Refusal = Refusal::Invalid {
    field: "resizeRequest",
    why: "Only a resize request in state ACCEPTED can be cancelled.",
};

#[derive(Clone, Debug)]
pub struct Group<P> {
    pub id: u64,
    pub zone: Zone,
    pub name: Name,
    pub template: Name,
    /// A workload policy.
    pub placement: Option<Name>,
    pub payload: P,
    pub created: Time,
    pub deleting: bool,
    pub members: BTreeSet<VmId>,
    pub requests: Vec<ResizeRequest>,
    ready: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestState {
    Accepted,
    Succeeded,
    Failed(Refusal),
    Cancelled,
}

#[derive(Clone, Debug)]
pub struct ResizeRequest {
    pub id: u64,
    pub name: Name,
    pub vms: Vec<Name>,
    pub run_duration: Option<Span>,
    pub created: Time,
    pub state: RequestState,
    /// Why it was last passed over.
    pub last_attempt: Option<Refusal>,
}

impl<P> Group<P> {
    pub fn request(&self, name: Name) -> Result<&ResizeRequest, Refusal> {
        self.requests
            .iter()
            .find(|request| request.name == name)
            .ok_or(Refusal::NotFound(Kind::Request, name))
    }

    pub fn open_requests(&self) -> impl Iterator<Item = &ResizeRequest> {
        self.requests.iter().filter(|request| request.state == RequestState::Accepted)
    }

    fn waiter(&self, id: u64) -> Waiter {
        Waiter::Request { id, zone: self.zone, group: self.name }
    }

    fn operation(&self, now: Time, verb: Verb) -> Operation {
        let operation = Operation::new(now, Scope::Zone(self.zone), verb, Some((Kind::Group, self.name)));
        Operation { target_id: Some(self.id), ..operation }
    }

    fn request_operation(&self, now: Time, verb: Verb, request: &ResizeRequest) -> Operation {
        let (target, target_id) = (Some((Kind::Request, request.name)), Some(request.id));
        Operation { target, target_id, group: Some(self.name), ..self.operation(now, verb) }
    }
}

impl<P: Clone + Default> World<P> {
    pub fn group(&self, zone: Zone, name: Name) -> Result<&Group<P>, Refusal> {
        self.groups.get(&(zone, name)).ok_or(Refusal::NotFound(Kind::Group, name))
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group<P>> {
        self.groups.values()
    }

    /// Makes an empty group. `placement` is a workload policy.
    pub fn create_group(
        &mut self,
        now: Time,
        (zone, name): (Zone, Name),
        template: Name,
        placement: Option<Name>,
        payload: P,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            if world.group(zone, name).is_ok() {
                return Err(Refusal::Exists(Kind::Group, name));
            }
            let spec = world.ready_template(now, template)?.spec;
            let why = "A group's template cannot carry a placement policy; use a workload policy.";
            require(spec.placement.is_none(), "instanceTemplate", why)?;
            world.check_placement(now, zone, &Spec { placement, ..spec }, 0, true)?;
            let (id, ready) = (world.next_id(), world.shortly(now));
            let (members, requests) = Default::default();
            let group = Group {
                id,
                zone,
                name,
                template,
                placement,
                payload,
                created: now,
                deleting: false,
                members,
                requests,
                ready,
            };
            let operation = group.operation(now, Verb::Insert);
            world.groups.insert((zone, name), group);
            Ok(world.operate(operation, ready))
        })
    }

    /// Cancels the group's open requests and deletes its members. The operation ends when all is gone.
    pub fn delete_group(
        &mut self,
        now: Time,
        (zone, name): (Zone, Name),
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let group = world.ready_group(now, zone, name)?;
            let (operation, members) = (group.operation(now, Verb::Delete), group.members.clone());
            for id in group.open_requests().map(|request| request.id).collect::<Vec<_>>() {
                world.settle(now, zone, name, id, RequestState::Cancelled);
            }
            world.group_mut(zone, name).deleting = true;
            let gone = world.delete_all(now, members);
            world.timers.set(gone, Timer::GroupGone(zone, name));
            Ok(world.operate(operation, gone))
        })
    }

    /// The operation ends once the deletions have begun, which may be before the VMs are gone.
    pub fn delete_members(
        &mut self,
        now: Time,
        (zone, name): (Zone, Name),
        vms: &[Name],
        skip_strangers: bool,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let operation = world.ready_group(now, zone, name)?.operation(now, Verb::DeleteMembers);
            let found = vms.iter().filter_map(|&vm| world.get(zone, vm));
            let members: Vec<_> = found.filter(|vm| vm.group == Some(name)).map(|vm| vm.id).collect();
            let why = "An instance is not a member of the managed instance group.";
            require(skip_strangers || members.len() == vms.len(), "instances", why)?;
            world.delete_all(now, members);
            let ends = world.shortly(now);
            Ok(world.operate(operation, ends))
        })
    }

    /// Queues a request for `vms`. The operation ends at acceptance, long before the grant.
    pub fn create_request(
        &mut self,
        now: Time,
        (zone, group_name): (Zone, Name),
        name: Name,
        vms: &[Name],
        run_duration: Option<Span>,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let group = world.ready_group(now, zone, group_name)?;
            if group.request(name).is_ok() {
                return Err(Refusal::Exists(Kind::Request, name));
            }
            let queued: usize = group.open_requests().map(|request| request.vms.len()).sum();
            let fits = !vms.is_empty() && group.members.len() + queued + vms.len() <= MAX_GROUP_SIZE;
            require(fits, "resizeBy", "Must be at least 1, and leave the group with at most 1000 instances.")?;
            let spec = world.member_order(group, run_duration).spec;
            require(
                (spec.provisioning, spec.termination) == (Provisioning::FlexStart, Termination::Delete),
                "instanceTemplate",
                "Resize requests need a template with provisioning model FLEX_START and termination action DELETE.",
            )?;
            world.check_order(now, zone, &spec, vms, true)?;
            let (id, state) = (world.next_id(), RequestState::Accepted);
            let request = ResizeRequest { id, name, vms: vms.into(), run_duration, created: now, state, last_attempt: None };
            let group = world.group_mut(zone, group_name);
            let (operation, waiter) = (group.request_operation(now, Verb::Insert, &request), group.waiter(id));
            group.requests.push(request);
            let ends = world.shortly(now);
            let operation = world.operate(operation, ends);
            world.enqueue(now, waiter);
            Ok(operation)
        })
    }

    /// Takes effect when the operation ends. If the grant comes first, the operation fails and the VMs stay.
    pub fn cancel_request(
        &mut self,
        now: Time,
        (zone, group): (Zone, Name),
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let group = world.group(zone, group)?;
            let request = group.request(name)?;
            if request.state != RequestState::Accepted {
                return Err(NOT_ACCEPTED);
            }
            let (waiter, operation) =
                (group.waiter(request.id), group.request_operation(now, Verb::Cancel, request));
            let (operation, ends) = (world.operations.add(operation), world.shortly(now));
            world.timers.set(ends, Timer::Cancel(waiter, operation));
            if world.random.chance(Purpose::Races, world.faults.grant_races_cancel) {
                world.ripen(now, waiter);
            }
            Ok(operation)
        })
    }

    /// Forgets a settled request. Its VMs stay.
    pub fn delete_request(
        &mut self,
        now: Time,
        (zone, group_name): (Zone, Name),
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let group = world.group(zone, group_name)?;
            let request = group.request(name)?;
            let why = "A resize request in state ACCEPTED must be cancelled before it is deleted.";
            require(request.state != RequestState::Accepted, "resizeRequest", why)?;
            let operation = group.request_operation(now, Verb::Delete, request);
            world.group_mut(zone, group_name).requests.retain(|request| request.name != name);
            let ends = world.shortly(now);
            Ok(world.operate(operation, ends))
        })
    }

    pub(super) fn finish_cancel(&mut self, now: Time, waiter: Waiter, operation: OperationId) {
        match waiter {
            Waiter::Request { id, zone, group } if self.open_request(zone, group, id).is_some() => {
                self.settle(now, zone, group, id, RequestState::Cancelled);
                self.finish(now, operation);
            }
            _ => self.fail(now, operation, NOT_ACCEPTED),
        }
    }

    pub(super) fn remove_group(&mut self, zone: Zone, name: Name) {
        self.groups.remove(&(zone, name));
    }

    /// True if the request is settled.
    pub(super) fn try_grant_request(&mut self, now: Time, zone: Zone, name: Name, id: u64) -> bool {
        let Some(request) = self.open_request(zone, name, id) else { return true };
        let group = &self.groups[&(zone, name)];
        // The VMs of a false start must have gone first.
        if request.vms.iter().any(|&vm| self.get(zone, vm).is_some_and(|vm| vm.recalled)) {
            return false;
        }
        let order = self.member_order(group, request.run_duration);
        if let Ok(room) = self.room(now, zone, &order.spec)
            && (room.count as usize) < request.vms.len()
        {
            self.request_mut(zone, name, id).last_attempt = Some(room.then);
            return false;
        }
        let vms = request.vms.clone();
        if let Err(refusal) = self.check_order(now, zone, &order.spec, &vms, true) {
            self.settle(now, zone, name, id, RequestState::Failed(refusal));
            return true;
        }
        for vm in vms {
            self.add_member(now, &order, name, vm);
        }
        self.settle(now, zone, name, id, RequestState::Succeeded);
        true
    }

    fn add_member(&mut self, now: Time, order: &Order<P>, group: Name, name: Name) -> VmId {
        let vm = self.add_vm(now, order, name);
        self.vms[vm].group = Some(group);
        self.group_mut(order.zone, group).members.insert(vm);
        self.provision(now, vm, None);
        self.announce(now, vm);
        vm
    }

    /// Each open request makes those of its first `count` VMs that fit, and takes them back after `lasts`.
    pub(super) fn start_falsely(&mut self, now: Time, count: usize, lasts: Span) {
        let mut starts = Vec::new();
        for group in self.groups() {
            for request in group.open_requests() {
                let order = self.member_order(group, request.run_duration);
                starts.extend(request.vms.iter().take(count).map(|&vm| (order.clone(), group.name, vm)));
            }
        }
        for (order, group, name) in starts {
            let fits = self.room(now, order.zone, &order.spec).is_ok_and(|room| room.count > 0);
            if fits && self.get(order.zone, name).is_none() {
                let vm = self.add_member(now, &order, group, name);
                self.vms[vm].recalled = true;
                self.timers.set(now + lasts, Timer::Recall(vm));
            }
        }
    }

    /// Gives the group's newest request an error, with which it fails or, if it `waits`, stays queued.
    pub fn hinder_request(&mut self, now: Time, (zone, name): (Zone, Name), error: Refusal, waits: bool) {
        let newest = self.groups.get(&(zone, name)).and_then(|group| group.open_requests().last());
        match newest.map(|request| request.id) {
            Some(id) if waits => self.request_mut(zone, name, id).last_attempt = Some(error),
            Some(id) => self.settle(now, zone, name, id, RequestState::Failed(error)),
            None => {}
        }
    }

    fn settle(&mut self, now: Time, zone: Zone, group: Name, id: u64, state: RequestState) {
        self.queue.leave(Waiter::Request { id, zone, group });
        let request = self.request_mut(zone, group, id);
        request.state = state;
        let request = request.name;
        self.emit(now, Happened::RequestSettled { zone, group, request, state });
    }

    fn delete_all(&mut self, now: Time, vms: impl IntoIterator<Item = VmId>) -> Time {
        let soonest = self.shortly(now);
        vms.into_iter().map(|id| self.begin_delete(now, id, Cause::Deleted)).fold(soonest, Time::max)
    }

    fn member_order(&self, group: &Group<P>, run_duration: Option<Span>) -> Order<P> {
        let template = &self.templates[&group.template];
        let run_duration = run_duration.or(template.spec.run_duration);
        let spec = Spec { run_duration, placement: group.placement, ..template.spec };
        Order { zone: group.zone, spec, payload: template.payload.clone() }
    }

    fn ready_group(&self, now: Time, zone: Zone, name: Name) -> Result<&Group<P>, Refusal> {
        let group = self.group(zone, name)?;
        if group.deleting || now < group.ready {
            Err(Refusal::NotReady(Kind::Group, name))
        } else {
            Ok(group)
        }
    }

    fn open_request(&self, zone: Zone, group: Name, id: u64) -> Option<&ResizeRequest> {
        self.groups.get(&(zone, group))?.open_requests().find(|request| request.id == id)
    }

    fn group_mut(&mut self, zone: Zone, name: Name) -> &mut Group<P> {
        self.groups.get_mut(&(zone, name)).expect("callers check that the group exists")
    }

    fn request_mut(&mut self, zone: Zone, group: Name, id: u64) -> &mut ResizeRequest {
        let mut requests = self.group_mut(zone, group).requests.iter_mut();
        requests.find(|request| request.id == id).expect("callers check that the request exists")
    }
}
