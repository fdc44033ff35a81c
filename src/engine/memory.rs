//! What neither Slurm nor the cloud knows, and a driver therefore keeps across restarts.

use super::Engine;
use super::fleet::{NodeId, NoteId, PoolId};
use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Other people's drains on nodes that a suspension may clear while we are away.
    pub kept_drains: Vec<(NodeId, NoteId)>,
    pub breakers: Vec<(PoolId, OpenBreaker)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenBreaker {
    pub since: Time,
    pub failures: u32,
    pub trial_at: Time,
    pub trials: u32,
}

impl Engine {
    /// The memory, if it has changed. It must be stored before this step's actions are carried out.
    pub fn take_memory(&mut self) -> Option<Memory> {
        if !std::mem::take(&mut self.memory_changed) {
            return None;
        }
        // Once a drained node is off, no suspension is coming, and a drain that is gone was lifted by hand.
        let at_risk = |node: &super::node::Node| {
            node.view.power != super::Power::Off || !matches!(node.view.mark, super::Mark::Admin(_))
        };
        let nodes = self.nodes.iter().enumerate().filter(|(_, node)| at_risk(node));
        let pools = self.pools.iter().enumerate();
        Some(Memory {
            kept_drains: nodes
                .filter_map(|(index, node)| Some((NodeId(index as u32), node.kept_drain?)))
                .collect(),
            breakers: pools
                .filter_map(|(index, pool)| Some((PoolId(index as u16), pool.breaker.open?)))
                .collect(),
        })
    }

    /// Call before the first event.
    pub fn restore(&mut self, memory: &Memory) {
        for &(id, note) in &memory.kept_drains {
            self.nodes[id].kept_drain = Some(note);
        }
        for &(pool, open) in &memory.breakers {
            self.set_breaker(pool, Some(open));
        }
    }
}
