//! One request to the cloud, from sending it to learning how it ended.
//!
//! While an attempt is open its nodes get no other, so a request with an unknown fate never makes a second VM.

use std::sync::Arc;

use super::action::{Action, Create};
use super::demand::{Demand, DemandId, Progress, Setback};
use super::event::{OpenAttempt, Power, VmFact};
use super::fleet::{NodeId, PoolId, ReservationId, Serial};
use super::node::Phase;
use super::pool::Source;
use super::record::{Note, Outcome, Remark, StopReason, Try, What};
use super::{Engine, Timer};
use crate::cloud::{Failure, FailureClass};
use crate::machines::{Capacity, region_of};
use crate::time::{Span, Time};

const MAX_VMS_PER_REQUEST: u32 = 5000;
/// Google queues a single VM for 90 s to 2 h; a longer wait takes several requests.
const QUEUE_RANGE: (Span, Span) = (Span::from_secs(90), Span::from_hours(2));
const API_RETRY_PAUSE: Span = Span::from_secs(5);
const NAME_TAKEN_REST: Span = Span::from_mins(15);

/// What the ladder chose.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub rung: usize,
    /// The source's place in its rung.
    pub slot: usize,
    pub source: Source,
    pub count: u32,
    pub queue_until: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Attempt {
    pub open: OpenAttempt,
    pub pool: PoolId,
    demand: DemandId,
    /// Rung and slot, unless the ladder has changed since.
    pub source: Option<(usize, usize)>,
    pub reservation: Option<ReservationId>,
    placement: Option<Serial>,
    min_count: u32,
    pub queue_until: Option<Time>,
    run_for: Option<Span>,
    withdrawn: Option<Outcome>,
    /// It was sent before this run began, and may never have left.
    inherited: bool,
}

impl Attempt {
    pub fn is_queued(&self) -> bool {
        self.open.capacity == Capacity::FlexStart
    }

    fn as_try(&self, outcome: Outcome, remark: Remark) -> Try {
        let OpenAttempt { serial, capacity, zone, .. } = self.open;
        let rung = self.source.map_or(0, |(rung, _)| rung);
        Try { serial: Some(serial), rung, capacity, reservation: self.reservation, zone, outcome, remark }
    }
}

impl Engine {
    pub(super) fn send(&mut self, demand: &mut Demand, order: Order) {
        let config = self.pools[demand.pool].config.clone();
        let rung = &config.rungs[order.rung];
        let mut count =
            order.count.min(MAX_VMS_PER_REQUEST).min(config.placement_limit(rung).unwrap_or(u32::MAX));
        if !demand.atomic && (count as usize) < demand.nodes.len() {
            self.split(demand, count as usize, usize::MAX);
        }
        count = count.min(demand.nodes.len() as u32);
        let placement = self.choose_placement(demand, &config, rung, order.source.zone, count);
        let open = OpenAttempt {
            serial: self.next_serial(),
            nodes: demand.nodes[..count as usize].to_vec(),
            zone: order.source.zone,
            capacity: rung.kind,
            sent_at: self.now,
        };
        let create = Create {
            attempt: open.clone(),
            pool: demand.pool,
            rung: order.rung,
            reservation: order.source.reservation,
            min_count: if demand.atomic { count } else { 1 },
            placement,
            run_for: order.queue_until.map(|_| self.run_duration(demand, &config, rung)),
            queue_for: order.queue_until.map(|until| (until - self.now).clamp(QUEUE_RANGE.0, QUEUE_RANGE.1)),
        };
        let attempt = Attempt {
            open,
            pool: demand.pool,
            demand: demand.id,
            source: Some((order.rung, order.slot)),
            reservation: create.reservation,
            placement,
            min_count: create.min_count,
            queue_until: order.queue_until,
            run_for: create.run_for,
            withdrawn: None,
            inherited: false,
        };
        if let Some(reservation) = attempt.reservation {
            self.take_slots(reservation, count);
        }
        let step =
            attempt.as_try(Outcome::Pending, order.queue_until.map_or(Remark::None, Remark::QueuedUntil));
        self.record_for(demand.pool, &attempt.open.nodes, What::Attempt(step));
        demand.attempt = Some(attempt.open.serial);
        demand.progress.requests += 1;
        demand.progress.freeing_since = None;
        if let Some(until) = order.queue_until {
            self.demand_due(demand, until);
        }
        self.register(attempt);
        self.out.others.push(Action::Create(create));
    }

    fn register(&mut self, attempt: Attempt) {
        for &id in &attempt.open.nodes {
            self.nodes[id].attempt = Some(attempt.open.serial);
        }
        self.attempts.insert(attempt.open.serial, attempt);
    }

    /// Takes over an attempt of an earlier run, where it stood on the ladder.
    pub(super) fn adopt_attempt(&mut self, open: &OpenAttempt) {
        self.last_serial = self.last_serial.max(open.serial);
        if open.nodes.is_empty() || open.nodes.iter().any(|id| self.nodes[*id].attempt.is_some()) {
            return;
        }
        let pool = self.nodes[open.nodes[0]].pool;
        let state = &self.pools[pool];
        let source = state.config.rungs.iter().zip(state.rungs.iter()).enumerate().find_map(
            |(index, (rung, plan))| {
                let slot = plan.sources.iter().position(|source| source.zone == open.zone)?;
                (rung.kind == open.capacity).then_some((index, slot))
            },
        );
        let queued = open.capacity == Capacity::FlexStart;
        let wait = source.map_or(Span::ZERO, |(rung, _)| state.config.rungs[rung].wait);
        let progress = Progress { rung: source.map_or(0, |(rung, _)| rung), ..Progress::new(open.sent_at) };
        let demand = self.open_demand(pool, open.nodes.clone(), queued && open.nodes.len() > 1, progress);
        self.demands.entry(demand).and_modify(|demand| demand.attempt = Some(open.serial));
        for &id in &open.nodes {
            // Nobody else would withdraw the request if its job was cancelled meanwhile.
            self.nodes[id].claimed |= queued;
            self.touch(id);
        }
        let text =
            format!("found an unfinished {} request in {}", open.capacity, self.fleet.zone_name(open.zone));
        self.record_for(pool, &open.nodes, What::Note(Note::Adopted, text.into()));
        self.register(Attempt {
            open: open.clone(),
            pool,
            demand,
            source,
            reservation: None,
            placement: None,
            min_count: 1,
            queue_until: queued.then_some(open.sent_at + wait),
            run_for: None,
            withdrawn: None,
            inherited: true,
        });
        self.follow(open.serial);
    }

    pub(super) fn follow(&mut self, serial: Serial) {
        if let Some(attempt) = self.attempts.get(&serial) {
            self.out.others.push(Action::Follow(attempt.open.clone()));
            if attempt.withdrawn.is_some() {
                self.out.others.push(Action::Withdraw(serial));
            }
        }
    }

    /// Withdraws a queued request that is no longer the best way forward.
    pub(super) fn watch_attempt(&mut self, demand: &mut Demand, serial: Serial) {
        let attempt = &self.attempts[&serial];
        let Some(until) = attempt.queue_until.filter(|_| attempt.withdrawn.is_none()) else { return };
        let granted =
            attempt.open.nodes.iter().any(|id| {
                self.nodes[*id].vm.as_ref().is_some_and(|vm| vm.fact.capacity == Capacity::FlexStart)
            });
        let abandoned = attempt.open.nodes.iter().any(|id| self.nodes[*id].demand != Some(demand.id));
        let (outcome, why) = if granted {
            return;
        } else if abandoned {
            (Outcome::Cancelled, "no job waits for it any more")
        } else if self.pools[demand.pool].capped.is_some() {
            (Outcome::Cancelled, "a budget has been spent")
        } else if self.terms_of(demand).zip(attempt.run_for).is_some_and(|(terms, life)| {
            !super::ladder::fits(
                terms.limit,
                life,
                (life / 4).min(self.pools[demand.pool].config.boot_allowance()),
            )
        }) {
            (Outcome::Cancelled, "a job that has joined its node needs a VM that lasts longer")
        } else if self.demand_due(demand, until) {
            (Outcome::Timeout, "the rung's wait is over")
        } else if self.reserved_capacity_is_ready(demand) {
            (Outcome::Cancelled, "reserved capacity has come free")
        } else {
            return;
        };
        let attempt = self.attempts.get_mut(&serial).expect("looked up above");
        attempt.withdrawn = Some(outcome);
        let nodes = attempt.open.nodes.clone();
        self.record_for(demand.pool, &nodes, What::Note(Note::Withdrawn, why.into()));
        self.out.others.push(Action::Withdraw(serial));
    }

    pub(super) fn settle(
        &mut self,
        serial: Serial,
        vms: &[VmFact],
        failure: Option<Failure>,
        taken: &[NodeId],
    ) {
        if let Some(failure) = failure.as_ref().filter(|failure| failure.class == FailureClass::Unknown) {
            return self.stay_in_doubt(serial, failure);
        }
        let Some(attempt) = self.attempts.remove(&serial) else { return };
        let mut demand = self.demands.remove(&attempt.demand);
        self.account(&attempt, vms);
        if let Some(demand) = &mut demand {
            demand.attempt = None;
            demand.nodes.retain(|id| self.nodes[*id].demand == Some(demand.id));
            if !vms.is_empty() && demand.atomic && failure.is_none() && !demand.nodes.is_empty() {
                demand.served.extend(vms.iter().map(|fact| fact.node));
                Self::resume_after_part(&mut demand.progress, self.now);
            } else if failure.is_some() {
                demand.served.extend(vms.iter().map(|fact| fact.node).filter(|_| demand.atomic));
                self.set_earmarks(demand, Vec::new());
            }
        }
        if let Some(failure) = failure {
            self.respond(&attempt, demand.as_mut(), &failure, taken);
        }
        if let Some(mut demand) = demand {
            // Ahead of the others: slots that it has earmarked are its own.
            demand.dirty = true;
            self.dirty_demands.push_front(demand.id);
            self.demands.insert(demand.id, demand);
        }
    }

    fn stay_in_doubt(&mut self, serial: Serial, failure: &Failure) {
        let Some(attempt) = self.attempts.get(&serial) else { return };
        let (id, queued) = (attempt.demand, attempt.is_queued());
        if let Some(demand) = self.demands.get_mut(&id).filter(|_| !queued) {
            demand.progress.api_trouble_since.get_or_insert(self.now);
            demand.progress.setback = Some((Setback::Text(api_trouble(failure)), false));
            self.touch_demand(id);
        }
        self.set_timer(self.now + API_RETRY_PAUSE, Timer::Attempt(serial));
    }

    /// Makes our knowledge of the attempt's nodes match what exists.
    fn account(&mut self, attempt: &Attempt, vms: &[VmFact]) {
        let asked = attempt.open.nodes.len() as u32;
        let mut existing: Vec<(NodeId, u64)> = vms.iter().map(|fact| (fact.node, fact.id)).collect();
        existing.sort_unstable();
        for &id in &attempt.open.nodes {
            let node = &mut self.nodes[id];
            (node.attempt, node.listing_floor) = (None, self.now);
            let seen = node
                .vm
                .as_ref()
                .filter(|vm| vm.fact.zone == attempt.open.zone && !matches!(vm.phase, Phase::Deleting(_)));
            if let Some(vm) = seen.filter(|vm| existing.binary_search(&(id, vm.fact.id)).is_err()) {
                if vm.registered {
                    self.notice_loss(id);
                }
                self.detach(id);
            }
            self.touch(id);
        }
        if !vms.is_empty() {
            let nodes: Vec<NodeId> = existing.iter().map(|(id, _)| *id).collect();
            let step = attempt.as_try(Outcome::Created, self.price_remark(attempt));
            self.record_for(attempt.pool, &nodes, What::Attempt(step));
            self.note_success(attempt, vms.len() as u32);
        }
        for &fact in vms {
            let node = &self.nodes[fact.node];
            match &node.vm {
                None => self
                    .attach(VmFact { reservation: fact.reservation.or(attempt.reservation), ..fact }, true),
                Some(vm) if vm.fact.id == fact.id => self.update(fact),
                Some(_) => self.sight(fact, self.now),
            }
            let node = &mut self.nodes[fact.node];
            node.demand = None;
            if let Some(vm) = node.vm.as_mut().filter(|_| {
                node.view.down
                    || matches!(node.view.power, Power::Off | Power::PoweringDown)
                    || node.failing.is_some()
            }) {
                vm.stop.get_or_insert(StopReason::Unwanted);
            }
        }
        if let Some(reservation) = attempt.reservation {
            self.settle_slots(reservation, asked, vms.len() as u32);
        }
        self.leave_placement(attempt.placement, asked, attempt.open.capacity);
        if attempt.inherited {
            self.schedule_sweep();
        }
    }

    fn price_remark(&self, attempt: &Attempt) -> Remark {
        let rungs = &self.pools[attempt.pool].config.rungs;
        // A reservation's slot is paid for whether it is used or not.
        let price = |rung: usize| {
            if rungs[rung].kind == Capacity::Reservation { Some(0.0) } else { rungs[rung].price }
        };
        let extra =
            attempt.source.filter(|(rung, _)| *rung > 0).and_then(|(rung, _)| Some(price(rung)? - price(0)?));
        extra.map_or(Remark::None, Remark::Dearer)
    }

    fn note_success(&mut self, attempt: &Attempt, count: u32) {
        let pool = &self.pools[attempt.pool];
        if let Some((rung, _)) = attempt.source {
            self.cooldowns
                .succeed((attempt.open.zone, pool.rungs[rung].machine_type, attempt.open.capacity), count);
        }
        self.unblock_after_success(attempt.pool, count);
    }

    /// Each class of failure has its own response.
    fn respond(
        &mut self,
        attempt: &Attempt,
        demand: Option<&mut Demand>,
        failure: &Failure,
        taken: &[NodeId],
    ) {
        let outcome = match failure.class {
            FailureClass::Stockout => Outcome::Stockout,
            FailureClass::Quota => Outcome::Quota,
            FailureClass::ReservationFull => Outcome::ReservationFull,
            FailureClass::ReservationMissing | FailureClass::Config | FailureClass::NameTaken => {
                Outcome::ConfigError
            }
            FailureClass::Cancelled => attempt.withdrawn.unwrap_or(Outcome::Cancelled),
            FailureClass::Timeout | FailureClass::Unavailable | FailureClass::Unknown => Outcome::Timeout,
        };
        let remark =
            if attempt.withdrawn.is_some() { Remark::None } else { Remark::Text(failure.message.clone()) };
        let step = attempt.as_try(outcome, remark);
        let unserved: Vec<NodeId> =
            attempt.open.nodes.iter().copied().filter(|id| self.nodes[*id].vm.is_none()).collect();
        self.record_for(attempt.pool, &unserved, What::Attempt(step.clone()));
        if let Some(reservation) = attempt.reservation {
            self.learn_from_refusal(reservation, failure.class, attempt.min_count);
        }
        let exhausted = self.cool_down(attempt, outcome);
        let Some(demand) = demand.filter(|demand| !demand.nodes.is_empty()) else { return };
        let reason =
            |engine: &Engine| -> Arc<str> { What::Attempt(step.clone()).reason(&engine.fleet).into() };
        let progress = &mut demand.progress;
        let trouble_since = progress.api_trouble_since.take();
        match failure.class {
            FailureClass::Config => return self.give_up_for_config(demand, reason(self)),
            FailureClass::NameTaken if !taken.is_empty() => {
                for &id in taken {
                    self.nodes[id].rest_until = self.now + NAME_TAKEN_REST;
                    self.fail(id, reason(self), None);
                }
                return;
            }
            FailureClass::NameTaken => return self.give_up_for_config(demand, reason(self)),
            // It never left; start afresh.
            FailureClass::Unavailable | FailureClass::Unknown if attempt.inherited => {
                *progress = Progress::new(self.now);
                return self.regroup(demand);
            }
            FailureClass::Unavailable | FailureClass::Unknown => {
                progress.api_trouble_since = trouble_since.or(Some(self.now));
                progress.retry_at = Some(self.now + API_RETRY_PAUSE);
                progress.setback = Some((Setback::Text(api_trouble(failure)), false));
                return;
            }
            FailureClass::Stockout
            | FailureClass::Quota
            | FailureClass::ReservationFull
            | FailureClass::ReservationMissing
            | FailureClass::Timeout
            | FailureClass::Cancelled => {}
        }
        progress.setback = Some((Setback::Tried(step), false));
        if let Some((rung, slot)) =
            attempt.source.filter(|_| failure.class == FailureClass::ReservationMissing)
        {
            progress.absent[rung] |= 1 << slot;
        }
        if attempt.is_queued() && self.now - attempt.open.sent_at >= self.policy.retry_after(1) {
            // Time has passed, so earlier rungs deserve another look before a later one is paid for.
            progress.tried[..attempt.source.map_or(0, |(rung, _)| rung)].fill(0);
        }
        // Google ended the wait before we would have, or we made way for slots that may yet be taken.
        let cut_short = attempt.queue_until.is_some_and(|until| self.now < until)
            && self.now - attempt.open.sent_at >= QUEUE_RANGE.0
            && matches!(failure.class, FailureClass::Timeout | FailureClass::Stockout);
        if let Some((rung, _)) =
            attempt.source.filter(|_| !cut_short && attempt.withdrawn != Some(Outcome::Cancelled))
        {
            progress.tried[rung] |= exhausted;
        }
        if attempt.inherited && !attempt.is_queued() {
            self.regroup(demand);
        }
    }

    /// Remembers a shortage. Returns the rung's slots that it rules out.
    fn cool_down(&mut self, attempt: &Attempt, outcome: Outcome) -> u16 {
        let Some((rung, slot)) = attempt.source else { return 0 };
        let plan = &self.pools[attempt.pool].rungs[rung];
        let region = region_of(self.fleet.zone_name(attempt.open.zone));
        let mut ruled_out = 1 << slot;
        for (index, source) in plan.sources.iter().enumerate() {
            // A quota holds for its whole region.
            let shares_quota =
                outcome == Outcome::Quota && region_of(self.fleet.zone_name(source.zone)) == region;
            let short = index == slot && matches!(outcome, Outcome::Stockout | Outcome::ReservationFull);
            if shares_quota || short {
                ruled_out |= 1 << index;
                let market = (source.zone, plan.machine_type, attempt.open.capacity);
                self.cooldowns.fail(market, self.now, attempt.min_count, outcome, &self.policy);
            }
        }
        ruled_out
    }

    /// An inherited attempt does not say which job its nodes were for; Slurm does.
    fn regroup(&mut self, demand: &mut Demand) {
        for id in demand.nodes.drain(..) {
            self.nodes[id].demand = None;
        }
    }
}

fn api_trouble(failure: &Failure) -> Arc<str> {
    format!("the Compute Engine API cannot be used: {}", failure.message).into()
}
