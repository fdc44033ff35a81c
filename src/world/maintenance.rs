//! Host maintenance. A VM that cannot migrate is off for the whole window and keeps its capacity.

use serde::{Deserialize, Deserializer, de};

use super::random::Purpose;
use super::refusal::require;
use super::timers::Timer;
use super::{
    Cause, Happened, Kind, Name, OperationId, Provisioning, Refusal, RequestId, Scope, Status, Verb, VmId,
    World, Zone,
};
use crate::time::{Span, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Maintenance {
    pub starts: Time,
    pub ends: Time,
    pub can_reschedule: bool,
    pub ongoing: bool,
}

/// The cloud file's `[maintenance]`: a window for the whole fleet at each multiple of `every`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Recurring {
    pub every: Span,
    pub notice: Span,
    pub lasts: Span,
    #[serde(default = "super::file::yes")]
    pub can_reschedule: bool,
}

impl<'de> Deserialize<'de> for Recurring {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read = Recurring::deserialize(deserializer)?;
        if read.every < Span::from_secs(1) || read.notice + read.lasts >= read.every {
            return Err(de::Error::custom(
                "`every` must be 1s or more, and longer than `notice` plus `lasts`",
            ));
        }
        Ok(read)
    }
}

impl<P: Clone + Default> World<P> {
    /// A VM that has a window already keeps it.
    pub(super) fn recur(&mut self, now: Time) {
        let Some(Recurring { every, notice, lasts, can_reschedule }) = self.recurring else { return };
        let window =
            Maintenance { starts: now + notice, ends: now + notice + lasts, can_reschedule, ongoing: false };
        let mut due = self.vms();
        due.retain(|vm| {
            vm.status == Status::Running && vm.spec.stops_for_maintenance && vm.maintenance.is_none()
        });
        for id in due.iter().map(|vm| vm.id).collect::<Vec<_>>() {
            self.set_maintenance(now, id, Some(window));
        }
        self.timers.set(now + every, Timer::Recur);
    }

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

    /// Reports the host of a reservation-bound VM, which runs on until the operation ends.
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
            let operation = world.operations.add(operation);
            let ends = now + world.random.delay(Purpose::Operation, world.timing.fault_report);
            world.timers.set(ends, Timer::Reported(id, operation));
            Ok(operation)
        })
    }

    /// The VM is REPAIRING, with no notice, until it boots on another host. Stopping or deleting it fails the report.
    pub(super) fn leave_faulty_host(&mut self, now: Time, id: VmId, operation: OperationId) {
        if self.vm(id).is_none_or(|vm| vm.status != Status::Running) {
            return self.fail(now, operation, Refusal::Unavailable);
        }
        let host = self.next_id();
        self.vms[id].topology.iter_mut().for_each(|topology| topology.host = host);
        if self.vms[id].maintenance.is_some() {
            self.set_maintenance(now, id, None);
        }
        self.halt(now, id, Status::Repairing, Cause::Maintenance);
        let arrives = now
            + self.random.delay(Purpose::Delete, self.timing.delete)
            + self.random.delay(Purpose::Provision, self.timing.provision);
        self.timers.set(arrives, Timer::Moved(id));
        self.finish(now, operation);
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
