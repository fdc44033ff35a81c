//! A VM from RUNNING to gone: boots, resets, preemption, expiry, stops and deletion.
//!
//! Power-on and power-off alternate, and a VM that has begun to leave never comes back.

use super::flex::Waiter;
use super::random::Purpose;
use super::refusal::require;
use super::timers::Timer;
use super::{
    Bill, Cause, Happened, Kind, Name, Operation, OperationId, Refusal, RequestId, Scope, Status,
    Termination, Verb, Vm, VmId, World, Zone,
};
use crate::machines::Capacity;
use crate::time::Time;

impl<P> Vm<P> {
    pub(super) fn operation(&self, now: Time, verb: Verb) -> Operation {
        let operation = Operation::new(now, Scope::Zone(self.zone), verb, Some((Kind::Vm, self.name)));
        Operation { target_id: Some(self.id.0), ..operation }
    }

    fn close_bill(&mut self, now: Time) -> Option<Bill> {
        let running_since = self.started.filter(|_| std::mem::take(&mut self.billing))?;
        Some(Bill { running_since, stopping_since: self.stopped.unwrap_or(now), end: now })
    }
}

impl<P: Clone + Default> World<P> {
    /// The operation ends when the VM is gone. Deleting a PENDING VM withdraws its request.
    pub fn delete(
        &mut self,
        now: Time,
        zone: Zone,
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let vm = world.existing(zone, name)?;
            require(
                vm.group.is_none(),
                "instance",
                "The instance belongs to a managed instance group; delete it through the group.",
            )?;
            let (id, status, operation) = (vm.id, vm.status, vm.operation(now, Verb::Delete));
            if status == Status::Provisioning
                && world.random.chance(Purpose::Races, world.faults.busy_deletes)
            {
                return Err(Refusal::NotReady(Kind::Vm, name));
            }
            let gone = world.begin_delete(now, id, Cause::Deleted);
            Ok(world.operate(operation, gone))
        })
    }

    pub fn reset(
        &mut self,
        now: Time,
        zone: Zone,
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let vm = world.existing(zone, name)?;
            if vm.status != Status::Running {
                return Err(Refusal::NotReady(Kind::Vm, name));
            }
            let (vm, operation) = (vm.reference(), vm.operation(now, Verb::Reset));
            world.power_off(now, vm.id, Cause::Reset);
            world.emit(now, Happened::Reset(vm));
            world.boot(now, vm.id);
            let ends = world.shortly(now);
            Ok(world.operate(operation, ends))
        })
    }

    /// Starts a stopped VM, if there is capacity for it. For one that runs, it does nothing.
    pub fn start_vm(
        &mut self,
        now: Time,
        zone: Zone,
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let vm = world.existing(zone, name)?;
            let (id, spec, operation) = (vm.id, vm.spec, vm.operation(now, Verb::Start));
            let error = match vm.status {
                Status::Running => None,
                Status::Terminated => {
                    let room = world.room(now, zone, &spec)?;
                    if room.count > 0 {
                        let vm = &mut world.vms[id];
                        (vm.noticed, vm.capacity, vm.reservation) = (false, spec.paid_capacity(), None);
                        let operation = world.operations.add(operation);
                        world.provision(now, id, Some(operation));
                        return Ok(operation);
                    }
                    Some(room.then)
                }
                Status::Pending | Status::Provisioning | Status::Stopping | Status::Repairing => {
                    return Err(Refusal::NotReady(Kind::Vm, name));
                }
            };
            let ends = world.shortly(now);
            Ok(world.operate(Operation { error, ..operation }, ends))
        })
    }

    /// Ends a VM's run duration now. False if it has none.
    pub(crate) fn expire_early(&mut self, now: Time, id: VmId) -> bool {
        let limited = self.vms[id].expires.is_some();
        if limited {
            self.timers.set(now, Timer::Expired(id));
        }
        limited
    }

    pub(super) fn existing(&self, zone: Zone, name: Name) -> Result<&Vm<P>, Refusal> {
        self.get(zone, name).ok_or(Refusal::NotFound(Kind::Vm, name))
    }

    pub(super) fn provisioned(&mut self, now: Time, id: VmId, operation: Option<OperationId>) {
        self.vms.provisioning -= 1;
        if let Some(vm) = self.vm(id).filter(|vm| vm.status == Status::Provisioning) {
            let (run_duration, spot) = (vm.spec.run_duration, vm.capacity == Capacity::Spot);
            self.start(now, id);
            if let Some(run_duration) = run_duration {
                let expires = &mut self.vms[id].expires;
                *expires = Some(expires.unwrap_or(Time::NEVER).min(now + run_duration));
                self.timers.set(now + run_duration, Timer::Expired(id));
            }
            if let Some(mean) = self.faults.spot_lifetime.filter(|_| spot) {
                self.timers.set(now + self.random.lifetime(Purpose::Preemption, mean), Timer::Notice(id));
            }
            if let Some(mean) = self.faults.vm_lifetime {
                self.timers.set(now + self.random.lifetime(Purpose::Death, mean), Timer::Died(id));
            }
        }
        if let Some(operation) = operation {
            self.finish(now, operation);
        }
    }

    pub(super) fn start(&mut self, now: Time, id: VmId) {
        let vm = &mut self.vms[id];
        (vm.status, vm.started, vm.billing) = (Status::Running, Some(now), true);
        let vm = vm.reference();
        self.emit(now, Happened::Running(vm));
        self.boot(now, id);
    }

    fn boot(&mut self, now: Time, id: VmId) {
        let vm = &mut self.vms[id];
        (vm.powered, vm.powered_on_at) = (true, now);
        vm.boots += 1;
        vm.boot_fails = vm.spec.image.is_some_and(|image| self.broken_images.contains(&image))
            || self.random.chance(Purpose::BootFailure, self.faults.never_boots);
        if !vm.boot_fails {
            let booted = now + self.random.delay(Purpose::Boot, self.timing.boot);
            self.timers.set(booted, Timer::Booted(id, vm.boots));
        }
    }

    pub(super) fn power_off(&mut self, now: Time, id: VmId, cause: Cause) {
        let vm = &mut self.vms[id];
        if vm.powered {
            (vm.powered, vm.booted) = (false, false);
            let vm = vm.reference();
            self.emit(now, Happened::PoweredOff { vm, cause });
        }
    }

    pub(super) fn give_notice(&mut self, now: Time, id: VmId) {
        if !std::mem::replace(&mut self.vms[id].noticed, true) {
            self.emit(now, Happened::PreemptionNotice(self.vms[id].reference()));
            let notice = self.random.delay(Purpose::Preemption, self.timing.preemption_notice);
            self.timers.set(now + notice, Timer::Preempted(id));
        }
    }

    pub(super) fn preempt(&mut self, now: Time, id: VmId) {
        self.operations.add(Operation { ended: Some(now), ..self.vms[id].operation(now, Verb::Preempted) });
        self.terminate(now, id, Cause::Preempted);
    }

    /// Applies the VM's termination action.
    pub(super) fn terminate(&mut self, now: Time, id: VmId, cause: Cause) {
        match self.vms[id].spec.termination {
            Termination::Stop => self.stop(now, id, cause),
            Termination::Delete => {
                self.begin_delete(now, id, cause);
            }
        }
    }

    /// Ends power and billing. The VM keeps its capacity.
    pub(super) fn halt(&mut self, now: Time, id: VmId, status: Status, cause: Cause) {
        self.power_off(now, id, cause);
        let vm = &mut self.vms[id];
        (vm.status, vm.stopped) = (status, Some(now));
        if let Some(bill) = vm.close_bill(now) {
            let vm = vm.reference();
            self.emit(now, Happened::Stopped { vm, cause, bill });
        }
    }

    pub(super) fn stop(&mut self, now: Time, id: VmId, cause: Cause) {
        if self.vms[id].leaving.is_none() {
            self.halt(now, id, Status::Terminated, cause);
            let vm = &mut self.vms[id];
            vm.maintenance = None;
            let (zone, spec, claim) = (vm.zone, vm.spec, vm.claim.take());
            self.release(now, zone, &spec, claim);
        }
    }

    /// Says when the VM will be gone.
    pub(super) fn begin_delete(&mut self, now: Time, id: VmId, cause: Cause) -> Time {
        if let Some((gone, _)) = self.vms[id].leaving {
            return gone;
        }
        self.power_off(now, id, cause);
        let gone = now + self.random.delay(Purpose::Delete, self.timing.delete);
        self.timers.set(gone, Timer::Gone(id));
        let vm = &mut self.vms[id];
        (vm.status, vm.stopped, vm.leaving) = (Status::Stopping, Some(now), Some((gone, cause)));
        vm.maintenance = None;
        self.queue.leave(Waiter::Vm(id));
        if let Some(insert) = vm.waiting_insert.take() {
            self.fail(now, insert, Refusal::Cancelled);
        }
        gone
    }

    pub(super) fn remove(&mut self, now: Time, id: VmId) {
        let Some(mut vm) = self.vms.remove(id) else { return };
        let cause = vm.leaving.map_or(Cause::NeverCreated, |(_, cause)| cause);
        let bill = vm.close_bill(now);
        self.emit(now, Happened::Gone { vm: vm.reference(), cause, bill });
        if let Some(group) = vm.group.and_then(|name| self.groups.get_mut(&(vm.zone, name))) {
            group.members.remove(&id);
        }
        self.leave_placement(vm.zone, &vm.spec);
        self.release(now, vm.zone, &vm.spec, vm.claim);
    }
}
