//! What operators ask for, and the restraints that they and budgets put on the engine.

use std::sync::Arc;

use super::Engine;
use super::exposure::SiteWindow;
use super::fleet::{NodeId, PoolId};
use super::maintenance::Urge;
use super::record::Note;
use super::rollout::RolloutStep;
use crate::machines::Capacity;
use crate::policy::upkeep::Share;
use crate::time::Time;

pub(super) const PAUSED: &str = "paused by an operator; `ebbtide unpause` ends that";

#[derive(Clone, Debug)]
pub enum Operation {
    /// Stop all changes in the cloud, or allow them again.
    Pause(bool),
    /// Leave these nodes as they are until then. `None` releases them.
    Hold(Vec<NodeId>, Option<Time>),
    /// Start these nodes' maintenance, whatever the hour and the pool's `response`.
    StartMaintenance {
        nodes: Vec<NodeId>,
        urge: Urge,
        max_unavailable: Option<Share>,
    },
    Schedule(SiteWindow),
    CancelWindow(u32),
    Rollout(PoolId, RolloutStep),
}

impl Engine {
    pub(super) fn operate(&mut self, operation: Operation) {
        self.memory_changed = true;
        match operation {
            Operation::Pause(pause) if pause != self.paused_since.is_some() => {
                self.paused_since = pause.then_some(self.now);
                (0..self.pools.len() as u16).for_each(|pool| self.start_afresh(PoolId(pool)));
                self.doubt_duplicates();
                self.schedule_sweep();
                self.out.read_slurm = true;
            }
            Operation::Pause(_) => {}
            Operation::Hold(nodes, until) => nodes.into_iter().for_each(|id| self.hold(id, until)),
            Operation::StartMaintenance { nodes, urge, max_unavailable } => {
                for id in nodes {
                    self.urge_maintenance(id, urge);
                    self.pools[self.nodes[id].pool].upkeep.urged_limit = max_unavailable;
                }
            }
            Operation::Schedule(window) => self.schedule_window(window),
            Operation::CancelWindow(id) => self.end_window(id, "was cancelled"),
            Operation::Rollout(pool, step) => self.steer_rollout(pool, step),
        }
    }

    fn hold(&mut self, id: NodeId, until: Option<Time>) {
        match (self.nodes[id].held_until, until) {
            (_, Some(until)) => {
                self.note(id, Note::Held, format!("left as it is until {}", until.to_second()))
            }
            (Some(_), None) => self.note(id, Note::Released, "its hold is over"),
            (None, None) => {}
        }
        self.set_hold(id, until);
    }

    pub(super) fn set_hold(&mut self, id: NodeId, until: Option<Time>) {
        self.nodes[id].held_until = until;
        self.memory_changed = true;
        self.touch(id);
        self.touch_pool(self.nodes[id].pool);
        self.touch_upkeep(self.nodes[id].pool);
    }

    pub(super) fn expire_hold(&mut self, id: NodeId) {
        if self.nodes[id].held_until.is_some_and(|until| self.due(id, until)) {
            self.hold(id, None);
        }
    }

    /// Whether the node's VM must be left as it is.
    pub(super) fn is_frozen(&self, id: NodeId) -> bool {
        self.paused_since.is_some() || self.nodes[id].held_until.is_some() || self.is_in_site_window(id)
    }

    pub(super) fn set_cap(&mut self, pool: PoolId, reason: Option<Arc<str>>) {
        let state = &mut self.pools[pool];
        let pays = state.config.rungs.iter().any(|rung| rung.kind != Capacity::Reservation);
        let reason = reason.filter(|_| pays);
        if std::mem::replace(&mut state.capped, reason.clone()).is_some() != reason.is_some() {
            self.start_afresh(pool);
        }
    }

    /// What the pool may do has changed, so nothing that it was waiting for is taken for granted.
    fn start_afresh(&mut self, pool: PoolId) {
        self.restart_waiting_ladders(pool);
        self.touch_pool(pool);
        self.touch_upkeep(pool);
        for id in self.fleet.nodes_of(pool).collect::<Vec<_>>() {
            self.touch(id);
        }
    }
}
