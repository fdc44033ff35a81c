//! A VM's time away in host maintenance, and its return.
//!
//! A node that is away stays up in Slurm, drained. It returns once Slurm shows a boot later than its leaving,
//! and the agent lets slurmd start only on a healthy node that has its data.

use super::Engine;
use super::action::{Action, Command};
use super::event::{Mark, VmFact};
use super::fleet::NodeId;
use super::maintenance::DRAIN_REASON;
use super::record::{Note, StopReason};
use crate::cloud::VmStatus;
use crate::time::{Span, Time};

/// How long a request to start maintenance, or a VM, may take to show in a listing.
const START_SHOWS_WITHIN: Span = Span::from_mins(3);
const MAX_STARTS: u8 = 3;
/// After this long a VM that the cloud still holds is given up.
const MAX_AWAY: Span = Span::from_hours(48);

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
    pub starts: u8,
    pub asked_at: Time,
}

impl Away {
    pub fn new(since: Time, begun: bool) -> Away {
        Away { since, begun, stopped: false, over_at: None, back: false, starts: 1, asked_at: since }
    }
}

impl Engine {
    /// We have asked the cloud to take the VM.
    pub(super) fn send_away(&mut self, id: NodeId) {
        self.vm_mut(id).away = Some(Away::new(self.now, false));
        self.memory_changed = true;
        self.touch(id);
    }

    pub(super) fn follow_absence(&mut self, fact: VmFact) -> bool {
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
            // The news of its stop may be old, and someone may have put it back in service.
            if !self.confirmed_in_detail(id) {
                return;
            }
            if self.answers_after(id, away) {
                return self.mark_back(id, "its host has been maintained, and it has registered again");
            }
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

    /// Slurm hears from a boot later than the VM's leaving.
    fn answers_after(&self, id: NodeId, away: Away) -> bool {
        let node = &self.nodes[id];
        node.booted_at > away.since && !node.view.unresponsive
    }

    fn has_rebooted(&mut self, id: NodeId, away: Away) -> bool {
        if self.answers_after(id, away) {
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
        let (now, booted_at) = (self.now, self.nodes[id].booted_at);
        let vm = self.vm_mut(id);
        if let Some(away) = &mut vm.away {
            away.back = true;
            vm.last_absence = (booted_at > away.since).then_some((away.since, now));
        }
        self.touch(id);
    }

    /// Whether a late listing shows the stop that the VM has just come back from.
    pub(super) fn predates_return(&self, fact: VmFact) -> bool {
        let absence = self.nodes[fact.node].vm.as_ref().and_then(|vm| vm.last_absence);
        fact.status == VmStatus::Stopped
            && absence.is_some_and(|(left, back)| {
                fact.started_at.is_some_and(|at| at < left) && self.now < back + START_SHOWS_WITHIN
            })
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
            self.mark_faulty(id);
            self.fail(id, "it did not come back from maintenance".into(), None);
        }
    }
}
