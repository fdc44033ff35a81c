//! Host maintenance. A VM that cannot migrate is off for the whole window and keeps its capacity.

use super::random::Purpose;
use super::refusal::require;
use super::timers::Timer;
use super::{
    Cause, Happened, Kind, Name, OperationId, Provisioning, Refusal, RequestId, Scope, Status, Verb, VmId,
    World, Zone,
};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Maintenance {
    pub starts: Time,
    pub ends: Time,
    pub can_reschedule: bool,
    pub ongoing: bool,
}

impl<P: Clone + Default> World<P> {
    /// Starts the announced window now.
    pub fn perform_maintenance(
        &mut self,
        now: Time,
        zone: Zone,
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let vm = world.existing(zone, name)?;
            let pending = vm.maintenance.filter(|window| !window.ongoing);
            let window = pending.ok_or(Refusal::Invalid {
                field: "instance",
                why: "The instance has no pending maintenance.",
            })?;
            require(window.can_reschedule, "instance", "This maintenance cannot be rescheduled.")?;
            let (id, operation) = (vm.id, vm.operation(now, Verb::PerformMaintenance));
            let ends = now + (window.ends - window.starts);
            world.set_maintenance(now, id, Some(Maintenance { starts: now, ends, ..window }));
            let done = world.shortly(now);
            Ok(world.operate(operation, done))
        })
    }

    /// Moves a reservation-bound VM to another host, where it boots again. That shows as maintenance.
    pub fn report_faulty(
        &mut self,
        now: Time,
        zone: Zone,
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let vm = world.existing(zone, name)?;
            let bound = vm.spec.provisioning == Provisioning::ReservationBound;
            require(bound, "instance", "Only the host of a reservation-bound instance can be reported.")?;
            if vm.status != Status::Running {
                return Err(Refusal::NotReady(Kind::Vm, name));
            }
            let (id, operation) = (vm.id, vm.operation(now, Verb::ReportFaulty));
            let ends = now
                + world.random.delay(Purpose::Delete, world.timing.delete)
                + world.random.delay(Purpose::Provision, world.timing.provision);
            let host = world.next_id();
            world.vms[id].topology.iter_mut().for_each(|topology| topology.host = host);
            let window = Maintenance { starts: now, ends, can_reschedule: false, ongoing: true };
            world.set_maintenance(now, id, Some(window));
            world.halt(now, id, Status::Repairing, Cause::Maintenance);
            Ok(world.operate(operation, ends))
        })
    }

    pub(super) fn set_maintenance(&mut self, now: Time, id: VmId, window: Option<Maintenance>) {
        self.vms[id].maintenance = window;
        if let Some(window) = window {
            self.timers.set(if window.ongoing { window.ends } else { window.starts }, Timer::Maintenance(id));
        }
        self.emit(now, Happened::Maintenance(self.vms[id].reference()));
    }

    /// Begins the window, or ends it.
    pub(super) fn step_maintenance(&mut self, now: Time, id: VmId) {
        let vm = &self.vms[id];
        let (spec, status) = (vm.spec, vm.status);
        let begun = vm.maintenance.filter(|window| !window.ongoing);
        self.set_maintenance(now, id, begun.map(|window| Maintenance { ongoing: true, ..window }));
        if begun.is_some() && spec.stops_for_maintenance {
            if spec.automatic_restart {
                self.halt(now, id, Status::Repairing, Cause::Maintenance);
            } else {
                self.stop(now, id, Cause::Maintenance);
            }
        } else if status == Status::Repairing {
            self.start(now, id);
        }
    }
}
