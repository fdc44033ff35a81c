//! Whether a VM has proved itself or is faulty, and what is kept of a faulty one for debugging.

use super::Engine;
use super::action::{Action, Command};
use super::breaker::BreakerCause;
use super::event::{Mark, NodeView, Power};
use super::fleet::NodeId;
use super::record::{Note, StopReason};
use crate::time::{Span, Time};

/// A first job that has run for this long has proved its VM, however it ends.
const PROVEN_AFTER: Span = Span::from_mins(10);
pub(super) const KEPT_REASON: &str = "failed VM kept for debugging; `ebbtide release` deletes it";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    /// No job has run on it.
    Untried,
    FirstJob {
        since: Time,
    },
    Proven,
    /// It never registered, fell silent, failed a check, or was drained or downed by Slurm.
    Faulty,
    /// It is faulty, and its node is held for the pool's `keep_failed`.
    Kept,
}

impl Condition {
    pub fn is_faulty(self) -> bool {
        matches!(self, Condition::Faulty | Condition::Kept)
    }

    fn is_new(self) -> bool {
        matches!(self, Condition::Untried | Condition::FirstJob { .. })
    }
}

impl Engine {
    pub(super) fn condition(&self, id: NodeId) -> Option<Condition> {
        self.nodes[id].vm.as_ref().map(|vm| vm.condition)
    }

    /// Returns whether the VM was not known to be faulty.
    pub(super) fn mark_faulty(&mut self, id: NodeId) -> bool {
        let vm = self.nodes[id].vm.as_mut().filter(|vm| !vm.condition.is_faulty());
        vm.map(|vm| vm.condition = Condition::Faulty).is_some()
    }

    /// The node's VM ran, and slurmd never registered.
    pub(super) fn count_failed_boot(&mut self, id: NodeId) {
        if self.mark_faulty(id) {
            self.blame_rollout(id, "never registered");
            self.count_failure(id, BreakerCause::NeverRegistered);
        }
    }

    /// Takes in what the change from the `old` view says of the node's VM.
    pub(super) fn judge_vm(&mut self, id: NodeId, old: NodeView) {
        let (view, Some(condition)) = (self.nodes[id].view, self.condition(id)) else { return };
        let drained =
            view.drain && matches!(view.mark, Mark::Slurm | Mark::Mismatch) && view.mark != old.mark;
        // A node that serves one job is suspended as that ends, which clears the drain and leaves the reason.
        let newly_blamed = view.blamed && (drained || (!old.blamed && old.power != Power::Unknown));
        if newly_blamed && !condition.is_faulty() {
            self.note(id, Note::Faulty, "Slurm has drained it");
        }
        if newly_blamed && condition.is_new() {
            self.mark_faulty(id);
            self.blame_rollout(id, "was drained by Slurm before a job ran on it");
            self.count_failure(id, BreakerCause::Drained);
        } else if newly_blamed && view.mark != Mark::Mismatch {
            self.mark_faulty(id);
        } else if condition.is_new() && old.busy && !view.busy && !view.down {
            if old.power == Power::On || view.power == Power::On {
                self.prove(id);
            }
        } else if condition == Condition::Faulty && self.nodes[id].is_serving() {
            self.vm_mut(id).condition = Condition::Proven;
        }
    }

    /// For a node that is up.
    pub(super) fn watch_first_job(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        match self.condition(id) {
            Some(Condition::Untried) if node.view.busy => {
                self.vm_mut(id).condition = Condition::FirstJob { since: self.now };
                self.due(id, self.now + PROVEN_AFTER);
            }
            Some(Condition::Untried) if node.is_serving() => self.await_trial_job(id),
            Some(Condition::FirstJob { since }) if self.due(id, since + PROVEN_AFTER) => self.prove(id),
            _ => {}
        }
    }

    fn prove(&mut self, id: NodeId) {
        let vm = self.vm_mut(id);
        vm.condition = Condition::Proven;
        let created_at = vm.fact.created_at;
        self.count_success(self.nodes[id].pool, created_at, BreakerCause::Drained);
    }

    /// Slurm has let go of the node. Holds it, if its VM is faulty and the pool keeps such VMs.
    pub(super) fn keep_if_faulty(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let config = &self.pools[node.pool].config;
        let faulty = node.live_vm().is_some_and(|vm| vm.condition == Condition::Faulty);
        let Some(span) = config.upkeep.keep_failed.filter(|_| faulty && node.held_until.is_none()) else {
            return;
        };
        // A bad image fails every VM of a wide job, and a few of them tell as much as all.
        let most = config.breaker.failures as usize;
        let kept = self.fleet.nodes_of(node.pool).filter(|id| self.condition(*id) == Some(Condition::Kept));
        if kept.take(most).count() < most {
            let vm = self.vm_mut(id);
            vm.condition = Condition::Kept;
            let target = vm.fact.target();
            self.out.others.push(Action::ReadConsole(target));
            let until = self.now + span;
            self.note(id, Note::Held, format!("its failed VM is kept until {}", until.to_second()));
            self.set_hold(id, Some(until));
        }
    }

    /// The slurmd of a kept VM has registered. Returns whether that is so.
    pub(super) fn keep_out_of_service(&mut self, id: NodeId) -> bool {
        if self.condition(id) != Some(Condition::Kept) {
            return false;
        }
        if self.is_frozen(id) {
            self.keep_drained(id, KEPT_REASON);
        } else if self.ask(id, Command::Retire(StopReason::Failed.text().into())) {
            self.stop_for(id, StopReason::Failed);
        }
        true
    }
}
