//! The only way to ask Slurm for anything, and the [`Fresh`] reading without which nothing harmful is done.

use std::mem::{Discriminant, discriminant, replace};
use std::sync::Arc;

use crate::engine::Engine;
use crate::engine::action::{Command, Premise};
use crate::engine::event::{Detail, Power};
use crate::engine::fleet::NodeId;
use crate::engine::record::{EventKind, RecordKind, StopReason};
use crate::time::{Span, Time};

/// How long a command may take to show in Slurm before it is sent again.
pub(in crate::engine) const ASK_AGAIN_AFTER: Span = Span::from_secs(10);

/// Proof that this step's reading shows a node as it is. Only this file can make one.
#[derive(Debug)]
pub(in crate::engine) struct Fresh(NodeId);

impl Fresh {
    pub fn node(&self) -> NodeId {
        self.0
    }
}

#[derive(Debug, Default)]
pub(in crate::engine) struct Commands {
    /// The command that Slurm has yet to show, and when it was last sent.
    pub pending: Option<(Discriminant<Command>, Time)>,
    /// A `Command::Fail`, which is sent until Slurm shows it.
    pub failure: Option<Command>,
    /// How often we have asked to suspend it, to clear NOT_RESPONDING.
    pub clearing_suspensions: u8,
    /// We have failed it, and have not reopened it since.
    pub was_downed: bool,
}

impl Commands {
    pub fn has_sent_failure_by(&self, time: Time) -> bool {
        let failure = self.failure.as_ref().map(discriminant);
        self.pending.is_some_and(|(command, sent_at)| Some(command) == failure && sent_at <= time)
    }
}

impl Engine {
    /// Whether this step brought a reading that is later than all that we have asked or heard of the node.
    pub(super) fn has_fresh_view(&self, id: NodeId) -> bool {
        let seen = &self.nodes[id].seen;
        self.reading_is_fresh && self.read_at >= Some(seen.view_floor.max(seen.hook_at))
    }

    /// If this step has no fresh reading of the node, asks for one, after which the node is reconciled.
    pub(in crate::engine) fn poll_fresh(&mut self, id: NodeId) -> Option<Fresh> {
        // A command of this very step has made the reading old, whatever the clock says.
        if self.has_fresh_view(id) && !self.nodes[id].schedule.awaits_reading {
            return Some(Fresh(id));
        }
        self.await_reading(id);
        self.out.read_slurm = true;
        None
    }

    /// Like [`Self::poll_fresh`], for a reading with the node's details.
    pub(in crate::engine) fn poll_detail(&mut self, id: NodeId) -> Option<(Fresh, Detail)> {
        let detail = self.nodes[id].seen.detail.filter(|(at, _)| Some(*at) == self.read_at);
        if let Some((fresh, (_, detail))) = self.poll_fresh(id).zip(detail) {
            return Some((fresh, detail));
        }
        self.await_reading(id);
        self.out.details.push(id);
        self.out.read_slurm = true;
        None
    }

    /// The node is reconciled after the next reading, whenever that comes.
    pub(in crate::engine) fn await_reading(&mut self, id: NodeId) {
        if !replace(&mut self.nodes[id].schedule.awaits_reading, true) {
            self.dirty.after_reading.push(id);
        }
    }

    /// Sends a command, unless it was only just sent or there is no fresh reading.
    /// Returns true the first time that it goes out, which is when the caller records why.
    pub(in crate::engine) fn ask(&mut self, id: NodeId, command: Command) -> bool {
        let kind = discriminant(&command);
        let repeated = self.nodes[id].commands.pending.filter(|(pending, _)| *pending == kind);
        if repeated.is_some_and(|(_, at)| !self.poll_time(id, at + ASK_AGAIN_AFTER)) {
            return false;
        }
        let Some(fresh) = self.poll_fresh(id) else { return false };
        self.nodes[id].commands.pending = Some((kind, self.now));
        self.send_command(fresh, command);
        repeated.is_none()
    }

    pub(super) fn send_command(&mut self, fresh: Fresh, command: Command) {
        let id = fresh.node();
        let node = &mut self.nodes[id];
        node.seen.view_floor = self.now;
        match command {
            Command::Fail { .. } => node.commands.was_downed = true,
            Command::Reopen | Command::PowerUp => node.commands.was_downed = false,
            _ => {}
        }
        let up = node.view.power == Power::On;
        let premise = match command {
            Command::Drain(_) | Command::RestoreDrain(_) | Command::PowerDown if !up => Premise::NoJob,
            Command::Fail { .. } if !node.view.busy => Premise::NoJob,
            Command::Fail { .. } if !up && !node.view.started_job => Premise::Waiting(node.waiting_job()),
            _ => Premise::Always,
        };
        self.out.command(fresh, command, premise);
        // The reading that follows shows whether the command worked.
        self.await_reading(id);
    }

    /// Asks Slurm to let go of a node that is up. Its instance is then deleted for this reason.
    pub(in crate::engine) fn stop_node(&mut self, id: NodeId, command: Command, reason: StopReason) {
        if self.ask(id, command) {
            self.record(id, RecordKind::PowerDown(reason));
            self.instance_mut(id).into_iter().for_each(|instance| instance.stop_reason = Some(reason));
            self.reserve_if_withdrawn(id);
        }
    }

    /// Marks a node to be failed, with its instance if it has one. Its job may start again at `not_before`.
    pub(in crate::engine) fn fail(
        &mut self,
        id: NodeId,
        reason: impl Into<Arc<str>>,
        not_before: Option<Time>,
    ) {
        let reason = reason.into();
        self.plan_failure(
            id,
            Command::Fail { reason, not_before, rescue: false, unwanted: false, for_job: false },
        );
    }

    /// An edit of the policy has left the node unable to get an instance, which should cost its job only time.
    pub(super) fn fail_for_edit(&mut self, id: NodeId, reason: &str) {
        let reason = reason.into();
        self.plan_failure(
            id,
            Command::Fail { reason, not_before: None, rescue: true, unwanted: false, for_job: false },
        );
    }

    /// Ends the power-up of a node whose job has gone, once a fresh reading shows that. This is no failure.
    pub(super) fn cancel_start(&mut self, id: NodeId) {
        if self.poll_fresh(id).is_some() {
            let reason = "not needed: no job waits for it any more".into();
            self.plan_failure(
                id,
                Command::Fail { reason, not_before: None, rescue: false, unwanted: true, for_job: false },
            );
        }
    }

    /// The node's failure should cost its job only time.
    pub(in crate::engine) fn rescue_job(&mut self, id: NodeId) {
        if let Some(Command::Fail { rescue, .. }) = &mut self.nodes[id].commands.failure {
            *rescue = true;
        }
    }

    pub(in crate::engine) fn plan_failure(&mut self, id: NodeId, failure: Command) {
        self.leave_demand(id);
        self.nodes[id].commands.failure.get_or_insert(failure);
        self.mark_dirty(id);
    }

    /// A new job has taken a node that was to be failed. Whatever still speaks against the node is found again.
    pub(in crate::engine) fn call_off_failure(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        if !node.view.down && node.commands.failure.take().is_some() && node.commands.pending.take().is_some()
        {
            self.note(id, EventKind::Resumed, "a new job has taken it, so it is not failed after all");
        }
    }

    /// Sends the node's failure, if that is due. Returns whether the node has one.
    pub(super) fn send_failure(&mut self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let Some(command @ Command::Fail { reason, unwanted, .. }) = &node.commands.failure else {
            return false;
        };
        let (kind, stop_reason) = match unwanted {
            true => (EventKind::Cancelled, StopReason::Cancelled),
            false => (EventKind::Failed, StopReason::Failed),
        };
        let (command, reason) = (command.clone(), reason.clone());
        if !(node.view.down && node.view.stopping) && self.ask(id, command) {
            self.note(id, kind, reason);
            self.instance_mut(id).into_iter().for_each(|instance| instance.stop_reason = Some(stop_reason));
        }
        true
    }
}
