//! Notices of host maintenance: following them, closing a node for one, and starting one early.

use serde::{Deserialize, Serialize};

use super::Engine;
use super::absence::Away;
use super::action::Action;
use super::event::{Power, VmFact};
use super::fleet::{NodeId, PoolId};
use super::node::Phase;
use super::record::Note;
use crate::cloud::{Maintenance, VmStatus};
use crate::policy::upkeep::Response;
use crate::time::{Span, Time};

/// The cloud's clock is not ours.
const CLOCK_SLACK: Span = Span::from_secs(2);
pub(super) const DRAIN_REASON: &str = "host maintenance; see `ebbtide maintenance list`";

/// How an operator wants a node's maintenance started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Urge {
    WhenIdle,
    /// It is drained, and its jobs finish first.
    AfterItsJobs,
}

impl Engine {
    /// Whether the node's VM is worth waiting for. Any other is better replaced.
    fn is_kept_through_maintenance(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let reservation = node.vm.as_ref().and_then(|vm| vm.fact.reservation);
        node.role == super::node::Role::Static
            || self.is_frozen(id)
            || reservation.is_some_and(|id| self.pools[node.pool].keeps_idle(id))
    }

    /// Whether a sighting shows maintenance that may have ended since, so that the VM may be running a job.
    pub(super) fn may_be_over(&self, fact: VmFact) -> bool {
        let awaited =
            || self.nodes[fact.node].vm.as_ref().and_then(|vm| vm.away).is_some_and(|away| !away.back);
        fact.maintenance.is_some_and(|notice| notice.ongoing && notice.ends <= self.now) && !awaited()
    }

    /// Takes in what a sighting says of maintenance. Returns whether the VM is away.
    pub(super) fn follow_notice(&mut self, fact: VmFact) -> bool {
        let (id, now, notice) = (fact.node, self.now, fact.maintenance);
        let old = std::mem::replace(&mut self.vm_mut(id).fact.maintenance, notice);
        if old != notice {
            self.notice_change(id, old, notice);
        }
        let Some(window) = notice.or(old) else { return self.follow_absence(fact) };
        let (stopped, ongoing) = (fact.status == VmStatus::Stopped, notice.is_some_and(|n| n.ongoing));
        let kept = self.is_kept_through_maintenance(id);
        let node = &mut self.nodes[id];
        let Some(vm) = &mut node.vm else { return false };
        // A short window may come and go between two listings.
        let last_start = vm.fact.started_at.unwrap_or(Time::NEVER);
        let restarted = fact.started_at.filter(|at| *at > last_start + CLOCK_SLACK && window.starts <= now);
        let hit = ongoing || (stopped && window.starts <= now + CLOCK_SLACK) || restarted.is_some();
        let in_service = vm.phase == Phase::Ready || node.view.power == Power::Unknown;
        if hit && kept && in_service && vm.away.is_none() && vm.stop.is_none() && node.failing.is_none() {
            (vm.phase, vm.registered) = (Phase::Ready, true);
            vm.away = Some(Away::new(window.starts.min(now), false));
            self.memory_changed = true;
        }
        if let Some(away) = self.vm_mut(id).away.as_mut().filter(|away| hit && (!away.begun || away.back)) {
            *away = Away { starts: 0, ..Away::new(if away.back { now } else { away.since }, true) };
            self.note(id, Note::MaintenanceBegun, "its host is being maintained");
        }
        self.follow_absence(fact)
    }

    fn notice_change(&mut self, id: NodeId, old: Option<Maintenance>, new: Option<Maintenance>) {
        let pending = |notice: Option<Maintenance>| notice.filter(|notice| !notice.ongoing);
        let span = |n: Maintenance| format!("from {} to {}", n.starts.to_second(), n.ends.to_second());
        let now = self.now;
        let vm = self.vm_mut(id);
        let undisturbed = vm.away.is_none();
        if pending(new).is_none() {
            (vm.urge, vm.refused) = (None, false);
        }
        match (pending(old), pending(new)) {
            (None, Some(notice)) => {
                let early = if notice.can_reschedule { "; it may be started early" } else { "" };
                self.note(
                    id,
                    Note::MaintenanceAnnounced,
                    format!("host maintenance {}{early}", span(notice)),
                );
            }
            (Some(old), Some(new)) if undisturbed && (old.starts, old.ends) != (new.starts, new.ends) => {
                self.note(
                    id,
                    Note::MaintenanceAnnounced,
                    format!("host maintenance has moved: {}", span(new)),
                );
            }
            (Some(old), None) if undisturbed && new.is_none() && old.starts > now => {
                self.note(id, Note::MaintenanceOver, format!("host maintenance {} was cancelled", span(old)));
            }
            _ => {}
        }
        self.set_window(id, pending(new));
        self.touch(id);
    }

    /// Lists the node under its window, or takes it off the list.
    pub(super) fn set_window(&mut self, id: NodeId, notice: Option<Maintenance>) {
        let old = match notice {
            Some(notice) => self.notices.insert(id, notice),
            None => self.notices.remove(&id),
        };
        if old != notice {
            self.fences_changed = true;
            self.touch_upkeep(self.nodes[id].pool);
            self.windows_changed();
        }
    }

    pub(super) fn urge_maintenance(&mut self, id: NodeId, urge: Urge) {
        if let Some(vm) = self.nodes[id].vm.as_mut().filter(|_| self.notices.contains_key(&id)) {
            (vm.urge, vm.refused) = (Some(urge), false);
            self.touch(id);
            self.touch_upkeep(self.nodes[id].pool);
        }
    }

    pub(super) fn is_urged(&self, id: NodeId) -> bool {
        self.nodes[id].vm.as_ref().is_some_and(|vm| vm.urge.is_some())
    }

    /// Whether the node's maintenance should start once it is idle and the pool can spare it.
    fn may_start_early(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let Some(vm) = node.live_vm().filter(|vm| vm.away.is_none() && !vm.refused) else { return false };
        let response = self.pools[node.pool].config.upkeep.response;
        let unasked = response == Response::Ahead && self.is_kept_through_maintenance(id);
        self.notices.get(&id).is_some_and(|notice| notice.can_reschedule) && (unasked || vm.urge.is_some())
    }

    pub(super) fn wants_early_start(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let patient = node.vm.as_ref().is_some_and(|vm| vm.urge == Some(Urge::AfterItsJobs));
        let usable = node.view.power == Power::On && !node.view.stopping && node.kept_drain.is_none();
        usable && (patient || !node.view.busy) && !self.is_frozen(id) && self.may_start_early(id)
    }

    pub(super) fn early_starters(&self, pool: PoolId) -> Vec<NodeId> {
        let wanted = |id: &NodeId| self.nodes[*id].pool == pool && self.wants_early_start(*id);
        self.notices.keys().copied().filter(wanted).collect()
    }

    pub(super) fn start_early(&mut self, id: NodeId) {
        if self.keep_drained(id, DRAIN_REASON) && !self.nodes[id].view.busy && self.confirmed(id) {
            self.note(id, Note::MaintenanceStarted, "it is idle, so its maintenance is started early");
            let target = self.vm_mut(id).fact.target();
            self.out.others.push(Action::StartMaintenance(target));
            self.nodes[id].errand = None;
            self.send_away(id);
        }
    }

    /// For a node that is up and has a notice. Returns whether it is closed for it.
    pub(super) fn await_window(&mut self, id: NodeId) -> bool {
        let Some(notice) = self.notices.get(&id).copied() else { return false };
        let pool = self.nodes[id].pool;
        if self.nodes[id].errand.is_none() && self.wants_early_start(id) {
            self.touch_upkeep(pool);
        }
        let upkeep = &self.pools[pool].config.upkeep;
        // The window only says when it may begin, so the node stays closed for as long as that takes.
        let closes_at = match upkeep.response {
            Response::Ahead | Response::Fence => notice.starts - upkeep.requeue_lead,
            Response::Drain => Time::LONG_AGO,
            Response::Toolkit | Response::None => return false,
        };
        let closed = self.due(id, closes_at);
        if closed {
            self.keep_drained(id, DRAIN_REASON);
        }
        closed
    }

    /// Whether an idle node had better give up its VM than see it through maintenance.
    pub(super) fn dodges_maintenance(&self, id: NodeId) -> bool {
        self.notices.contains_key(&id)
            && self.pools[self.nodes[id].pool].config.upkeep.response.minds_jobs()
            && !self.is_kept_through_maintenance(id)
    }
}
