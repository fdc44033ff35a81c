//! Chooses where a demand's VMs come from: rung by rung, zone by zone, and failure last.

use std::sync::Arc;

use super::Engine;
use super::attempt::Order;
use super::demand::{Demand, DemandId, Progress, Setback};
use super::fleet::ZoneId;
use super::pool::Source;
use super::record::{Note, Outcome, Remark, Try, What};
use super::reservation::Prospect;
use crate::cloud::ReservationState;
use crate::machines::Capacity;
use crate::policy::{FLEX_RUN_RANGE, Pool, Rung};
use crate::time::{Span, Time};

/// How long jobs are kept waiting while the cloud's API cannot be used.
const API_PATIENCE: Span = Span::from_mins(10);
const MAX_ROUND_PAUSE: Span = Span::from_mins(2);
const FLEX_MARGIN: Span = Span::from_mins(2);

pub(super) enum Choice {
    Send(Order),
    /// Nothing is asked for now; a timer or an event brings the demand back.
    Wait,
    /// Fail the nodes, without holding it against the pool.
    Requeue(Arc<str>),
    Misconfigured(Arc<str>),
    /// No rung so far has anything.
    Nothing,
}

/// Whether a job ends within a flex-start VM's life. One with no limit makes do with about the longest there is.
pub(super) fn fits(limit: Option<Span>, life: Span, boot: Span) -> bool {
    limit.map_or(life >= FLEX_RUN_RANGE.1 - Span::from_hours(1), |limit| limit + boot <= life)
}

impl Engine {
    pub(super) fn advance(&mut self, id: DemandId) {
        let Some(mut demand) = self.demands.remove(&id) else { return };
        demand.dirty = false;
        demand.nodes.retain(|node| self.nodes[*node].demand == Some(id));
        let paused = self.paused_since.is_some();
        let gives_up_at =
            demand.progress.api_trouble_since.filter(|_| !paused).map(|since| since + API_PATIENCE);
        if !demand.nodes.is_empty() && gives_up_at.is_some_and(|at| self.demand_due(&mut demand, at)) {
            self.give_up(&mut demand);
        }
        match demand.attempt {
            _ if paused => {}
            Some(serial) => self.watch_attempt(&mut demand, serial),
            None if demand.nodes.is_empty() => {}
            None => self.climb(&mut demand),
        }
        // A request that nobody wants any more is withdrawn when the pause ends.
        if demand.nodes.is_empty() && !(paused && demand.attempt.is_some()) {
            self.set_earmarks(&mut demand, Vec::new());
        } else {
            self.demands.insert(id, demand);
        }
    }

    fn climb(&mut self, demand: &mut Demand) {
        // A name cannot be used again until its last VM has gone.
        let occupied = |id: super::NodeId| {
            self.nodes[id].vm.is_some() || self.nodes[id].attempt.is_some() || self.has_duplicate(id)
        };
        if demand.nodes.iter().any(|id| occupied(*id)) {
            return;
        }
        if let Some(reason) = self.pools[demand.pool].breaker.refusal(&demand.nodes) {
            return self.fail_demand(demand, &reason);
        }
        if let Some(at) = demand.progress.retry_at {
            if self.demand_due(demand, at) {
                (demand.progress.retry_at, demand.progress.tried) = (None, [0; 16]);
            } else if demand.progress.api_trouble_since.is_some() {
                return;
            }
        }
        let config = self.pools[demand.pool].config.clone();
        loop {
            match self.choose(demand, &config) {
                Choice::Send(order) => return self.send(demand, order),
                Choice::Wait => return,
                Choice::Requeue(reason) => return self.fail_demand(demand, &reason),
                Choice::Misconfigured(reason) => return self.give_up_for_config(demand, reason),
                Choice::Nothing => {}
            }
            if self.linger(demand, &config) {
                return;
            }
            let progress = &mut demand.progress;
            if progress.rung + 1 < config.rungs.len() {
                (progress.rung, progress.rung_since, progress.retry_at) = (progress.rung + 1, self.now, None);
            } else if self.pools[demand.pool].capped.is_some() {
                // The job waits for the cap to lift, or for a reserved slot.
                let at = *progress.retry_at.get_or_insert(self.now + MAX_ROUND_PAUSE);
                self.demand_due(demand, at);
                return;
            } else if progress.requests == 0 && !progress.ignore_cooldowns && progress.explained != [0; 16] {
                // Failing kills an `srun`, so it does not happen on hearsay alone.
                (progress.ignore_cooldowns, progress.tried) = (true, [0; 16]);
            } else {
                return self.give_up(demand);
            }
        }
    }

    /// Stays on the current rung for another round, if its `wait` allows.
    fn linger(&mut self, demand: &mut Demand, config: &Pool) -> bool {
        let index = demand.progress.rung;
        let deadline = demand.progress.rung_since + config.rungs[index].wait;
        let pin = self.pinned_zone(demand);
        let reachable = self.pools[demand.pool].rungs[index]
            .sources
            .iter()
            .any(|s| pin.is_none_or(|zone| zone == s.zone && self.exists(s)));
        if deadline <= self.now
            || !reachable
            || self.objection(demand, config, &config.rungs[index]).is_some()
        {
            return false;
        }
        let waited = self.now - demand.progress.rung_since;
        let pause = (waited / 4).min(MAX_ROUND_PAUSE).max(self.policy.retry_after(1));
        let next_round = demand.progress.retry_at.unwrap_or(self.now + pause);
        demand.progress.retry_at = (next_round < deadline).then_some(next_round);
        self.demand_due(demand, next_round.min(deadline));
        true
    }

    /// The first source with something to offer, on the current rung or any before it.
    fn choose(&mut self, demand: &mut Demand, config: &Pool) -> Choice {
        let plans = self.pools[demand.pool].rungs.clone();
        let pin = self.pinned_zone(demand);
        let home = pin.or_else(|| self.pools[demand.pool].home_zone());
        for (index, (rung, plan)) in
            config.rungs.iter().zip(plans.iter()).enumerate().take(demand.progress.rung + 1)
        {
            let current = index == demand.progress.rung;
            if let Some(reason) = self.missing_reservation(&plan.sources, demand.progress.absent[index], pin)
            {
                return Choice::Misconfigured(reason);
            }
            if let Some(objection) = self.objection(demand, config, rung) {
                self.pass_over_rung(demand, config, index, objection);
                continue;
            }
            let deadline = demand.progress.rung_since + rung.wait;
            if rung.kind == Capacity::FlexStart && !(current && self.now < deadline) {
                continue;
            }
            let allowed = |(_, source): &(usize, &Source)| pin.is_none_or(|zone| zone == source.zone);
            let sources = || plan.sources.iter().enumerate().filter(allowed);
            let at_home = sources().filter(|(_, source)| Some(source.zone) == home);
            for (slot, &source) in at_home.chain(sources().filter(|(_, source)| Some(source.zone) != home)) {
                if demand.progress.tried[index] & (1 << slot) != 0 {
                    continue;
                }
                let mut order =
                    Order { rung: index, slot, source, count: demand.nodes.len() as u32, queue_until: None };
                let patient = current && self.now < deadline;
                match self.consider(demand, rung, &mut order, patient) {
                    Choice::Nothing => {}
                    Choice::Send(mut order) if rung.kind == Capacity::FlexStart => {
                        // Each zone gets an equal share of the time that is left.
                        let untried =
                            sources().filter(|(slot, _)| demand.progress.tried[index] & (1 << slot) == 0);
                        order.queue_until = Some(self.now + (deadline - self.now) / untried.count() as i64);
                        return Choice::Send(order);
                    }
                    choice => return choice,
                }
            }
        }
        Choice::Nothing
    }

    fn consider(&mut self, demand: &mut Demand, rung: &Rung, order: &mut Order, patient: bool) -> Choice {
        if rung.kind == Capacity::FlexStart && !demand.atomic && demand.nodes.len() > 1 {
            // Unrelated nodes must not wait for each other.
            self.split(demand, 1, 1);
        }
        let spare = self.spare_slots(demand, order);
        order.count = demand.nodes.len() as u32 - spare.iter().map(|(_, count)| count).sum::<u32>();
        let least = if demand.atomic { order.count } else { 1 };
        let mut counted = false;
        if let Some(reservation) = order.source.reservation {
            match self.prospect(demand, reservation, least) {
                Prospect::Unknown => {}
                Prospect::Free(free) => (order.count, counted) = (order.count.min(free), true),
                Prospect::Soon => return Choice::Wait,
                Prospect::IdleNodes(reason) => return Choice::Requeue(reason),
                Prospect::None(remark) => {
                    return self.pass_over(demand, rung, order, Outcome::ReservationFull, remark);
                }
            }
        }
        let machine_type = self.pools[demand.pool].rungs[order.rung].machine_type;
        let cooling = self.cooldowns.cooling((order.source.zone, machine_type, rung.kind), self.now, least);
        if let Some((until, outcome)) =
            cooling.filter(|_| !(counted || patient || demand.progress.ignore_cooldowns))
        {
            return self.pass_over(demand, rung, order, outcome, Remark::CoolingUntil(until));
        }
        self.set_earmarks(demand, spare);
        Choice::Send(*order)
    }

    fn pass_over(
        &mut self,
        demand: &mut Demand,
        rung: &Rung,
        order: &Order,
        outcome: Outcome,
        remark: Remark,
    ) -> Choice {
        let explained = &mut demand.progress.explained[order.rung];
        if *explained & (1 << order.slot) == 0 {
            *explained |= 1 << order.slot;
            let Source { zone, reservation } = order.source;
            let step = Try {
                serial: None,
                rung: order.rung,
                capacity: rung.kind,
                reservation,
                zone,
                outcome,
                remark,
            };
            if demand.progress.requests == 0 {
                demand.progress.setback = Some((Setback::Tried(step.clone()), false));
            }
            self.record_for(demand.pool, &demand.nodes, What::Attempt(step));
        }
        Choice::Nothing
    }

    fn pass_over_rung(&mut self, demand: &mut Demand, config: &Pool, index: usize, objection: String) {
        if std::mem::replace(&mut demand.progress.explained[index], u16::MAX) == 0 {
            let text: Arc<str> = format!("{} skipped: {objection}", config.rungs[index].kind).into();
            demand.progress.setback.get_or_insert((Setback::Text(text.clone()), true));
            self.record_for(demand.pool, &demand.nodes, What::Note(Note::Skipped, text));
        }
    }

    /// Why this rung does not suit the demand's jobs, if it does not.
    fn objection(&mut self, demand: &mut Demand, config: &Pool, rung: &Rung) -> Option<String> {
        if let Some(cap) =
            self.pools[demand.pool].capped.as_ref().filter(|_| rung.kind != Capacity::Reservation)
        {
            return Some(cap.to_string());
        }
        match rung.kind {
            Capacity::Spot
                if self.pools[demand.pool].guards_spot()
                    && demand.nodes.iter().any(|id| self.nodes[*id].is_standing()) =>
            {
                Some("a static or spare node serves any job, and the pool does not set `reuse`".to_owned())
            }
            Capacity::Spot if config.mixes_spot() => (!self.terms_of(demand)?.requeueable)
                .then(|| "the job cannot be requeued, so a preemption would end it".to_owned()),
            Capacity::FlexStart => {
                let life = rung.run_duration.unwrap_or(FLEX_RUN_RANGE.1);
                let objection = match self.terms_of(demand)?.limit {
                    limit if fits(limit, life, config.boot_allowance().min(life / 4)) => return None,
                    Some(limit) => format!("the job's limit of {limit} and a boot do not fit in {life}"),
                    None => format!("the job has no time limit, and the VM lasts {life}"),
                };
                // The others in a batch may fit.
                if !demand.atomic && demand.nodes.len() > 1 {
                    self.split(demand, 1, 1);
                    return self.objection(demand, config, rung);
                }
                Some(objection)
            }
            Capacity::Spot | Capacity::Reservation | Capacity::OnDemand => None,
        }
    }

    /// How long a flex-start VM for this demand lives.
    pub(super) fn run_duration(&self, demand: &Demand, config: &Pool, rung: &Rung) -> Span {
        let stays = demand.nodes.iter().any(|id| self.nodes[*id].role == super::node::Role::Static);
        let limit = self.terms_of(demand).and_then(|terms| terms.limit).filter(|_| !stays);
        let for_job = limit.map_or(FLEX_RUN_RANGE.1, |limit| limit + config.boot_allowance() + FLEX_MARGIN);
        rung.run_duration.unwrap_or(for_job.clamp(FLEX_RUN_RANGE.0, FLEX_RUN_RANGE.1))
    }

    /// The zone of the job's other nodes, if the pool can create VMs there.
    pub(super) fn pinned_zone(&self, demand: &Demand) -> Option<ZoneId> {
        let pool = &self.pools[demand.pool];
        let job = self.nodes[demand.nodes[0]].job.as_ref().filter(|_| demand.atomic && pool.many_zones)?;
        let zone_of = |id: &super::NodeId| {
            let node = &self.nodes[*id];
            let coming = node.attempt.filter(|_| node.demand != Some(demand.id));
            node.live_vm().map(|vm| vm.fact.zone).or(coming.map(|serial| self.attempts[&serial].open.zone))
        };
        let offered = |zone: &ZoneId| {
            pool.rungs.iter().flat_map(|rung| &rung.sources).any(|s| s.zone == *zone && self.exists(s))
        };
        job.nodes.iter().filter_map(zone_of).find(offered)
    }

    fn exists(&self, source: &Source) -> bool {
        source.reservation.is_none_or(|id| self.reservations[id].state != ReservationState::Missing)
    }

    fn give_up(&mut self, demand: &mut Demand) {
        let (reason, job_alone): (Arc<str>, bool) = match demand.progress.setback.take() {
            Some((Setback::Tried(step), alone)) => (What::Attempt(step).reason(&self.fleet).into(), alone),
            Some((Setback::Text(text), alone)) => (text, alone),
            None => ("no capacity in the zone of the job's other nodes".into(), true),
        };
        // What the job's own zone lacks, the pool's other zones may have.
        if let Some(zone) = self.pinned_zone(demand).filter(|_| demand.progress.api_trouble_since.is_none()) {
            let reason = format!("{reason} (its other nodes are in {})", self.fleet.zone_name(zone));
            return self.fail_demand_later(demand, &reason.into());
        }
        if !job_alone {
            self.block(demand.pool, demand.least(), reason.clone(), true);
        }
        self.fail_demand(demand, &reason);
    }

    /// A mistake never falls through to another kind of capacity.
    pub(super) fn give_up_for_config(&mut self, demand: &mut Demand, reason: Arc<str>) {
        self.halt_rollout(demand.pool, format!("a VM could not be made: {reason}"));
        let plans = &self.pools[demand.pool].rungs;
        let earlier_rungs_work = demand.progress.rung > 0 && plans[0].sources[0].reservation.is_some();
        self.block(demand.pool, 1, reason.clone(), earlier_rungs_work);
        self.fail_demand(demand, &reason);
    }

    /// Part of a job has its VMs; the rest starts again from the top, where slots may be waiting for it.
    pub(super) fn resume_after_part(progress: &mut Progress, now: Time) {
        *progress =
            Progress { requests: progress.requests, explained: progress.explained, ..Progress::new(now) };
    }
}
