//! Things that are done to the world, by the cloud file's `[[event]]` tables or by a test.

use serde::Deserialize;

use super::{Cause, Faults, Limits, Maintenance, QuotaEntry, Status, StockEntry, TimingFile, VmId, World};
use crate::names::bare_name;
use crate::time::{Span, Time};

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct TimedEvent {
    /// Counted from the start of the world.
    pub at: Span,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Event {
    /// Sets a ceiling. VMs above it keep running.
    Stock(StockEntry),
    Quota(QuotaEntry),
    /// Changes the timings that it names.
    Timing(TimingFile),
    /// Replaces all of the faults, so an empty one stops them.
    Faults(Faults),
    /// Replaces all of the limits.
    Limits(Limits),
    Preempt {
        vm: String,
    },
    Kill {
        vm: String,
        #[serde(default)]
        how: Death,
    },
    /// Announces a window, or moves the one that is announced.
    Maintenance {
        vm: String,
        starts_in: Span,
        lasts: Span,
        #[serde(default = "super::file::yes")]
        can_reschedule: bool,
    },
    CancelMaintenance {
        vm: String,
    },
    Outage {
        lasts: Span,
    },
    Unreachable {
        zone: String,
        lasts: Span,
    },
    /// Resizes a reservation.
    Reservation {
        name: String,
        count: u32,
    },
    /// Sets how many of a reservation's slots are on hosts under repair. Its VMs keep running.
    Degrade {
        name: String,
        count: u32,
    },
    /// Each queued resize request makes its first `count` VMs, deletes them after `lasts`, and stays queued.
    FalseStart {
        count: usize,
        lasts: Span,
    },
    /// Ends the `flex_wait` of every queued request. Stock and quota still apply.
    Grant {},
    /// Breaks or mends a template, for boots that begin from now on.
    Template {
        name: String,
        never_boots: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Death {
    /// The VM stays, as TERMINATED.
    #[default]
    Stop,
    /// Someone else deletes it.
    Delete,
    /// The guest dies while the VM stays RUNNING.
    Hang,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EventError {
    #[error("no running VM is named `{0}`")]
    NoSuchVm(String),
    #[error("no reservation is named `{0}`")]
    NoSuchReservation(String),
}

impl<P: Clone + Default> World<P> {
    pub fn apply(&mut self, now: Time, event: &Event) -> Result<(), EventError> {
        self.run_timers(now);
        self.apply_now(now, event)
    }

    pub(super) fn apply_now(&mut self, now: Time, event: &Event) -> Result<(), EventError> {
        match event {
            Event::Stock(entry) => self.set_stock(entry),
            Event::Quota(entry) => self.set_quota(entry),
            Event::Timing(timing) => self.timing = timing.over(self.timing),
            Event::Faults(faults) => self.faults = *faults,
            Event::Limits(limits) => self.limits = *limits,
            Event::Preempt { vm } => self.give_notice(now, self.running(vm)?),
            Event::Kill { vm, how } => self.die(now, self.running(vm)?, *how),
            Event::Maintenance { vm, starts_in, lasts, can_reschedule } => {
                let (starts, can_reschedule) = (now + *starts_in, *can_reschedule);
                let window = Maintenance { starts, ends: starts + *lasts, can_reschedule, ongoing: false };
                self.set_maintenance(now, self.running(vm)?, Some(window));
            }
            Event::CancelMaintenance { vm } => self.set_maintenance(now, self.running(vm)?, None),
            Event::Outage { lasts } => self.outage_ends = now + *lasts,
            Event::Unreachable { zone, lasts } => {
                let zone = self.zone(zone);
                self.names.zone_mut(zone).unreachable_until = now + *lasts;
            }
            Event::Reservation { name, count } => self.resize_reservation(name, *count)?,
            Event::Degrade { name, count } => self.reservation_named(name)?.degraded = *count,
            Event::FalseStart { count, lasts } => self.start_falsely(now, *count, *lasts),
            Event::Grant {} => self.ripen_all(),
            Event::Template { name, never_boots } => self.set_broken(name, *never_boots),
        }
        self.grant_ripe(now);
        Ok(())
    }

    fn running(&self, text: &str) -> Result<VmId, EventError> {
        let name = self.find_name(text);
        let vm =
            self.zones().filter_map(|zone| self.get(zone, name?)).find(|vm| vm.status == Status::Running);
        vm.map(|vm| vm.id).ok_or_else(|| EventError::NoSuchVm(text.into()))
    }

    /// Kills a VM that exists. Time must have been advanced to `now`.
    pub fn die(&mut self, now: Time, id: VmId, how: Death) {
        match how {
            Death::Stop => self.stop(now, id, Cause::Died),
            Death::Hang => self.power_off(now, id, Cause::Died),
            Death::Delete => {
                self.begin_delete(now, id, Cause::Died);
            }
        }
    }

    pub(super) fn set_broken(&mut self, template: &str, broken: bool) {
        let image = self.name(bare_name(template));
        self.broken_images.retain(|&other| other != image);
        self.broken_images.extend(broken.then_some(image));
    }
}
