//! Records how long each VM is billed for, from what the cloud says.
//!
//! It follows the cloud and not the engine, so an adopted, orphaned or duplicate VM is billed like any other.

mod feed;

use std::collections::{BTreeMap, HashMap};

use crate::engine::NodeId;
use crate::machines::Label;
use crate::report::cost::UsageInterval;
use crate::store::records::{Changes, Lasting};
use crate::time::Time;

/// A pool, a kind of capacity, a machine type and a region.
type Priced = (String, Label, String, String);

#[derive(Default)]
pub(super) struct Meter {
    open: HashMap<u64, Open>,
    /// The VM that came last, of each node.
    latest: HashMap<NodeId, u64>,
    /// When we asked to delete each VM that we had not yet seen running.
    deleted_unseen: HashMap<u64, Time>,
    /// The last price that a policy gave each kind of VM, for one that was requested before an edit and runs after it.
    prices: BTreeMap<Priced, f64>,
    last_end: Time,
    /// The ledger has no gap from then on.
    kept_since: Time,
    /// When each provider's last complete listing began.
    listed_at: HashMap<Option<String>, Time>,
    /// Those that have ended and are not in the month's sum yet, by key.
    pub past: BTreeMap<String, UsageInterval>,
}

struct Open {
    interval: UsageInterval,
    /// `None` for a vacancy.
    node: Option<NodeId>,
    rung: Option<u8>,
    /// When it was last known to be running.
    seen_at: Time,
}

impl Meter {
    pub fn last_running(&self) -> Time {
        if self.open.is_empty() { self.last_end } else { Time::NEVER }
    }

    pub fn running(&self) -> impl Iterator<Item = &UsageInterval> {
        self.open.values().map(|open| &open.interval)
    }

    pub fn is_running(&self, vm: u64) -> bool {
        self.open.contains_key(&vm)
    }

    pub fn kept_since(&self) -> Time {
        self.kept_since
    }

    /// The provider's empty Nodes that are being billed.
    pub fn vacancies(&self, provider: &Option<String>) -> Vec<u64> {
        let is_its = |open: &&Open| open.node.is_none() && open.interval.provider == *provider;
        self.open.values().filter(is_its).map(|open| open.interval.vm).collect()
    }

    /// It is all idle time, and only a part of its machine's life.
    pub fn open_vacancy(&mut self, interval: UsageInterval, rung: Option<u8>, changes: &mut Changes) {
        let interval = UsageInterval { ready_at: Some(interval.start), partial: true, ..interval };
        self.open(Open { interval, node: None, rung, seen_at: Time::now() }, changes);
    }

    /// Takes in a bill that had ended when the journal was read, unless that is out of date by now.
    pub fn recall(&mut self, interval: UsageInterval) {
        if self.open.get(&interval.vm).is_none_or(|open| open.interval.start != interval.start) {
            self.past.entry(interval.key()).or_insert(interval);
        }
    }

    pub fn confirm(&mut self, vm: u64, seen_at: Time) {
        self.open.entry(vm).and_modify(|open| open.seen_at = seen_at);
    }

    fn open(&mut self, mut open: Open, changes: &mut Changes) {
        if let Some(asked_at) = self.deleted_unseen.remove(&open.interval.vm) {
            open.interval.stopping_at = Some(asked_at.max(open.interval.start));
        }
        changes.put(&open.interval);
        self.past.remove(&open.interval.key());
        self.latest.extend(open.node.map(|node| (node, open.interval.vm)));
        self.open.insert(open.interval.vm, open);
    }

    pub fn close_at(&mut self, vm: u64, end: Time, changes: &mut Changes) {
        self.close(vm, changes, |_| end);
    }

    fn close(&mut self, vm: u64, changes: &mut Changes, end: impl FnOnce(&mut Open) -> Time) {
        let Some(mut open) = self.open.remove(&vm) else { return };
        let (end, mut interval) = (end(&mut open), open.interval);
        let end = end.max(interval.start).max(interval.ready_at.max(interval.stopping_at).unwrap_or(end));
        (interval.end, self.last_end) = (Some(end), Time::now());
        changes.put(&interval);
        self.past.insert(interval.key(), interval);
    }

    /// A Spot VM that ends without this mark counts as preempted, and its first minute as free.
    fn begin_deletion(&mut self, vm: u64, now: Time, changes: &mut Changes) {
        match self.open.get_mut(&vm) {
            Some(open) => {
                open.interval.stopping_at.get_or_insert(now);
                changes.put(&open.interval);
            }
            None => _ = self.deleted_unseen.entry(vm).or_insert(now),
        }
    }

    /// It has stopped at some time since it was last seen.
    pub fn close_lost(&mut self, vm: u64, changes: &mut Changes) {
        self.close(vm, changes, |open| open.seen_at + (Time::now() - open.seen_at) / 2);
    }

    /// It went while the service was down.
    fn close_unseen(&mut self, vm: u64, changes: &mut Changes) {
        self.close(vm, changes, |open| {
            open.interval.miss_end(Time::now());
            open.seen_at
        });
    }

    fn amend(&mut self, node: NodeId, changes: &mut Changes, change: impl FnOnce(&mut UsageInterval)) {
        if let Some(open) = self.latest.get(&node).and_then(|vm| self.open.get_mut(vm)) {
            change(&mut open.interval);
            changes.put(&open.interval);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Span;

    #[test]
    fn a_deletion_marks_its_own_vm_even_before_that_is_seen_to_run() {
        let (mut meter, mut changes, start) = (Meter::default(), Changes::default(), Time::now());
        let open = |vm: u64| {
            Open {
            interval: serde_json::from_value(serde_json::json!({
                "vm": vm, "node": "n", "pool": "p", "machine_type": "m", "capacity": "spot", "coverable": false,
                "start": start, "staging": Span::ZERO, "partial": false, "end_unseen": false,
            }))
            .unwrap(),
            node: Some(NodeId(0)),
            rung: None,
            seen_at: start,
        }
        };
        meter.open(open(1), &mut changes);
        meter.begin_deletion(2, start - Span::from_secs(1), &mut changes);
        meter.open(open(2), &mut changes);
        meter.open(open(3), &mut changes);
        meter.begin_deletion(1, start, &mut changes);
        let marks = [1, 2, 3].map(|vm| meter.open[&vm].interval.stopping_at);
        assert_eq!(marks, [Some(start), Some(start), None]);
    }
}
