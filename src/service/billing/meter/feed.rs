//! Opens and ends the meter's bills, from what providers report and from the policy's prices.

use std::collections::HashMap;

use super::{Open, Priced};
use crate::engine::{InstanceFact, InstanceTarget, NodeState, PoolId, Record, RecordKind, StockId};
use crate::machines::{Label, region_of};
use crate::policy::Pool;
use crate::provider::{Instance, ProviderId, VmStatus};
use crate::report::cost::{self, UNDIVIDED, UsageInterval, is_coverable, price_of};
use crate::service::billing::terms::Terms;
use crate::service::{Message, Service};
use crate::store::records::LAST_SEEN;
use crate::time::{Span, Time};

/// A listing may show a VM this long after it went, or lack one that exists.
const LISTING_LAG: Span = Span::from_mins(10);
const PRICES_NOTE: &str = "prices_by_region";

impl Open {
    /// When the VM started again, if it has stopped and done so since it was last seen.
    fn restart_of(&self, vm: &Instance) -> Option<Time> {
        vm.started_at.filter(|at| *at > self.seen_at && self.interval.stopping_at.is_none())
    }
}

/// How a running VM with no open bill is billed.
#[derive(Debug, PartialEq)]
enum Sequel {
    /// The listing is out of date.
    Nothing,
    /// It was taken for gone, and has run all along.
    Reopen,
    From(Time),
}

impl Sequel {
    /// For a VM that started at `start` by its provider's clock, and whose latest bill is `last`.
    fn of(last: &UsageInterval, end: Time, start: Time, as_of: Time) -> Sequel {
        // A bill's end may be a guess, and later than the next start.
        if start > end.min(last.start + UNDIVIDED) {
            Sequel::From(start.max(end))
        } else if last.end_unseen {
            Sequel::Reopen
        } else if as_of > end + LISTING_LAG {
            Sequel::From(as_of)
        } else {
            Sequel::Nothing
        }
    }
}

fn makes(pool: &Pool, (provider, capacity, machine_type): (Option<&str>, Label, &str)) -> bool {
    pool.rungs.iter().any(|rung| cost::makes(rung, provider, capacity, machine_type))
}

fn start_of(vm: &Instance) -> Time {
    vm.started_at.unwrap_or(vm.created_at).min(Time::now())
}

/// It is never before the VM's start, so that a provider whose clock is ahead does not seem to have restarted it.
fn seen_at(vm: &Instance, as_of: Time) -> Time {
    as_of.max(vm.started_at.unwrap_or(as_of))
}

/// Where a provider's last listing is noted. One provider may be out of reach while the others answer.
fn last_seen_note(provider: &Option<String>) -> String {
    format!("{LAST_SEEN} {}", provider.as_deref().unwrap_or_default())
}

impl Service {
    pub(in crate::service::billing) fn meter_cloud(&mut self, message: &Message) {
        let (now, meter, changes) = (Time::now(), &mut self.billing.meter, &mut self.batch.records);
        match message {
            Message::Listing(provider, as_of, listing) => {
                if listing.unreachable.is_empty() {
                    meter.listed_at.insert(self.links[usize::from(provider.0)].name.clone(), *as_of);
                }
                if !(meter.open.is_empty() && self.billing.charges.open.is_empty()) {
                    changes.note(LAST_SEEN, as_of);
                    changes.note(&last_seen_note(&self.links[usize::from(provider.0)].name), as_of);
                }
                listing.vms.iter().for_each(|vm| self.see(*provider, vm, *as_of));
            }
            Message::Vacancies(provider, vacancies) => self.see_vacancies(*provider, vacancies),
            Message::Created(provider, _, outcome) => {
                outcome.vms.iter().for_each(|vm| self.see(*provider, vm, now))
            }
            Message::Inspected(target, as_of, Some(vm)) => {
                self.see(self.engine.fleet().provider_of(target.location), vm, *as_of)
            }
            Message::Inspected(target, _, None) => meter.close_lost(target.id, changes),
            Message::Deleted(target, None) => meter.close(target.id, changes, |open| {
                open.interval.stopping_at.get_or_insert(now);
                now
            }),
            Message::Report(node, Ok(report)) => {
                if let Some(staging) = report.phases().staging {
                    meter.amend(*node, changes, |interval| interval.staging = staging);
                }
            }
            _ => {}
        }
    }

    pub(in crate::service) fn account_for(&mut self, record: &Record) {
        let (now, meter, changes) = (Time::now(), &mut self.billing.meter, &mut self.batch.records);
        for &node in &record.nodes {
            match record.kind {
                RecordKind::Registered { .. } => meter.amend(node, changes, |interval| {
                    let guessed = interval.ready_at == Some(interval.start) && !interval.partial;
                    interval.ready_at = interval.ready_at.filter(|_| !guessed).or(Some(now));
                }),
                RecordKind::PowerDown(_) => {
                    meter.amend(node, changes, |interval| _ = interval.ready_at.get_or_insert(interval.start))
                }
                _ => {}
            }
        }
    }

    pub(in crate::service) fn account_for_deletions(&mut self, targets: &[InstanceTarget]) {
        for target in targets.iter().filter(|_| !self.policy.serving.shadow) {
            self.billing.meter.begin_deletion(target.id, Time::now(), &mut self.batch.records);
        }
    }

    fn see(&mut self, provider: ProviderId, vm: &Instance, as_of: Time) {
        let label = self.label_of(provider, vm);
        let (meter, changes) = (&mut self.billing.meter, &mut self.batch.records);
        match (meter.open.get_mut(&vm.id), vm.status) {
            (Some(open), VmStatus::Running) if open.restart_of(vm).is_some() => {
                let again = open.restart_of(vm).unwrap_or(as_of).min(Time::now());
                meter.close(vm.id, changes, |open| open.seen_at + (again - open.seen_at) / 2);
                self.begin_bill(provider, vm, as_of);
            }
            // A VM may enter or leave a reservation that is consumed automatically.
            (Some(open), VmStatus::Running)
                if open.interval.capacity != label
                    && open.seen_at < as_of
                    && open.interval.stopping_at.is_none() =>
            {
                let (now, ready_at) = (Time::now(), open.interval.ready_at);
                open.interval.partial = true;
                meter.close_at(vm.id, now, changes);
                self.open_stint(provider, vm, now, as_of);
                if let Some(open) = self.billing.meter.open.get_mut(&vm.id) {
                    (open.interval.partial, open.interval.ready_at) = (true, ready_at);
                    self.batch.records.put(&open.interval);
                }
            }
            (Some(open), VmStatus::Running) => (open.seen_at, open.rung) = (open.seen_at.max(as_of), vm.rung),
            // A shutdown that we asked for is billed until it is over.
            (Some(open), VmStatus::Stopped)
                if open.interval.stopping_at.is_none() && open.seen_at <= as_of =>
            {
                meter.close_lost(vm.id, changes)
            }
            (None, VmStatus::Running) => self.begin_bill(provider, vm, as_of),
            _ => {}
        }
    }

    /// Bills a running VM from its start, except for the time that its earlier bills cover.
    fn begin_bill(&mut self, provider: ProviderId, vm: &Instance, as_of: Time) {
        let Some(node) = self.engine.node_named(&vm.name) else { return };
        let start = start_of(vm);
        let last = self.last_bill(vm.id).map(|last| last.map(|last| (last.end, last)));
        let from = match last {
            Ok(None) => start,
            Ok(Some((Some(end), last))) => match Sequel::of(&last, end, start, as_of) {
                Sequel::Nothing => return,
                Sequel::From(from) => from,
                Sequel::Reopen => {
                    let interval = UsageInterval { end: None, end_unseen: false, ..last };
                    let open =
                        Open { interval, node: Some(node), rung: vm.rung, seen_at: seen_at(vm, as_of) };
                    self.billing.meter.open(open, &mut self.batch.records);
                    return self.reprice_vm(vm.id, Time::now());
                }
            },
            // The journal has, or may have, a bill from an earlier run. That will be ended where this one begins.
            Ok(Some((None, _))) | Err(_) => start.max(self.billing.meter.kept_since),
        };
        self.open_stint(provider, vm, from, as_of);
    }

    fn last_bill(&self, vm: u64) -> anyhow::Result<Option<UsageInterval>> {
        let lately = self.billing.meter.past.range(format!("{vm} ")..format!("{vm}!"));
        let mut bills: Vec<UsageInterval> = lately.map(|(_, bill)| bill.clone()).collect();
        if bills.is_empty() {
            bills = self.journal.records_of(&vm.to_string())?;
        }
        Ok(bills.into_iter().max_by_key(|bill| bill.start))
    }

    fn open_stint(&mut self, provider: ProviderId, vm: &Instance, start: Time, as_of: Time) {
        let Some(InstanceFact { node, stock, .. }) = self.fact(provider, vm) else { return };
        let terms = self.terms_of_vm(provider, vm, self.engine.fleet().place_of(node).0, stock);
        let mut interval = self.interval_of(provider, (vm.id, &vm.name), terms, start);
        // Either way it is only a part of its machine's life.
        interval.partial =
            start > start_of(vm) || self.engine.catalog().class(provider, vm.capacity).autoscaled;
        let open = Open { interval, node: Some(node), rung: vm.rung, seen_at: seen_at(vm, as_of) };
        self.billing.meter.open(open, &mut self.batch.records);
    }

    fn terms_of_vm(
        &self,
        provider: ProviderId,
        vm: &Instance,
        pool: PoolId,
        stock: Option<StockId>,
    ) -> Terms {
        let (pool, capacity) = (self.engine.pool(pool), self.label_of(provider, vm));
        let provider = self.stored_name(provider);
        let kind = (pool.name.clone(), capacity, vm.machine_type.clone(), region_of(&vm.zone).to_owned());
        let made_as = (provider.as_deref(), capacity, vm.machine_type.as_str());
        let former = self.billing.meter.prices.get(&kind).filter(|_| !makes(pool, made_as));
        Terms {
            pool: pool.name.clone(),
            capacity,
            machine_type: vm.machine_type.clone(),
            zone: vm.zone.clone(),
            reservation: stock.and_then(|id| self.own_reservation(id)),
            price: former.copied().or_else(|| price_of(pool, vm.rung, made_as, Some(&vm.zone))),
        }
    }

    /// Takes up the bills that the last run left open. Each goes on until its provider has been read.
    pub(in crate::service::billing) fn resume_meter(&mut self) {
        let last_seen = self.journal.note(LAST_SEEN).unwrap_or(Time::EPOCH);
        for (kind, price) in self.journal.note::<Vec<(Priced, f64)>>(PRICES_NOTE).unwrap_or_default() {
            self.billing.meter.prices.entry(kind).or_insert(price);
        }
        let unfinished = self.take_up::<UsageInterval>();
        let has_gone_on = !unfinished.is_empty() && last_seen > Time::EPOCH;
        self.billing.meter.kept_since = if has_gone_on { last_seen } else { Time::now() };
        for interval in unfinished {
            let (vm, node) = (interval.vm, self.engine.node_named(&interval.node));
            let is_watched = self.links.iter().any(|link| link.name == interval.provider);
            let (meter, changes) = (&mut self.billing.meter, &mut self.batch.records);
            // The first release kept one time for all providers.
            let listed_at = self.journal.note(&last_seen_note(&interval.provider)).unwrap_or(last_seen);
            let seen_at = listed_at.max(interval.start);
            meter.open(Open { interval, node, rung: None, seen_at }, changes);
            if !is_watched {
                meter.close_unseen(vm, changes);
            }
        }
    }

    /// Takes in a provider's inventory, and ends the bills of its VMs that have gone since the last run.
    pub(in crate::service::billing) fn settle_meter(&mut self, provider: ProviderId, vms: &[Instance]) {
        let listed: HashMap<u64, &Instance> = vms.iter().map(|vm| (vm.id, vm)).collect();
        let name = self.stored_name(provider);
        let (meter, changes) = (&mut self.billing.meter, &mut self.batch.records);
        let mut gone = Vec::new();
        for open in meter.open.values_mut().filter(|open| open.interval.provider == name) {
            let vm = listed.get(&open.interval.vm);
            if let Some(vm) = vm.filter(|_| open.interval.zone.is_none()) {
                open.interval.zone = Some(vm.zone.clone());
                changes.put(&open.interval);
            }
            let has_stopped =
                vm.is_none_or(|vm| vm.status != VmStatus::Running || open.restart_of(vm).is_some());
            gone.extend(has_stopped.then_some(open.interval.vm));
        }
        gone.into_iter().for_each(|vm| meter.close_unseen(vm, changes));
        vms.iter().for_each(|vm| self.see(provider, vm, Time::now()));
    }

    /// A new price holds from now on, so past months stay as they were. One that was unknown is filled in.
    pub(in crate::service::billing) fn reprice(&mut self, now: Time) {
        let (meter, changes) = (&mut self.billing.meter, &mut self.batch.records);
        for pool in &self.policy.pools {
            for rung in pool.rungs.iter().rev() {
                meter.prices.extend(rung.zones.iter().filter_map(|zone| {
                    let kind = (
                        pool.name.clone(),
                        rung.label(),
                        rung.machine_type.clone(),
                        region_of(zone).to_owned(),
                    );
                    Some((kind, rung.price_in(zone)?))
                }));
            }
        }
        changes.note(PRICES_NOTE, &Vec::from_iter(&meter.prices));
        for vm in meter.open.keys().copied().collect::<Vec<_>>() {
            self.reprice_vm(vm, now);
        }
    }

    fn reprice_vm(&mut self, vm: u64, now: Time) {
        let (meter, changes) = (&mut self.billing.meter, &mut self.batch.records);
        let Open { ref interval, node, rung, seen_at } = meter.open[&vm];
        // The pool's prices say nothing of a VM that it would no longer make.
        let priced = |pool: &&Pool| {
            makes(pool, (interval.provider.as_deref(), interval.capacity, &interval.machine_type))
                || interval.price.is_none()
        };
        let Some(pool) = self.policy.pool(&interval.pool).filter(priced) else { return };
        let price = interval.price_in(pool, rung).or(interval.price);
        if price == interval.price || interval.stopping_at.is_some() {
            return;
        }
        let mut next = UsageInterval {
            price,
            coverable: is_coverable(pool, interval.capacity, price),
            ..interval.clone()
        };
        // A VM's first minute is billed as a whole, so a younger VM takes the new price from its start.
        if interval.price.is_some() && (interval.partial || now - interval.start >= UNDIVIDED) {
            next = UsageInterval { start: now, partial: true, ..next };
            meter.close(vm, changes, |open| {
                open.interval.partial = true;
                now
            });
        }
        meter.open(Open { interval: next, node, rung, seen_at }, changes);
    }

    /// Settles what no message will: a registration that was missed, and a VM that is simply listed no more.
    pub(in crate::service::billing) fn tidy_meter(&mut self, now: Time) {
        let (meter, changes) = (&mut self.billing.meter, &mut self.batch.records);
        meter.deleted_unseen.retain(|_, at| *at + LISTING_LAG * 2 > now);
        let mut gone = Vec::new();
        for Open { interval, node, seen_at, .. } in meter.open.values_mut() {
            let is_up =
                |node| matches!(self.engine.node_status(node).state, NodeState::Idle | NodeState::Busy);
            if interval.ready_at.is_none() && node.is_some_and(is_up) {
                interval.ready_at = Some(interval.start);
                changes.put(interval);
            }
            let is_unlisted =
                meter.listed_at.get(&interval.provider).is_some_and(|at| *seen_at + LISTING_LAG < *at);
            gone.extend(is_unlisted.then_some(interval.vm));
        }
        gone.into_iter().for_each(|vm| meter.close(vm, changes, |open| open.seen_at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_whose_bill_has_ended_is_billed_again_only_for_other_time() {
        let at = |minute| Time::EPOCH + Span::from_mins(minute);
        let sequel = |end_unseen: bool, start, as_of| {
            let last = serde_json::json!({
                "vm": 1, "node": "n", "pool": "p", "machine_type": "m", "capacity": "spot", "coverable": false,
                "start": at(10), "staging": Span::ZERO, "partial": true, "end_unseen": end_unseen,
            });
            Sequel::of(&serde_json::from_value(last).unwrap(), at(20), at(start), at(as_of))
        };
        assert_eq!(sequel(false, 5, 21), Sequel::Nothing);
        assert_eq!(sequel(false, 5, 50), Sequel::From(at(50)));
        assert_eq!(sequel(true, 5, 21), Sequel::Reopen);
        assert_eq!([sequel(true, 25, 26), sequel(false, 19, 21)], [at(25), at(20)].map(Sequel::From));
    }
}
