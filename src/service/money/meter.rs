//! Records how long each VM is billed for, from what the cloud says.
//!
//! It follows the cloud and not the engine, so an adopted, orphaned or duplicate VM is billed like any other.

use std::collections::{BTreeMap, HashMap};

use crate::cloud::VmStatus;
use crate::engine::{NodeId, NodeState, Record, StopReason, VmFact, What};
use crate::gce::Vm;
use crate::policy::{Pool, Rung};
use crate::report::cost::{Stint, is_coverable, price_of};
use crate::service::{Message, Service};
use crate::store::records::{Changes, LAST_SEEN, Lasting};
use crate::time::{Span, Time};

/// A listing may show a VM this long after it went, or lack one that exists.
const LISTING_LAG: Span = Span::from_mins(10);

#[derive(Default)]
pub(super) struct Meter {
    open: HashMap<u64, Open>,
    /// The VM that came last, of each node.
    latest: HashMap<NodeId, u64>,
    /// VMs whose bill has lately ended, and when.
    ended: HashMap<u64, Time>,
    last_end: Time,
    listed_at: Time,
    /// Those that have ended and are not in the month's sum yet, by key.
    pub past: BTreeMap<String, Stint>,
}

struct Open {
    stint: Stint,
    node: Option<NodeId>,
    rung: Option<u8>,
    /// When it was last known to be running.
    seen_at: Time,
}

impl Meter {
    pub fn last_running(&self) -> Time {
        if self.open.is_empty() { self.last_end } else { Time::NEVER }
    }

    pub fn running(&self) -> impl Iterator<Item = &Stint> {
        self.open.values().map(|open| &open.stint)
    }

    fn open(&mut self, open: Open, changes: &mut Changes) {
        changes.put(&open.stint);
        self.past.remove(&open.stint.key());
        self.latest.extend(open.node.map(|node| (node, open.stint.vm)));
        self.open.insert(open.stint.vm, open);
    }

    fn close(&mut self, vm: u64, changes: &mut Changes, end: impl FnOnce(&mut Open) -> Time) {
        let Some(mut open) = self.open.remove(&vm) else { return };
        let (end, mut stint) = (end(&mut open), open.stint);
        let end = end.max(stint.start).max(stint.ready_at.max(stint.stopping_at).unwrap_or(end));
        (stint.end, self.last_end) = (Some(end), Time::now());
        changes.put(&stint);
        self.ended.insert(vm, end);
        self.past.insert(stint.key(), stint);
    }

    /// It has stopped at some time since it was last seen.
    fn close_lost(&mut self, vm: u64, changes: &mut Changes) {
        self.close(vm, changes, |open| open.seen_at + (Time::now() - open.seen_at) / 2);
    }

    fn amend(&mut self, node: NodeId, changes: &mut Changes, change: impl FnOnce(&mut Stint)) {
        if let Some(open) = self.latest.get(&node).and_then(|vm| self.open.get_mut(vm)) {
            change(&mut open.stint);
            changes.put(&open.stint);
        }
    }
}

impl Service {
    pub(super) fn meter_cloud(&mut self, message: &Message) {
        let (now, meter, changes) = (Time::now(), &mut self.money.meter, &mut self.batch.records);
        match message {
            Message::Listing(as_of, Ok(listing)) => {
                if listing.unreachable.is_empty() {
                    meter.listed_at = *as_of;
                }
                if !(meter.open.is_empty() && self.money.terms.open.is_empty()) {
                    changes.note(LAST_SEEN, as_of);
                }
                listing.vms.iter().for_each(|vm| self.see(vm, *as_of));
            }
            Message::Created(_, outcome) => outcome.vms.iter().for_each(|vm| self.see(vm, now)),
            Message::Inspected(target, Some(vm)) if vm.id == target.id => self.see(vm, now),
            Message::Inspected(target, _) => meter.close_lost(target.id, changes),
            Message::Deleted(target, None) => meter.close(target.id, changes, |open| {
                open.stint.stopping_at.get_or_insert(now);
                now
            }),
            Message::Report(node, Ok(report)) => {
                if let Some(staging) = report.phases().staging {
                    meter.amend(*node, changes, |stint| stint.staging = staging);
                }
            }
            _ => {}
        }
    }

    pub(in crate::service) fn account_for(&mut self, record: &Record) {
        let (now, meter, changes) = (Time::now(), &mut self.money.meter, &mut self.batch.records);
        for &node in &record.nodes {
            match record.what {
                What::Registered { .. } => meter.amend(node, changes, |stint| {
                    let guessed = stint.ready_at == Some(stint.start) && !stint.partial;
                    stint.ready_at = stint.ready_at.filter(|_| !guessed).or(Some(now));
                }),
                What::PowerDown(_) => {
                    meter.amend(node, changes, |stint| _ = stint.ready_at.get_or_insert(stint.start))
                }
                // The record does not say which of the two VMs goes.
                What::Delete(StopReason::Duplicate) => {}
                What::Delete(_) => {
                    meter.amend(node, changes, |stint| _ = stint.stopping_at.get_or_insert(now))
                }
                _ => {}
            }
        }
    }

    fn see(&mut self, vm: &Vm, as_of: Time) {
        let (meter, changes) = (&mut self.money.meter, &mut self.batch.records);
        match (meter.open.get_mut(&vm.id), vm.status) {
            (Some(open), VmStatus::Running) => (open.seen_at, open.rung) = (open.seen_at.max(as_of), vm.rung),
            // A shutdown that we asked for is billed until it is over.
            (Some(open), VmStatus::Stopped) if open.stint.stopping_at.is_none() && open.seen_at <= as_of => {
                meter.close_lost(vm.id, changes)
            }
            (None, VmStatus::Running) => {
                let start = vm.started_at.unwrap_or(vm.created_at).min(Time::now());
                if meter.ended.get(&vm.id).is_none_or(|end| start > *end) {
                    self.open_stint(vm, start, as_of);
                }
            }
            _ => {}
        }
    }

    fn open_stint(&mut self, vm: &Vm, start: Time, seen_at: Time) {
        let Some(VmFact { node, reservation, .. }) = self.fact(vm) else { return };
        let pool = self.engine.pool(self.engine.fleet().place_of(node).0);
        let price = price_of(pool, vm.rung, vm.capacity, &vm.machine_type);
        let stint = Stint {
            vm: vm.id,
            node: vm.name.clone(),
            pool: pool.name.clone(),
            machine_type: vm.machine_type.clone(),
            capacity: vm.capacity,
            reservation: reservation.and_then(|id| self.own_reservation(id)),
            price,
            coverable: is_coverable(pool, vm.capacity, price),
            start,
            ready_at: None,
            staging: Span::ZERO,
            stopping_at: None,
            end: None,
            partial: false,
            end_unseen: false,
        };
        self.money
            .meter
            .open(Open { stint, node: Some(node), rung: vm.rung, seen_at }, &mut self.batch.records);
    }

    /// Takes up the bills that the last run left open, and ends those of VMs that have gone since.
    pub(super) fn resume_meter(&mut self, vms: &[Vm]) {
        let (now, last_seen) = (Time::now(), self.journal.note(LAST_SEEN).unwrap_or(Time::EPOCH));
        let status: HashMap<u64, VmStatus> = vms.iter().map(|vm| (vm.id, vm.status)).collect();
        for stint in self.journal.unfinished::<Stint>().unwrap_or_default() {
            let (vm, node) = (stint.vm, self.engine.node_named(&stint.node));
            let (meter, changes) = (&mut self.money.meter, &mut self.batch.records);
            meter.open(Open { stint, node, rung: None, seen_at: last_seen }, changes);
            if status.get(&vm) != Some(&VmStatus::Running) {
                meter.close(vm, changes, |open| {
                    open.stint.miss_end(now);
                    last_seen
                });
            }
        }
        vms.iter().for_each(|vm| self.see(vm, now));
    }

    /// A new price holds from now on, so past months stay as they were. One that was unknown is filled in.
    pub(super) fn reprice(&mut self, now: Time) {
        let (meter, changes) = (&mut self.money.meter, &mut self.batch.records);
        for vm in meter.open.keys().copied().collect::<Vec<_>>() {
            let Open { ref stint, node, rung, seen_at } = meter.open[&vm];
            // The pool's prices say nothing of a VM that it would no longer make.
            let makes = |rung: &Rung| rung.kind == stint.capacity && rung.machine_type == stint.machine_type;
            let priced = |pool: &&Pool| pool.rungs.iter().any(makes) || stint.price.is_none();
            let Some(pool) = self.policy.pool(&stint.pool).filter(priced) else { continue };
            let price = price_of(pool, rung, stint.capacity, &stint.machine_type).or(stint.price);
            if price == stint.price || stint.stopping_at.is_some() {
                continue;
            }
            let mut next =
                Stint { price, coverable: is_coverable(pool, stint.capacity, price), ..stint.clone() };
            if stint.price.is_some() {
                next = Stint { start: now, partial: true, ..next };
                meter.close(vm, changes, |open| {
                    open.stint.partial = true;
                    now
                });
            }
            meter.open(Open { stint: next, node, rung, seen_at }, changes);
        }
    }

    /// Settles what no message will: a registration that was missed, and a VM that is simply listed no more.
    pub(super) fn tidy_meter(&mut self, now: Time) {
        let (meter, changes) = (&mut self.money.meter, &mut self.batch.records);
        meter.ended.retain(|_, end| *end + LISTING_LAG * 2 > now);
        let mut gone = Vec::new();
        for Open { stint, node, seen_at, .. } in meter.open.values_mut() {
            let is_up =
                |node| matches!(self.engine.node_status(node).state, NodeState::Idle | NodeState::Busy);
            if stint.ready_at.is_none() && node.is_some_and(is_up) {
                stint.ready_at = Some(stint.start);
                changes.put(stint);
            }
            gone.extend((*seen_at + LISTING_LAG < meter.listed_at).then_some(stint.vm));
        }
        gone.into_iter().for_each(|vm| meter.close(vm, changes, |open| open.seen_at));
    }
}
