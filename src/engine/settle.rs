//! The end of a request: takes in the VMs that it made, and answers each class of failure in its own way.

use std::sync::Arc;

use super::attempt::{Attempt, QUEUE_RANGE};
use super::demand::{Demand, Progress, Setback};
use super::event::{Power, VmFact};
use super::fleet::{NodeId, Serial};
use super::node::Phase;
use super::record::{Outcome, Remark, StopReason, What};
use super::{Engine, Timer};
use crate::cloud::{Failure, FailureClass};
use crate::machines::{Capacity, region_of};
use crate::time::Span;

const API_RETRY_PAUSE: Span = Span::from_secs(5);
const NAME_TAKEN_REST: Span = Span::from_mins(15);

impl Engine {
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
