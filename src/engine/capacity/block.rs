//! A pool that cannot deliver: dry, misconfigured, or with its boot breaker open.
//!
//! Its powered-down nodes that could not be served are drained, so jobs pend or go elsewhere
//! instead of being requeued in a loop.

use std::sync::Arc;

use super::cooldown::Backoff;
use crate::engine::Engine;
use crate::engine::event::Power;
use crate::engine::fleet::{NodeId, PoolId};
use crate::engine::nodes::Role;
use crate::engine::operator::PAUSED;
use crate::engine::record::EventKind;
use crate::engine::timers::Timer;

#[derive(Debug, Default)]
pub(in crate::engine) struct Block {
    pub backoff: Backoff,
    /// Present while the pool is blocked.
    pub reason: Option<Arc<str>>,
    /// Free slots in its stocks can still be used.
    spares_stock: bool,
}

impl Engine {
    pub(in crate::engine) fn is_closed(&self, pool: PoolId) -> bool {
        let state = &self.pools[pool];
        let restrained = self.paused_since.is_some() || state.cap().is_some();
        restrained || state.block.reason.is_some() || state.breaker.open.is_some()
    }

    pub(in crate::engine) fn closure(&self, pool: PoolId) -> Option<Arc<str>> {
        let state = &self.pools[pool];
        self.restraint(pool).or_else(|| state.breaker.reason()).or_else(|| state.block.reason.clone())
    }

    /// Why a node that is off may not start, if its whole pool is the cause.
    pub fn closure_of(&self, id: NodeId) -> Option<Arc<str>> {
        let node = &self.nodes[id];
        node.blocked.then(|| self.closure(node.pool)).flatten()
    }

    /// The pause or the cap that the pool is under.
    pub fn restraint(&self, pool: PoolId) -> Option<Arc<str>> {
        let cap = || self.pools[pool].cap().map(|why| format!("budget used up: {why}").into());
        self.paused_since.map(|_| PAUSED.into()).or_else(cap)
    }

    /// The pool's settings have changed, which may have fixed what blocked it.
    pub(in crate::engine) fn lift_block(&mut self, pool: PoolId) {
        if std::mem::take(&mut self.pools[pool].block).reason.is_some() {
            self.note_pool(
                pool,
                EventKind::Unblocked,
                "its settings were loaded again, so its nodes may be asked for",
            );
        }
    }

    /// A request for `size` nodes could not be served. Smaller ones may still be.
    pub(in crate::engine) fn block(&mut self, pool: PoolId, size: u32, reason: Arc<str>, spares_stock: bool) {
        let block = &mut self.pools[pool].block;
        let before = block.reason.is_some().then_some(block.backoff.size);
        block.backoff.fail(self.now, size, &self.policy);
        (block.reason, block.spares_stock) = (Some(reason.clone()), spares_stock);
        let Backoff { until, size, .. } = block.backoff;
        if before != Some(size) {
            let what =
                if size > 1 { format!("no request for {size} or more VMs") } else { "no request".to_owned() };
            self.note_pool(
                pool,
                EventKind::Blocked,
                format!("{what} for {}, after {reason}", (until - self.now).rough()),
            );
        }
        self.set_timer(until, Timer::Pool(pool));
        self.mark_pool_dirty(pool);
    }

    pub(in crate::engine) fn block_for_mismatch(&mut self, id: NodeId) {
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

    pub(in crate::engine) fn unblock_after_success(&mut self, pool: PoolId, count: u32) {
        // What a stock gave says nothing about the rest of the ladder.
        let state = &mut self.pools[pool];
        if state.block.reason.is_none() {
            state.block.backoff.succeed(count);
        }
    }

    /// How many of the pool's powered-down nodes stay open.
    pub(super) fn allowance(&self, pool: PoolId) -> u32 {
        let state = &self.pools[pool];
        let allowance = match &state.block {
            _ if state.breaker.open.is_some() || self.paused_since.is_some() => 0,
            Block { reason: None, .. } => u32::MAX,
            Block { backoff, spares_stock: true, .. } => (backoff.size - 1).max(self.free_slots(pool)),
            Block { backoff, .. } => backoff.size - 1,
        };
        // Nobody can count what a sunk offering without a stock has left, so a cap closes no node of its pool.
        if state.cap().is_some() && state.offerings().all(|one| one.is_paid || self.is_countable(one)) {
            return allowance.min(self.free_slots(pool));
        }
        allowance
    }

    pub(in crate::engine) fn reconcile_pool(&mut self, pool: PoolId) {
        let state = &mut self.pools[pool];
        state.dirty = false;
        if state.block.backoff.until <= self.now && state.block.reason.take().is_some() {
            self.note_pool(pool, EventKind::Unblocked, "the pause is over; its nodes may be asked for again");
        }
        self.start_trial(pool);
        if self.pools[pool].disruptions.active {
            self.mark_disruptions_dirty(pool);
        }
        let mut allowance = self.allowance(pool);
        let trial = self.pools[pool].breaker.unstarted_trial();
        // Those that are open already stay so, which spares Slurm a round of commands.
        let mut nodes: Vec<NodeId> = self.fleet.nodes_of(pool).collect();
        nodes.sort_by_key(|id| (self.nodes[*id].blocked, self.nodes[*id].view.power != Power::Off));
        for id in nodes {
            let node = &mut self.nodes[id];
            let off = matches!(node.view.power, Power::Off | Power::PoweringDown);
            let candidate = off && node.role != Role::Surplus && !node.is_set_aside();
            let blocked = candidate && allowance == 0 && trial != Some(id);
            allowance = allowance.saturating_sub(u32::from(candidate));
            if std::mem::replace(&mut node.blocked, blocked) != blocked {
                self.mark_dirty(id);
            }
        }
        self.reconcile_warming(pool);
        self.reconcile_spares(pool);
    }
}
