//! The work of one step: whatever is dirty is brought in line with what is known, until nothing is dirty.

use std::collections::VecDeque;
use std::mem::{replace, take};

use super::Engine;
use super::capacity::DemandId;
use super::fleet::{NodeId, PoolId};

#[derive(Debug, Default)]
pub(super) struct Dirty {
    nodes: Vec<NodeId>,
    pools: Vec<PoolId>,
    disruptions: Vec<PoolId>,
    pub demands: VecDeque<DemandId>,
    /// Nodes that need an instance, and are in no demand yet.
    pub unassigned: Vec<NodeId>,
    /// Nodes that become dirty with the next reading of Slurm.
    pub after_reading: Vec<NodeId>,
}

impl Engine {
    pub(super) fn reconcile(&mut self) {
        loop {
            if let Some(pool) = self.dirty.pools.pop() {
                self.reconcile_pool(pool);
            } else if !self.dirty.nodes.is_empty() {
                let mut batch = take(&mut self.dirty.nodes);
                batch.sort_unstable();
                for id in batch.drain(..) {
                    self.nodes[id].schedule.dirty = false;
                    self.reconcile_node(id);
                }
                if self.dirty.nodes.is_empty() {
                    self.dirty.nodes = batch;
                }
            } else if let Some(pool) = self.dirty.disruptions.pop() {
                self.reconcile_disruptions(pool);
            } else if !self.dirty.unassigned.is_empty() {
                self.form_demands();
            } else if let Some(demand) = self.dirty.demands.pop_front() {
                self.advance(demand);
            } else {
                return;
            }
        }
    }

    pub(super) fn mark_dirty(&mut self, id: NodeId) {
        if !replace(&mut self.nodes[id].schedule.dirty, true) {
            self.dirty.nodes.push(id);
        }
    }

    pub(super) fn mark_nodes_dirty(&mut self, pool: PoolId) {
        for id in self.fleet.nodes_of(pool).collect::<Vec<_>>() {
            self.mark_dirty(id);
        }
    }

    pub(super) fn mark_pool_dirty(&mut self, pool: PoolId) {
        if !replace(&mut self.pools[pool].dirty, true) {
            self.dirty.pools.push(pool);
        }
    }

    pub(super) fn mark_disruptions_dirty(&mut self, pool: PoolId) {
        if !replace(&mut self.pools[pool].disruptions.dirty, true) {
            self.dirty.disruptions.push(pool);
        }
    }

    pub(super) fn mark_demand_dirty(&mut self, id: DemandId) {
        if let Some(demand) = self.demands.get_mut(&id).filter(|demand| !demand.dirty) {
            demand.dirty = true;
            self.dirty.demands.push_back(id);
        }
    }
}
