//! Chooses which nodes leave service, for maintenance, a rollout, age or a repair, within `max_unavailable`.
//!
//! What is unavailable is counted from the nodes' states, so a restart cannot forget any of it.

use super::action::Command;
use super::event::{Mark, Power};
use super::fleet::{JobId, NodeId, PoolId};
use super::node::{Node, Phase, Role};
use super::record::{Note, StopReason};
use super::rollout::Rollout;
use super::{Engine, Timer};
use crate::policy::upkeep::Share;
use crate::time::Time;

#[derive(Debug)]
pub(super) struct UpkeepState {
    pub rollout: Option<Rollout>,
    /// The template that the policy named before this one.
    pub previous_template: Option<String>,
    /// The limit that came with the latest `maintenance start`.
    pub urged_limit: Option<Share>,
    /// When recent repairs began.
    pub repairs: Vec<Time>,
    pub alarm: bool,
    /// Work is under way or waiting, so each change of a node matters.
    pub active: bool,
    pub dirty: bool,
    pub wake_at: Time,
}

impl Default for UpkeepState {
    fn default() -> UpkeepState {
        UpkeepState {
            rollout: None,
            previous_template: None,
            urged_limit: None,
            repairs: Vec::new(),
            alarm: false,
            active: false,
            dirty: false,
            wake_at: Time::NEVER,
        }
    }
}

/// Why a node was chosen to leave service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Errand {
    /// It keeps its VM through host maintenance.
    Maintenance,
    /// It gives up the VM `vm`. A `canary` gets its next one at once, whether or not a job wants it.
    Replace { vm: u64, reason: StopReason, canary: bool },
}

/// A pool's nodes, counted.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    /// Those that have a VM or should have one, which is what a percentage is of.
    pub in_use: u32,
    /// Those that are out of service for upkeep, or on their way out or back.
    pub out: u32,
    /// Those that fail their health check and wait for a repair.
    pub sick: u32,
}

impl Tally {
    pub fn room(self, limit: Share) -> u32 {
        limit.of(self.in_use, 1).saturating_sub(self.out + self.sick)
    }
}

impl Node {
    /// Up on a VM that has registered, and open to jobs.
    pub fn is_serving(&self) -> bool {
        let view = self.view;
        let ready = self.vm.as_ref().is_some_and(|vm| vm.phase == Phase::Ready && vm.away.is_none());
        ready && view.power == Power::On && !(view.down || view.drain || view.stopping || view.unresponsive)
    }

    pub fn is_sick(&self) -> bool {
        self.view.mark == Mark::Unhealthy && self.view.power == Power::On && !self.view.stopping
    }
}

impl Engine {
    pub(super) fn touch_upkeep(&mut self, pool: PoolId) {
        if !std::mem::replace(&mut self.pools[pool].upkeep.dirty, true) {
            self.dirty_upkeep.push(pool);
        }
    }

    /// Like [`Engine::due`], for a pool's upkeep.
    pub(super) fn upkeep_due(&mut self, pool: PoolId, at: Time) -> bool {
        if at > self.now && at < self.pools[pool].upkeep.wake_at {
            self.pools[pool].upkeep.wake_at = at;
            self.set_timer(at, Timer::Upkeep(pool));
        }
        at <= self.now
    }

    pub(super) fn tally(&self, pool: PoolId) -> Tally {
        let mut tally = Tally::default();
        for id in self.fleet.nodes_of(pool) {
            let node = &self.nodes[id];
            let owed = node.role == Role::Static && node.view.power != Power::Unknown;
            let away = node.vm.as_ref().is_some_and(|vm| vm.away.is_some());
            let retiring = node.view.stopping && node.view.busy && !self.is_single_use(id);
            tally.in_use += u32::from(owed || node.vm.is_some());
            if node.errand.is_some() || away {
                tally.out += 1;
            } else if node.is_sick() {
                tally.sick += 1;
            } else if node.role != Role::Surplus {
                tally.out += u32::from(retiring || node.is_owed_a_vm());
            }
        }
        tally
    }

    /// Looks at the whole pool, but only when a timer or a notice asks, or while work is under way.
    pub(super) fn review_upkeep(&mut self, pool: PoolId) {
        let mut tally = self.tally(pool);
        self.plan_repairs(pool, &mut tally);
        let outdated = self.follow_rollout(pool);
        let (early, aged) = (self.early_starters(pool), self.aged_nodes(pool));
        let config = self.pools[pool].config.clone();
        let waiting = !(early.is_empty() && outdated.is_empty() && aged.is_empty());
        let on_errands = || self.fleet.nodes_of(pool).any(|id| self.nodes[id].errand.is_some());
        let active = waiting || tally.sick > 0 || self.is_rolling(pool) || on_errands();
        let state = &mut self.pools[pool].upkeep;
        (state.active, state.dirty) = (active, false);
        if !waiting || self.paused_since.is_some() {
            return;
        }
        let (open, changes_at) = config.upkeep.hours.at(self.now);
        self.upkeep_due(pool, changes_at);
        let (urged, early): (Vec<_>, Vec<_>) = early.into_iter().partition(|id| self.is_urged(*id));
        let limit = config.upkeep.max_unavailable;
        let urged_limit = self.pools[pool].upkeep.urged_limit.unwrap_or(limit);
        self.dispatch(urged, urged_limit, &mut tally, |_| Errand::Maintenance);
        if open > 0 {
            self.dispatch(early, limit, &mut tally, |_| Errand::Maintenance);
        }
        // A VM that is given up while the pool cannot supply another is lost for nothing.
        if open > 0 && !self.is_closed(pool) {
            let replace = |reason, canary| move |vm| Errand::Replace { vm, reason, canary };
            if let Some((limit, canary)) = self.rollout_pace(pool, tally) {
                self.dispatch(outdated, limit, &mut tally, replace(StopReason::Rollout, canary));
            }
            self.dispatch(aged, limit, &mut tally, replace(StopReason::Age, false));
        }
    }

    /// Whether the node could be chosen now.
    pub(super) fn is_free_to_go(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        node.is_serving() && node.errand.is_none() && node.kept_drain.is_none() && !self.is_frozen(id)
    }

    fn aged_nodes(&mut self, pool: PoolId) -> Vec<NodeId> {
        let Some(max_age) = self.pools[pool].config.upkeep.max_age else { return Vec::new() };
        let ends = |id: NodeId| Some((self.nodes[id].live_vm()?.fact.created_at + max_age, id));
        let mut nodes: Vec<(Time, NodeId)> = self.fleet.nodes_of(pool).filter_map(ends).collect();
        nodes.sort_unstable();
        nodes.into_iter().take_while(|(at, _)| self.upkeep_due(pool, *at)).map(|(_, id)| id).collect()
    }

    /// Sends as many of `nodes` on an errand as the limit allows: idle ones first, and a job's nodes together.
    fn dispatch(
        &mut self,
        mut nodes: Vec<NodeId>,
        limit: Share,
        tally: &mut Tally,
        errand: impl Fn(u64) -> Errand,
    ) {
        if tally.room(limit) == 0 {
            return;
        }
        nodes.retain(|id| self.is_free_to_go(*id));
        let place = |id: &NodeId| -> (bool, Option<(Time, JobId)>) {
            (self.nodes[*id].view.busy, self.nodes[*id].last_job)
        };
        nodes.sort_by_key(place);
        let mut chosen = Vec::new();
        for party in nodes.chunk_by(|a, b| place(a).1.is_some() && place(a) == place(b)) {
            let (room, size) = (tally.room(limit) as usize, party.len());
            // One that can never go as a whole goes in parts.
            if size > room && size <= limit.of(tally.in_use, 1) as usize {
                break;
            }
            chosen.extend(party.iter().take(room));
            tally.out += size.min(room) as u32;
        }
        for id in chosen {
            let vm = self.vm_mut(id).fact.id;
            self.nodes[id].errand = Some(errand(vm));
            self.touch(id);
        }
    }

    /// Ends an errand that is done, or that can no longer be done. Called in every power state.
    pub(super) fn settle_errand(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let over = match node.errand {
            None => return,
            Some(Errand::Maintenance) => !self.wants_early_start(id),
            Some(Errand::Replace { vm, reason, .. }) if node.vm.as_ref().is_some_and(|v| v.fact.id == vm) => {
                let begun = node.view.stopping || node.view.power != Power::On || node.asked.is_some();
                let called_off = reason == StopReason::Rollout && !self.is_rolling(node.pool);
                let recovered = reason == StopReason::Unhealthy
                    && node.view.mark != Mark::Unhealthy
                    && node.view.power == Power::On
                    && !node.view.stopping;
                recovered || (!begun && (called_off || self.is_frozen(id) || node.kept_drain.is_some()))
            }
            Some(Errand::Replace { canary, .. }) => {
                let awaited = (canary && self.is_rolling(node.pool)) || node.role == Role::Static;
                let barred = node.kept_drain.is_some() || node.role == Role::Surplus;
                !awaited || barred || (node.view.power == Power::On && node.vm.is_some())
            }
        };
        if over {
            self.nodes[id].errand = None;
        }
    }

    /// Takes a node that is up the next step on its errand. Returns whether it has one.
    pub(super) fn run_errand(&mut self, id: NodeId) -> bool {
        match self.nodes[id].errand {
            None => return false,
            Some(Errand::Maintenance) => self.start_early(id),
            // Its next VM has registered before we have heard of it.
            Some(Errand::Replace { .. }) if self.nodes[id].vm.is_none() => {}
            Some(Errand::Replace { reason: StopReason::Unhealthy, .. }) => self.repair(id),
            Some(Errand::Replace { reason, .. }) => {
                if self.ask(id, Command::Retire(reason.text().into())) {
                    self.stop_for(id, reason);
                }
            }
        }
        true
    }

    /// Closes a node that is up to new jobs, unless it is closed. Returns whether it is.
    pub(super) fn keep_drained(&mut self, id: NodeId, reason: &str) -> bool {
        let node = &self.nodes[id];
        let drained = node.view.drain;
        if !drained && node.kept_drain.is_none() && self.ask(id, Command::Drain(reason.into())) {
            self.note(id, Note::Drained, reason);
        }
        drained
    }
}
