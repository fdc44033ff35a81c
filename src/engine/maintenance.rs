//! Carries a VM through host maintenance: notice, an early start, the time away, and the return.
//!
//! A node that is away stays up in Slurm, drained. It returns once Slurm shows a boot later than its leaving,
//! and the agent lets slurmd start only on a healthy node that has its data.

use serde::{Deserialize, Serialize};

use super::Engine;
use super::action::{Action, Command};
use super::event::{Mark, Power, VmFact};
use super::fleet::{NodeId, PoolId};
use super::node::Phase;
use super::record::{Note, StopReason};
use crate::cloud::{Maintenance, VmStatus};
use crate::policy::upkeep::Response;
use crate::time::{Span, Time};

/// How long a request to start maintenance, or a VM, may take to show in a listing.
const START_SHOWS_WITHIN: Span = Span::from_mins(3);
const MAX_STARTS: u8 = 3;
/// After this long a VM that the cloud still holds is given up.
const MAX_AWAY: Span = Span::from_hours(48);
/// The cloud's clock is not ours.
const CLOCK_SLACK: Span = Span::from_secs(2);
const DRAIN_REASON: &str = "host maintenance; see `ebbtide maintenance list`";

/// How an operator wants a node's maintenance started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Urge {
    WhenIdle,
    /// It is drained, and its jobs finish first.
    AfterItsJobs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Away {
    /// The VM last booted before this, and will next boot after it.
    pub since: Time,
    /// The cloud has shown it under maintenance.
    pub begun: bool,
    /// The latest news is that it has no power.
    pub stopped: bool,
    /// Since when the cloud has shown it with no maintenance in progress.
    pub over_at: Option<Time>,
    /// Its slurmd has registered.
    pub back: bool,
    /// Requests to start its maintenance, or the VM after that, and the time of the last.
    starts: u8,
    asked_at: Time,
}

impl Away {
    pub fn new(since: Time, begun: bool) -> Away {
        Away { since, begun, stopped: false, over_at: None, back: false, starts: 1, asked_at: since }
    }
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

    fn follow_absence(&mut self, fact: VmFact) -> bool {
        let (id, now) = (fact.node, self.now);
        let vm = self.vm_mut(id);
        let Some(away) = &mut vm.away else { return false };
        let before = *away;
        vm.fact.started_at = vm.fact.started_at.max(fact.started_at.map(|at| at.min(now)));
        away.stopped = fact.status == VmStatus::Stopped;
        away.begun |= away.stopped;
        let over = away.begun && fact.maintenance.is_none_or(|notice| !notice.ongoing);
        let restarts = before.stopped && !away.stopped;
        away.over_at = over.then(|| before.over_at.filter(|_| !restarts).unwrap_or(now));
        if *away != before {
            self.memory_changed |= away.begun != before.begun;
            self.touch(id);
        }
        true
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

    /// We have asked the cloud to take the VM.
    pub(super) fn send_away(&mut self, id: NodeId) {
        self.vm_mut(id).away = Some(Away::new(self.now, false));
        self.memory_changed = true;
        self.touch(id);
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

    /// Slurm has let go of a node that was away, or we give it up. Its VM may still boot at any time.
    pub(super) fn abandon_absence(&mut self, id: NodeId) {
        let vm = self.vm_mut(id);
        (vm.away, vm.registered) = (None, false);
        vm.stop.get_or_insert(StopReason::Stopped);
        self.memory_changed = true;
    }

    pub(super) fn review_away(&mut self, id: NodeId, away: Away) {
        let view = self.nodes[id].view;
        if away.back {
            return self.reopen(id);
        }
        if view.busy && away.stopped && !view.down {
            let reason = "its host went down for maintenance";
            if self.ask(id, Command::Down(reason.into())) {
                self.note(id, Note::Evicted, reason);
            }
            return;
        }
        if !view.down {
            self.keep_drained(id, DRAIN_REASON);
        }
        let allowance = self.pools[self.nodes[id].pool].config.boot_allowance();
        match away.over_at {
            None if !away.begun => self.await_start(id, away),
            None if self.due(id, away.since + MAX_AWAY) => self.give_up_absence(id),
            None => {}
            Some(at) if away.stopped => self.restart(id, away, at),
            Some(at) => self.await_boot(id, away, at + allowance),
        }
    }

    /// We asked for the maintenance, and the cloud has shown no sign of it.
    fn await_start(&mut self, id: NodeId, away: Away) {
        let now = self.now;
        let (pending, view) = (self.notices.contains_key(&id), self.nodes[id].view);
        if self.has_rebooted(id, away) {
            return self.mark_back(id, "its host has been maintained");
        }
        if !self.due(id, away.asked_at + START_SHOWS_WITHIN) {
            return;
        }
        if !pending && self.nodes[id].is_sick() && !self.nodes[id].view.unresponsive {
            self.mark_back(id, "the cloud did not act on the report of its host");
        } else if !pending {
            // It may be over already.
            self.vm_mut(id).away = Some(Away { begun: true, over_at: Some(now), ..away });
            self.touch(id);
        } else if away.starts >= MAX_STARTS || self.is_frozen(id) {
            self.vm_mut(id).refused = true;
            self.mark_back(id, "the cloud did not start its maintenance early, so it waits for its window");
        } else if !view.busy && (view.drain || view.down) && self.confirmed(id) {
            let vm = self.vm_mut(id);
            vm.away = Some(Away { starts: away.starts + 1, asked_at: now, ..away });
            let target = vm.fact.target();
            self.note(id, Note::MaintenanceStarted, "the cloud has shown no sign of the last request");
            self.out.others.push(Action::StartMaintenance(target));
            self.touch(id);
        }
    }

    /// The maintenance is over, and the VM has not started by itself.
    fn restart(&mut self, id: NodeId, away: Away, over_at: Time) {
        let next = if away.starts == 0 { over_at } else { away.asked_at + START_SHOWS_WITHIN };
        if self.is_frozen(id) || !self.due(id, next) {
            return;
        }
        if away.starts >= MAX_STARTS {
            return self.give_up_absence(id);
        }
        let now = self.now;
        let vm = self.vm_mut(id);
        vm.away = Some(Away { starts: away.starts + 1, asked_at: now, ..away });
        let target = vm.fact.target();
        self.note(id, Note::Started, "its maintenance is over, and its VM is still stopped");
        self.out.others.push(Action::Start(target));
        self.touch(id);
    }

    fn has_rebooted(&mut self, id: NodeId, away: Away) -> bool {
        let node = &self.nodes[id];
        if node.booted_at > away.since && !node.view.unresponsive {
            return true;
        }
        if self.due(id, self.nodes[id].detailed_at + self.policy.slurm.poll_interval) {
            self.confirmed_in_detail(id);
        }
        false
    }

    fn await_boot(&mut self, id: NodeId, away: Away, deadline: Time) {
        let view = self.nodes[id].view;
        if self.has_rebooted(id, away) {
            self.mark_back(id, "its host has been maintained, and it has registered again");
        } else if !self.due(id, deadline) {
        } else if view.unresponsive || view.down {
            self.give_up_absence(id);
        } else if self.confirmed(id) {
            self.mark_back(id, "its maintenance is over, and did not restart it");
        }
    }

    fn mark_back(&mut self, id: NodeId, text: &str) {
        self.note(id, Note::MaintenanceOver, text);
        self.vm_mut(id).away.iter_mut().for_each(|away| away.back = true);
        self.touch(id);
    }

    /// Lifts our drain and Slurm's DOWN. Anyone else's mark is left for the ordinary review.
    fn reopen(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let view = node.view;
        let ours = matches!(view.mark, Mark::Ours | Mark::Slurm) && node.kept_drain.is_none();
        if ours && !view.stopping {
            if self.ask(id, Command::Resume) {
                self.note(id, Note::Resumed, "it is back from maintenance");
            }
        } else {
            self.vm_mut(id).away = None;
            self.nodes[id].idle_since = self.now;
            self.touch_upkeep(self.nodes[id].pool);
            self.memory_changed = true;
            self.touch(id);
        }
    }

    fn give_up_absence(&mut self, id: NodeId) {
        if !self.is_frozen(id) && self.confirmed_in_detail(id) {
            self.abandon_absence(id);
            self.fail(id, "it did not come back from maintenance".into(), None);
        }
    }
}
