//! Remembers where capacity ran out, and for how large a request.

use std::collections::BTreeMap;

use super::fleet::{MachineTypeId, ZoneId};
use super::record::Outcome;
use crate::machines::Capacity;
use crate::policy::Policy;
use crate::time::{Span, Time};

/// A failure this long after the last pause ended starts a new series.
const FORGIVEN_AFTER: Span = Span::from_mins(30);

/// A pause that grows with each failure in a row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff {
    pub until: Time,
    /// The smallest request that failed. Smaller ones may still succeed.
    pub size: u32,
    failures: u32,
}

impl Default for Backoff {
    fn default() -> Backoff {
        Backoff { until: Time::LONG_AGO, size: 0, failures: 0 }
    }
}

impl Backoff {
    /// Failures during a pause are the same news again, and do not lengthen it.
    pub fn fail(&mut self, now: Time, size: u32, policy: &Policy) {
        if now < self.until {
            self.size = self.size.min(size);
            return;
        }
        let failures = if now - self.until > FORGIVEN_AFTER { 1 } else { self.failures + 1 };
        *self = Backoff { until: now + policy.retry_after(failures), size, failures };
    }

    pub fn succeed(&mut self, size: u32) {
        if size >= self.size {
            *self = Backoff::default();
        }
    }
}

/// Zone, machine type and kind of capacity.
pub(super) type Market = (ZoneId, MachineTypeId, Capacity);

#[derive(Debug, Default)]
pub(super) struct Cooldowns(BTreeMap<Market, (Backoff, Outcome)>);

impl Cooldowns {
    pub fn fail(&mut self, market: Market, now: Time, size: u32, outcome: Outcome, policy: &Policy) {
        let entry = self.0.entry(market).or_insert((Backoff::default(), outcome));
        entry.0.fail(now, size, policy);
        entry.1 = outcome;
    }

    pub fn succeed(&mut self, market: Market, size: u32) {
        if let Some((backoff, _)) = self.0.get_mut(&market) {
            backoff.succeed(size);
        }
    }

    /// Until when, and after what, a request of this size should not be made.
    pub fn cooling(&self, market: Market, now: Time, size: u32) -> Option<(Time, Outcome)> {
        let (backoff, outcome) = self.0.get(&market)?;
        (now < backoff.until && size >= backoff.size).then_some((backoff.until, *outcome))
    }
}
