//! Whose drain is whose. An admin's drain stays, and is put back if a suspension clears it.

use super::ASK_AGAIN_AFTER;
use crate::engine::Engine;
use crate::engine::action::Command;
use crate::engine::event::{DrainOwner, DrainReason, NodeView, Power};
use crate::engine::fleet::{DrainReasonId, NodeId};
use crate::engine::record::EventKind;
use crate::time::Time;

#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct KeptDrain {
    pub reason: DrainReasonId,
    /// When we last asked Slurm to put it back, if Slurm has yet to show it.
    restored_at: Option<Time>,
}

impl NodeView {
    /// Adds what follows from the node's reason to a view that has its flags.
    pub fn with_reason(self, reason: DrainReason) -> NodeView {
        let drain_owner = match reason {
            _ if !self.down && !self.drain => DrainOwner::None,
            // A person must give a reason. Resuming a node wipes the reason, but leaves the drain.
            DrainReason::Empty | DrainReason::Ours => DrainOwner::Ours,
            DrainReason::Reboot { pending: true } => DrainOwner::Reboot,
            // A reconfiguration makes Slurm 22.05 forget to lift this drain after the reboot.
            DrainReason::Reboot { pending: false } => DrainOwner::Ours,
            DrainReason::Mismatch => DrainOwner::Mismatch,
            DrainReason::HealthCheck => DrainOwner::Unhealthy,
            DrainReason::LostContact | DrainReason::JobFault => DrainOwner::Slurm,
            DrainReason::Other(text) => DrainOwner::Admin(text),
        };
        let blamed = matches!(reason, DrainReason::Mismatch | DrainReason::JobFault);
        NodeView { drain_owner, blamed, wiped: reason == DrainReason::Empty, ..self }
    }
}

/// Whether an admin's drain that the `new` view lacks was cleared by a suspension, and not lifted by a person.
fn was_cleared_by_suspension(old: NodeView, new: NodeView) -> bool {
    let is_suspended = |view: NodeView| matches!(view.power, Power::PoweringDown | Power::Off);
    let suspended_again = old.stopping || (old.power, new.power) == (Power::Off, Power::PoweringDown);
    let was_drained_and_off = old.drain_owner != DrainOwner::None && is_suspended(old) && !suspended_again;
    // A job may take the node before the drain is back.
    let not_restored_yet =
        matches!(old.drain_owner, DrainOwner::None | DrainOwner::Unhealthy) && old.power != Power::Unknown;
    // Our failure of a node ends in a suspension, which may pass between two readings.
    let has_been_off = old.power == Power::On && new.power != Power::On;
    let was_failed = matches!(old.drain_owner, DrainOwner::Ours | DrainOwner::Slurm)
        && old.down
        && (old.stopping || has_been_off);
    not_restored_yet || was_failed || (is_suspended(new) && !was_drained_and_off)
}

impl Engine {
    pub(in crate::engine) fn keep_drain(&mut self, id: NodeId, reason: DrainReasonId) {
        self.nodes[id].kept_drain = Some(KeptDrain { reason, restored_at: None });
    }

    /// Takes in what the change from the `old` view says of an admin's drain.
    pub(super) fn follow_drain(&mut self, id: NodeId, old: NodeView) {
        let node = &mut self.nodes[id];
        let view = node.view;
        let kept = match view.drain_owner {
            DrainOwner::Admin(reason) => {
                Some(KeptDrain { reason, restored_at: node.kept_drain.and_then(|kept| kept.restored_at) })
            }
            DrainOwner::Ours | DrainOwner::Slurm | DrainOwner::Mismatch | DrainOwner::Reboot => {
                node.kept_drain
            }
            DrainOwner::None if view.wiped && matches!(old.drain_owner, DrainOwner::Admin(_)) => None,
            // The agent overwrites nobody's drain.
            DrainOwner::None | DrainOwner::Unhealthy => {
                node.kept_drain.filter(|_| was_cleared_by_suspension(old, view))
            }
        };
        self.persistent_changed |= kept.is_some() || node.kept_drain.is_some();
        node.kept_drain = kept;
    }

    /// Restoring a drain has its own pace, so that it holds up no other command that the node needs.
    pub(super) fn restore_drain(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let (view, Some(kept)) = (node.view, node.kept_drain) else { return };
        let is_admins = matches!(view.drain_owner, DrainOwner::Admin(_));
        let missing = match view.power {
            Power::Unknown => false,
            Power::Off | Power::PoweringDown => !(is_admins && (view.drain || !node.has_instance())),
            // A drain now would requeue or kill the job, so the drain waits until the node is up.
            Power::Requested | Power::PoweringUp if view.busy => false,
            Power::Requested | Power::PoweringUp | Power::On => {
                matches!(view.drain_owner, DrainOwner::None | DrainOwner::Unhealthy)
            }
        };
        if !missing {
            self.keep_drain(id, kept.reason);
        } else if kept.restored_at.is_none_or(|at| self.poll_time(id, at + ASK_AGAIN_AFTER))
            && let Some(fresh) = self.poll_fresh(id)
        {
            self.nodes[id].kept_drain = Some(KeptDrain { restored_at: Some(self.now), ..kept });
            self.note(id, EventKind::DrainRestored, "suspending the node had cleared someone else's drain");
            self.send_command(fresh, Command::RestoreDrain(kept.reason));
        }
    }

    /// Closes a node that is up to new jobs. Returns whether Slurm shows it closed.
    pub(in crate::engine) fn keep_drained(&mut self, id: NodeId, reason: &str) -> bool {
        let node = &self.nodes[id];
        let drained = node.view.drain;
        if !drained && node.kept_drain.is_none() && self.ask(id, Command::Drain(reason.into())) {
            self.note(id, EventKind::Drained, reason);
        }
        drained
    }
}
