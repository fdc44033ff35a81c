//! One request to the cloud, from sending it until it ends.
//!
//! While an attempt is open its nodes get no other, so a request with an unknown fate never makes a second VM.

use std::sync::Arc;

use super::Engine;
use super::action::{Action, Create};
use super::demand::{Demand, DemandId, Progress};
use super::event::OpenAttempt;
use super::fleet::{PoolId, ReservationId, Serial};
use super::pool::{Source, same_cores};
use super::record::{Note, Outcome, Remark, Try, What};
use crate::machines::Capacity;
use crate::policy::Pool;
use crate::time::{Span, Time};

const MAX_VMS_PER_REQUEST: u32 = 5000;
/// Google queues a single VM for 90 s to 2 h; a longer wait takes several requests.
pub(super) const QUEUE_RANGE: (Span, Span) = (Span::from_secs(90), Span::from_hours(2));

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
    pub demand: DemandId,
    /// Rung and slot, unless the ladder has changed since.
    pub source: Option<(usize, usize)>,
    /// The pool's settings when it was sent, and its rung among them.
    origin: Option<(Arc<Pool>, usize)>,
    pub reservation: Option<ReservationId>,
    pub placement: Option<Serial>,
    pub min_count: u32,
    pub queue_until: Option<Time>,
    run_for: Option<Span>,
    pub withdrawn: Option<Outcome>,
    /// It was sent before this run began, and may never have left.
    pub inherited: bool,
}

impl Attempt {
    pub fn is_queued(&self) -> bool {
        self.open.capacity == Capacity::FlexStart
    }

    pub fn as_try(&self, outcome: Outcome, remark: Remark) -> Try {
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
            origin: Some((config.clone(), order.rung)),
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
        let origin = source.map(|(rung, _)| (state.config.clone(), rung));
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
            origin,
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

    /// How long the policy in force lets the request queue. `None` if it would not make that request.
    fn allowed_wait(&self, attempt: &Attempt) -> Option<Span> {
        let (then, rung) = attempt.origin.as_ref()?;
        let (asked, now) = (&then.rungs[*rung], &self.pools[attempt.pool].config);
        let zone = self.fleet.zone_name(attempt.open.zone);
        let alike = now.rungs.iter().filter(|rung| {
            (rung.kind, &rung.machine_type, &rung.template, rung.run_duration)
                == (asked.kind, &asked.machine_type, &asked.template, asked.run_duration)
                && rung.zones.iter().any(|other| other == zone)
        });
        alike.map(|rung| rung.wait).max().filter(|_| same_cores(then, now) && then.placement == now.placement)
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
        let allowed_until = self.allowed_wait(attempt).map(|wait| attempt.open.sent_at + wait);
        let until = allowed_until.map_or(until, |allowed| allowed.min(until));
        let (outcome, why) = if granted {
            return;
        } else if abandoned {
            (Outcome::Cancelled, "no job waits for it any more")
        } else if allowed_until.is_none() {
            (Outcome::Cancelled, "the policy has changed, and would not make this request")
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
}
