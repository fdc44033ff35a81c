//! What neither Slurm nor the cloud knows, and a driver therefore keeps across restarts.

use super::Engine;
use super::absence::Away;
use super::breaker::OpenBreaker;
use super::exposure::{Exposure, SiteWindow};
use super::faulty::Condition;
use super::fleet::{JobId, NodeId, NoteId, PoolId};
use super::maintenance::Urge;
use super::node::Phase;
use super::rollout::Rollout;
use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Other people's drains on nodes that a suspension may clear while we are away.
    pub kept_drains: Vec<(NodeId, NoteId)>,
    pub breakers: Vec<(PoolId, OpenBreaker)>,
    pub paused_since: Option<Time>,
    pub holds: Vec<(NodeId, Time)>,
    pub rollouts: Vec<(PoolId, Rollout)>,
    pub windows: Vec<SiteWindow>,
    pub exposed: Vec<(JobId, Exposure)>,
    pub vms: Vec<(NodeId, VmMemory)>,
}

/// What no listing shows of one VM, such as how far it has come with its maintenance.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct VmMemory {
    pub id: u64,
    pub away_since: Option<Time>,
    pub begun: bool,
    pub urge: Option<Urge>,
    pub reported: bool,
    /// It has failed, and is kept for debugging.
    #[serde(default)]
    pub kept: bool,
    #[serde(default)]
    pub reshaped: bool,
}

impl Engine {
    /// The memory, if it has changed. It must be stored before this step's actions are carried out.
    pub fn take_memory(&mut self) -> Option<Memory> {
        if !std::mem::take(&mut self.memory_changed) {
            return None;
        }
        // Once a drained node is off, with no VM to wake it, no suspension is coming, and a drain that is
        // gone was lifted by hand.
        let at_risk = |node: &super::node::Node| {
            let may_wake =
                node.view.power != super::Power::Off || node.vm.is_some() || node.attempt.is_some();
            may_wake || !matches!(node.view.mark, super::Mark::Admin(_))
        };
        let nodes = self.nodes.iter().enumerate().filter(|(_, node)| at_risk(node));
        let pools = self.pools.iter().enumerate();
        let all = || (0..).map(NodeId).zip(&self.nodes);
        let vm = |(id, node): (NodeId, &super::node::Node)| {
            let vm = node.vm.as_ref()?;
            let (urge, reported, reshaped) = (vm.urge, vm.reported, vm.reshaped);
            let (away_since, begun) =
                (vm.away.map(|away| away.since), vm.away.is_some_and(|away| away.begun));
            let kept = vm.condition == Condition::Kept;
            (away_since.is_some() || urge.is_some() || reported || kept || reshaped).then_some((
                id,
                VmMemory { id: vm.fact.id, away_since, begun, urge, reported, kept, reshaped },
            ))
        };
        let rollouts = (0..).map(PoolId).zip(&self.pools);
        Some(Memory {
            paused_since: self.paused_since,
            holds: all().filter_map(|(id, node)| Some((id, node.held_until?))).collect(),
            rollouts: rollouts.filter_map(|(id, pool)| Some((id, pool.upkeep.rollout.clone()?))).collect(),
            windows: self.watch.site_windows.clone(),
            exposed: self.watch.exposed.iter().map(|(job, exposure)| (*job, *exposure)).collect(),
            // What was recalled of VMs stands until the inventory is in.
            vms: if self.has_inventory { all().filter_map(vm).collect() } else { self.recalled.clone() },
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
        self.paused_since = memory.paused_since;
        for &(id, until) in &memory.holds {
            self.nodes[id].held_until = Some(until);
        }
        for (pool, rollout) in &memory.rollouts {
            if rollout.to == self.pools[*pool].config.template {
                self.set_rollout(*pool, rollout.clone());
            }
        }
        memory.windows.iter().for_each(|window| self.add_window(window.clone()));
        self.watch.exposed = memory.exposed.iter().copied().collect();
        self.recalled = memory.vms.clone();
    }

    /// Gives a VM that has just been found what an earlier run knew of it.
    pub(super) fn recall_vm(&mut self, id: NodeId) {
        let Some(vm) = &mut self.nodes[id].vm else { return };
        if let Some((_, known)) =
            self.recalled.iter().find(|(node, known)| (*node, known.id) == (id, vm.fact.id))
        {
            (vm.urge, vm.reported, vm.reshaped) = (known.urge, known.reported, known.reshaped);
            if known.kept {
                vm.condition = Condition::Kept;
            }
            if let Some(since) = known.away_since {
                (vm.away, vm.phase, vm.registered) =
                    (Some(Away::new(since, known.begun)), Phase::Ready, true);
            }
        }
    }
}
