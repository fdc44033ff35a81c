//! A node that Slurm has let go of: delete its VM, and decide whether Slurm may use the node again.

use std::sync::Arc;

use super::Engine;
use super::action::Command;
use super::event::{LineFit, Mark, Power};
use super::faulty::{Condition, KEPT_REASON};
use super::fleet::NodeId;
use super::node::{Phase, Role, Vm};
use super::record::{Note, StopReason};

/// How many good listings must show a VM before it is deleted as an orphan.
const ORPHAN_LISTINGS: u32 = 2;
pub(super) const OLD_LINE_REASON: &str =
    "old line in slurm.conf, for another machine than the policy's; run `ebbtide slurm-conf --apply`";

impl Engine {
    pub(super) fn review_off(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        (node.failing, node.lost, node.vmless_since) = (None, None, None);
        self.memory_changed |= node.kept_drain.is_some();
        let doomed = self.release(id);
        if self.nodes[id].view.power != Power::Unknown {
            self.review_availability(id, doomed);
        }
    }

    /// Deletes the node's VM when that is safe. Returns whether it has one that is going.
    fn release(&mut self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let Some(vm) = &node.vm else { return false };
        if matches!(vm.phase, Phase::Deleting(_)) {
            return true;
        }
        if node.attempt.is_some() {
            return false;
        }
        let (view, registered, may_boot) = (node.view, vm.registered, vm.may_boot());
        let stopped = vm.phase == Phase::Stopped;
        let timed_out = view.down && view.mark == Mark::Slurm;
        let failed = timed_out || vm.condition == Condition::Kept;
        let known =
            vm.stop.or(failed.then_some(StopReason::Failed)).or(stopped.then_some(StopReason::Stopped));
        if timed_out && !registered && vm.stop != Some(StopReason::Failed) {
            self.count_failed_boot(id);
            self.vm_mut(id).stop = Some(StopReason::Failed);
        }
        let Some(reason) = known.or_else(|| self.orphan_verdict(id)) else { return false };
        self.keep_if_faulty(id);
        // Slurm accepts a slurmd that turns up unasked, so a VM that may still boot goes behind a drain.
        let harmless = !may_boot || view.drain || view.power == Power::Unknown;
        if harmless && !self.is_frozen(id) && self.confirmed(id) {
            self.delete(id, reason);
        }
        true
    }

    /// Nothing told us to let this VM go. A controller that has lost its state looks just the same.
    fn orphan_verdict(&mut self, id: NodeId) -> Option<StopReason> {
        let (now, listings, grace) = (self.now, self.listings, self.policy.cloud.orphan_grace);
        let known_to_slurm = self.pools[self.nodes[id].pool].known_to_slurm;
        let vm = self.vm_mut(id);
        let (listed, first) = (vm.listed, vm.orphan_since.is_none());
        let (since, listing) = *vm.orphan_since.get_or_insert((now, listings));
        if first && known_to_slurm {
            self.note(id, Note::Orphan, format!("Slurm does not use this VM; it will be deleted in {grace}"));
        } else if first {
            let text = "Slurm knows no node of this pool, so its VMs are left alone; run `ebbtide slurm-conf --apply`";
            self.note(id, Note::Orphan, text);
        }
        let ripe = known_to_slurm && self.due(id, since + grace) && listed >= listing + ORPHAN_LISTINGS;
        ripe.then_some(StopReason::Orphan(now - since))
    }

    fn review_availability(&mut self, id: NodeId, doomed: bool) {
        let node = &self.nodes[id];
        let view = node.view;
        if node.kept_drain.is_some() {
            return;
        }
        if let Some(reason) = self.reason_to_close(id, doomed) {
            if !view.drain && self.ask(id, Command::Drain(reason.clone())) {
                self.note(id, Note::Drained, reason);
            }
            return;
        }
        // Resuming a node that is still powering down would cut its rest short.
        if view.power != Power::Off {
            return;
        }
        let node = &self.nodes[id];
        if view.down || view.drain {
            if self.ask(id, Command::Reopen) {
                self.note(id, Note::Resumed, "nothing keeps it out of service any more");
            }
        } else if (node.is_standing() || node.summoned || node.errand.is_some()) && !doomed && !view.stopping
        {
            let why = if node.summoned {
                "a trial boot, to test the open breaker"
            } else if node.role == Role::Static {
                "it is a static node"
            } else if node.errand.is_some() {
                "it is a rollout's canary"
            } else {
                "the pool has fewer idle nodes than its min_idle"
            };
            if self.ask(id, Command::PowerUp) {
                self.note(id, Note::Started, why);
            }
        } else if view.unresponsive && !node.mended && node.vm.is_none() && !view.stopping {
            // Slurm uses such a node until slurmctld next starts or is reconfigured, and never after that.
            if self.ask(id, Command::PowerDown) {
                self.nodes[id].mended = true;
                self.note(
                    id,
                    Note::Resumed,
                    "it is off and marked as not responding, which a suspension clears",
                );
            }
        } else {
            self.nodes[id].asked = None;
        }
    }

    fn reason_to_close(&mut self, id: NodeId, doomed: bool) -> Option<Arc<str>> {
        let node = &self.nodes[id];
        let may_boot = node.vm.as_ref().is_some_and(Vm::may_boot);
        if node.role == Role::Surplus {
            Some("the pool has shrunk; `ebbtide slurm-conf --apply` removes this node".into())
        } else if node.held_until.is_some() && self.condition(id) == Some(Condition::Kept) {
            Some(KEPT_REASON.into())
        } else if node.held_until.is_some() {
            Some("held by an operator; `ebbtide release` ends that".into())
        } else if node.view.line != LineFit::Fits {
            Some(OLD_LINE_REASON.into())
        } else if node.blocked {
            self.closure(node.pool)
        } else if doomed && may_boot {
            Some("its last VM is being deleted".into())
        } else if !self.due(id, node.rest_until) {
            Some("resting, so that nothing meant for its last VM reaches the next".into())
        } else {
            None
        }
    }
}
