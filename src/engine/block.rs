//! A pool that cannot deliver: dry, misconfigured, or with its boot breaker open.
//!
//! Its powered-down nodes that could not be served are drained, so jobs pend or go elsewhere
//! instead of being requeued in a loop.

use std::sync::Arc;

use super::action::Action;
use super::cooldown::Backoff;
use super::event::Power;
use super::fleet::{NodeId, PoolId};
use super::memory::OpenBreaker;
use super::node::Role;
use super::record::{Note, What};
use super::{Engine, Timer};
use crate::time::{Span, Time};

const MAX_TRIAL_PAUSE: Span = Span::from_hours(6);
/// Time to read a failed VM's console before the VM is deleted.
const CONSOLE_GRACE: Span = Span::from_secs(3);

#[derive(Debug, Default)]
pub(super) struct Block {
    pub backoff: Backoff,
    /// Present while the pool is blocked.
    pub reason: Option<Arc<str>>,
    /// Free slots in its reservations can still be used.
    spares_reservations: bool,
}

#[derive(Debug)]
pub(super) struct BreakerState {
    pub failures: u32,
    /// Only VMs created since then are counted.
    counts_from: Time,
    pub open: Option<OpenBreaker>,
    trial: Option<NodeId>,
}

impl Default for BreakerState {
    fn default() -> BreakerState {
        BreakerState { failures: 0, counts_from: Time::LONG_AGO, open: None, trial: None }
    }
}

impl BreakerState {
    fn reason(&self) -> Option<Arc<str>> {
        let failures = self.open?.failures;
        Some(
            format!("boot breaker open: {failures} VMs in a row never registered; see `ebbtide status`")
                .into(),
        )
    }

    /// Why these nodes get no VMs, unless the breaker is closed or they are its trial.
    pub fn refusal(&self, nodes: &[NodeId]) -> Option<Arc<str>> {
        self.reason().filter(|_| nodes.iter().any(|id| Some(*id) != self.trial))
    }
}

impl Engine {
    pub(super) fn is_closed(&self, pool: PoolId) -> bool {
        let state = &self.pools[pool];
        let restrained = self.paused_since.is_some() || state.capped.is_some();
        restrained || state.block.reason.is_some() || state.breaker.open.is_some()
    }

    pub(super) fn closure(&self, pool: PoolId) -> Option<Arc<str>> {
        let state = &self.pools[pool];
        self.restraint(pool).or_else(|| state.breaker.reason()).or_else(|| state.block.reason.clone())
    }

    /// The pause or the cap that the pool is under.
    pub fn restraint(&self, pool: PoolId) -> Option<Arc<str>> {
        self.paused_since.map(|_| super::operator::PAUSED.into()).or_else(|| self.pools[pool].capped.clone())
    }

    pub(super) fn touch_pool(&mut self, pool: PoolId) {
        if !std::mem::replace(&mut self.pools[pool].dirty, true) {
            self.dirty_pools.push(pool);
        }
    }

    pub(super) fn note_pool(&mut self, pool: PoolId, note: Note, text: impl Into<Arc<str>>) {
        self.record_for(pool, &[], What::Note(note, text.into()));
    }

    /// A request for `size` nodes could not be served. Smaller ones may still be.
    pub(super) fn block(&mut self, pool: PoolId, size: u32, reason: Arc<str>, spares_reservations: bool) {
        let block = &mut self.pools[pool].block;
        let before = block.reason.is_some().then_some(block.backoff.size);
        block.backoff.fail(self.now, size, &self.policy);
        (block.reason, block.spares_reservations) = (Some(reason.clone()), spares_reservations);
        let Backoff { until, size, .. } = block.backoff;
        if before != Some(size) {
            let what =
                if size > 1 { format!("no request for {size} or more VMs") } else { "no request".to_owned() };
            self.note_pool(
                pool,
                Note::Blocked,
                format!("{what} for {}, after {reason}", (until - self.now).rough()),
            );
        }
        self.set_timer(until, Timer::Pool(pool));
        self.touch_pool(pool);
    }

    pub(super) fn block_for_mismatch(&mut self, id: NodeId) {
        let pool = self.nodes[id].pool;
        let shape = self.pools[pool].config.shape();
        let reason = format!(
            "configuration error: {} has less than its line in slurm.conf says (the policy gives {} CPUs, {} MiB \
             and {} GPUs); Slurm's reason on that node has the rest",
            self.fleet.node_name(id),
            shape.cpus,
            shape.memory_mib,
            shape.gpus
        );
        self.block(pool, 1, reason.into(), false);
    }

    pub(super) fn unblock_after_success(&mut self, pool: PoolId, count: u32) {
        // What the reservation gave says nothing about the rest of the ladder.
        let state = &mut self.pools[pool];
        if state.block.reason.is_none() {
            state.block.backoff.succeed(count);
        }
    }

    pub(super) fn review_pool(&mut self, pool: PoolId) {
        let state = &mut self.pools[pool];
        state.dirty = false;
        if state.block.backoff.until <= self.now && state.block.reason.take().is_some() {
            self.note_pool(pool, Note::Unblocked, "the pause is over; its nodes may be asked for again");
        }
        self.start_trial(pool);
        if self.pools[pool].upkeep.active {
            self.touch_upkeep(pool);
        }
        let state = &self.pools[pool];
        let mut allowance = match &state.block {
            _ if state.breaker.open.is_some() || self.paused_since.is_some() => 0,
            Block { reason: None, .. } => u32::MAX,
            Block { backoff, spares_reservations: true, .. } => (backoff.size - 1).max(self.free_slots(pool)),
            Block { backoff, .. } => backoff.size - 1,
        };
        if state.capped.is_some() {
            allowance = allowance.min(self.free_slots(pool));
        }
        let trial = state.breaker.trial;
        // Those that are open already stay so, which spares Slurm a round of commands.
        let mut nodes: Vec<NodeId> = self.fleet.nodes_of(pool).collect();
        nodes.sort_by_key(|id| (self.nodes[*id].blocked, self.nodes[*id].view.power != Power::Off));
        for id in nodes {
            let node = &mut self.nodes[id];
            let off = matches!(node.view.power, Power::Off | Power::PoweringDown);
            let left_alone = node.kept_drain.is_some() || node.held_until.is_some();
            let candidate = off && node.role != Role::Surplus && !left_alone;
            let blocked = candidate && allowance == 0 && !(node.summoned && trial == Some(id));
            allowance = allowance.saturating_sub(u32::from(candidate));
            if std::mem::replace(&mut node.blocked, blocked) != blocked {
                self.touch(id);
            }
        }
        self.review_spares(pool);
    }

    fn start_trial(&mut self, pool: PoolId) {
        let state = &self.pools[pool];
        let Some(mut open) = state.breaker.open.filter(|open| open.trial_at <= self.now) else { return };
        if self.paused_since.is_some() {
            return;
        }
        let is_up = |id: NodeId| {
            let node = &self.nodes[id];
            node.view.power == Power::On || node.role == Role::Surplus || node.kept_drain.is_some()
        };
        if self.fleet.nodes_of(pool).all(is_up) {
            return self.close_breaker(pool, "no node is left to try, or to keep closed");
        }
        let usable = |id: &NodeId| {
            let node = &self.nodes[*id];
            node.view.power == Power::Off
                && node.role != Role::Surplus
                && node.kept_drain.is_none()
                && node.held_until.is_none()
                && node.vm.is_none()
        };
        let busy = state.breaker.trial.is_some_and(|id| self.nodes[id].view.power == Power::PoweringUp);
        let chosen = self.fleet.nodes_of(pool).find(usable).filter(|_| !busy);
        open.trials += u32::from(chosen.is_some());
        let first = state.config.breaker.trial_after;
        open.trial_at = self.now + (first * (1 << open.trials.min(16))).min(MAX_TRIAL_PAUSE.max(first));
        self.set_breaker(pool, Some(open));
        if let Some(id) = chosen {
            if let Some(earlier) = self.pools[pool].breaker.trial.replace(id) {
                self.nodes[earlier].summoned = false;
            }
            self.nodes[id].summoned = true;
            self.touch(id);
        }
    }

    pub(super) fn set_breaker(&mut self, pool: PoolId, open: Option<OpenBreaker>) {
        self.pools[pool].breaker.open = open;
        self.memory_changed = true;
        if let Some(open) = open {
            self.set_timer(open.trial_at, Timer::Pool(pool));
        }
        self.touch_pool(pool);
    }

    /// The node's VM ran, and slurmd never registered.
    pub(super) fn count_failed_boot(&mut self, id: NodeId) {
        let (pool, now) = (self.nodes[id].pool, self.now);
        let fact = self.vm_mut(id).fact;
        self.blame_rollout(id, "never registered");
        let state = &mut self.pools[pool];
        let breaker = &mut state.breaker;
        if fact.created_at < breaker.counts_from || fact.started_at.is_none() {
            return;
        }
        breaker.failures += 1;
        let trips = breaker.open.is_none() && breaker.failures >= state.config.breaker.failures;
        if trips || breaker.trial == Some(id) {
            self.out.others.push(Action::ReadConsole(fact.target()));
            self.nodes[id].vm.iter_mut().for_each(|vm| vm.keep_until = now + CONSOLE_GRACE);
        }
        if trips {
            let (failures, pause) = (breaker.failures, state.config.breaker.trial_after);
            self.set_breaker(
                pool,
                Some(OpenBreaker { since: now, failures, trial_at: now + pause, trials: 0 }),
            );
            let text = format!("{failures} VMs in a row never registered; one node will be tried in {pause}");
            self.note_pool(pool, Note::BreakerOpen, text);
        }
    }

    pub(super) fn count_good_boot(&mut self, pool: PoolId, created_at: Time) {
        let breaker = &mut self.pools[pool].breaker;
        match breaker.open {
            Some(open) if created_at > open.since => self.close_breaker(pool, "a new VM has registered"),
            Some(_) => {}
            None => breaker.failures = 0,
        }
    }

    pub(super) fn close_breaker(&mut self, pool: PoolId, why: &str) {
        let fresh = BreakerState { counts_from: self.now, ..BreakerState::default() };
        let old = std::mem::replace(&mut self.pools[pool].breaker, fresh);
        if let Some(trial) = old.trial {
            self.nodes[trial].summoned = false;
        }
        if old.open.is_some() {
            self.set_breaker(pool, None);
            self.note_pool(pool, Note::BreakerClosed, why);
        }
    }
}
