//! A pool that cannot deliver: dry, misconfigured, or with its boot breaker open.
//!
//! Its powered-down nodes that could not be served are drained, so jobs pend or go elsewhere
//! instead of being requeued in a loop.

use std::sync::Arc;

use super::cooldown::Backoff;
use super::event::Power;
use super::fleet::{NodeId, PoolId};
use super::node::Role;
use super::record::{Note, What};
use super::{Engine, Timer};

#[derive(Debug, Default)]
pub(super) struct Block {
    pub backoff: Backoff,
    /// Present while the pool is blocked.
    pub reason: Option<Arc<str>>,
    /// Free slots in its reservations can still be used.
    spares_reservations: bool,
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
             and {} GPUs)",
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
}
