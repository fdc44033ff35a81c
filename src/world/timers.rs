//! The world's future. Timers fire by time, then in the order in which they were set.
//!
//! None is ever cancelled: one that no longer applies is stale, and is dropped unfired.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::flex::Waiter;
use super::{Cause, Death, Happened, Name, OperationId, Status, VmId, World, Zone};
use crate::time::Time;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Event(usize),
    Finish(OperationId),
    Provisioned(VmId, Option<OperationId>),
    /// With the number of the boot, as a reset overtakes the one before.
    Booted(VmId, u32),
    Notice(VmId),
    Preempted(VmId),
    Expired(VmId),
    Died(VmId),
    Gone(VmId),
    Maintenance(VmId),
    /// The report of a faulty host has been dealt with.
    Reported(VmId, OperationId),
    /// The VM has reached its new host.
    Moved(VmId),
    /// A false start ends.
    Recall(VmId),
    /// The next notice of the recurring maintenance.
    Recur,
    Ripe(Waiter),
    WaitExpired(VmId),
    Cancel(Waiter, OperationId),
    GroupGone(Zone, Name),
    ReservationEnds(usize),
}

#[derive(Default)]
pub(super) struct Timers {
    heap: BinaryHeap<Reverse<(Time, u64, Timer)>>,
    count: u64,
    size_after_sweep: usize,
}

impl Timers {
    pub fn set(&mut self, at: Time, timer: Timer) {
        self.count += 1;
        self.heap.push(Reverse((at, self.count, timer)));
    }

    pub fn next(&self) -> Option<Time> {
        self.heap.peek().map(|entry| entry.0.0)
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.heap.len()
    }
}

impl<P: Clone + Default> World<P> {
    pub(super) fn run_timers(&mut self, now: Time) {
        while let Some(&Reverse((at, _, timer))) = self.timers.heap.peek()
            && at <= now
        {
            self.timers.heap.pop();
            if self.applies(at, timer) {
                self.fire(at, timer);
            }
        }
    }

    /// Keeps `next_wake` true, and far-off timers of dead VMs from piling up.
    pub(super) fn drop_stale_timers(&mut self) {
        while self.timers.heap.peek().is_some_and(|&Reverse((at, _, timer))| !self.applies(at, timer)) {
            self.timers.heap.pop();
        }
        if self.timers.heap.len() > 2 * self.timers.size_after_sweep + 256 {
            let mut heap = std::mem::take(&mut self.timers.heap);
            heap.retain(|&Reverse((at, _, timer))| self.applies(at, timer));
            self.timers.size_after_sweep = heap.len();
            self.timers.heap = heap;
        }
    }

    /// Once false for a timer, this stays false, unless a stopped VM is started.
    fn applies(&self, at: Time, timer: Timer) -> bool {
        let status = |id| self.vm(id).map(|vm| vm.status);
        match timer {
            Timer::Booted(id, boot) => self.vm(id).is_some_and(|vm| vm.powered && vm.boots == boot),
            Timer::Notice(id) | Timer::Preempted(id) | Timer::Expired(id) | Timer::Died(id) => {
                matches!(status(id), Some(Status::Running | Status::Repairing))
            }
            Timer::Maintenance(id) => {
                let window = self.vm(id).and_then(|vm| vm.maintenance);
                window.is_some_and(|window| at == if window.ongoing { window.ends } else { window.starts })
            }
            Timer::Moved(id) => status(id) == Some(Status::Repairing),
            Timer::Recall(id) => status(id).is_some(),
            Timer::WaitExpired(id) => status(id) == Some(Status::Pending),
            Timer::Ripe(waiter) => self.queue.is_unripe(waiter),
            Timer::Event(_)
            | Timer::Recur
            | Timer::Finish(_)
            | Timer::Provisioned(..)
            | Timer::Reported(..)
            | Timer::Gone(_)
            | Timer::Cancel(..)
            | Timer::GroupGone(..)
            | Timer::ReservationEnds(_) => true,
        }
    }

    fn fire(&mut self, now: Time, timer: Timer) {
        match timer {
            Timer::Event(index) => {
                // A scheduled event whose VM is not running at that moment has nothing to act on.
                let _ = self.apply_now(now, &self.scheduled[index].clone());
            }
            Timer::Finish(operation) => self.finish(now, operation),
            Timer::Provisioned(id, operation) => self.provisioned(now, id, operation),
            Timer::Booted(id, _) => {
                let vm = &mut self.vms[id];
                vm.booted = true;
                let vm = vm.reference();
                self.emit(now, Happened::Booted(vm));
            }
            Timer::Notice(id) => self.give_notice(now, id),
            Timer::Preempted(id) => self.preempt(now, id),
            Timer::Expired(id) => self.terminate(now, id, Cause::Expired),
            Timer::Died(id) => self.die(now, id, Death::Stop),
            Timer::Gone(id) => self.remove(now, id),
            Timer::Maintenance(id) => self.step_maintenance(now, id),
            Timer::Reported(id, operation) => self.leave_faulty_host(now, id, operation),
            Timer::Moved(id) => self.start(now, id),
            Timer::Recall(id) => self.die(now, id, Death::Delete),
            Timer::Recur => self.recur(now),
            Timer::Ripe(waiter) => self.ripen(now, waiter),
            Timer::WaitExpired(id) => self.expire_wait(now, id),
            Timer::Cancel(waiter, operation) => self.finish_cancel(now, waiter, operation),
            Timer::GroupGone(zone, name) => self.remove_group(zone, name),
            Timer::ReservationEnds(index) => self.end_reservation(now, index),
        }
    }
}
