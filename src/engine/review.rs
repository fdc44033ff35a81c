//! Brings what was touched in line with what is known, and is the only way to ask Slurm for anything.

use std::mem::{discriminant, take};
use std::sync::Arc;

use super::action::{Command, Premise};
use super::event::{Mark, Power};
use super::fleet::NodeId;
use super::record::{Note, StopReason, What};
use super::{Engine, Timer};
use crate::time::{Span, Time};

/// How long a command may take to show in Slurm before it is sent again.
pub(super) const ASK_AGAIN_AFTER: Span = Span::from_secs(10);

impl Engine {
    pub(super) fn review_all(&mut self) {
        loop {
            if let Some(pool) = self.dirty_pools.pop() {
                self.review_pool(pool);
            } else if !self.dirty_nodes.is_empty() {
                let mut batch = take(&mut self.dirty_nodes);
                batch.sort_unstable();
                for id in batch.drain(..) {
                    self.nodes[id].dirty = false;
                    self.review(id);
                }
                if self.dirty_nodes.is_empty() {
                    self.dirty_nodes = batch;
                }
            } else if let Some(pool) = self.dirty_upkeep.pop() {
                self.review_upkeep(pool);
            } else if !self.unassigned.is_empty() {
                self.form_demands();
            } else if let Some(demand) = self.dirty_demands.pop_front() {
                self.advance(demand);
            } else {
                return;
            }
        }
    }

    fn review(&mut self, id: NodeId) {
        self.nodes[id].steady = false;
        self.expire_hold(id);
        self.retry_deletion(id);
        let node = &self.nodes[id];
        let (view, pool) = (node.view, node.pool);
        if view.power != Power::On && node.vm.as_ref().is_some_and(|vm| vm.away.is_some()) {
            self.abandon_absence(id);
        }
        self.settle_errand(id);
        if self.pools[pool].upkeep.active {
            self.touch_upkeep(pool);
        }
        // Until the next reading says which of two VMs is in use, nothing is known of the node.
        if self.has_undecided_duplicate(id) {
            return;
        }
        // A controller that has lost its latest state may call a node off or booting while a job runs on it.
        if (view.rebooting || view.started_job) && self.nodes[id].live_vm().is_some() {
            return;
        }
        if view.power != Power::PoweringUp {
            self.leave_demand(id);
        }
        if !matches!(view.power, Power::PoweringUp | Power::Requested) {
            self.forget_claim(id);
        }
        self.restore_drain(id);
        match view.power {
            Power::Unknown | Power::Off | Power::PoweringDown => self.review_off(id),
            Power::Requested => {}
            Power::PoweringUp => self.review_powering_up(id),
            Power::On => self.review_on(id),
        }
    }

    /// Has its own pace, so that it holds up nothing else that the node needs.
    fn restore_drain(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let (view, Some(note)) = (node.view, node.kept_drain) else { return };
        let missing = match view.power {
            Power::Unknown => false,
            Power::Off | Power::PoweringDown => {
                let in_place = view.drain && matches!(view.mark, Mark::Admin(_));
                !in_place && (!view.down || node.vm.is_some() || !matches!(view.mark, Mark::Admin(_)))
            }
            // A drain now would requeue or kill the job, so it waits until the node is up.
            Power::Requested | Power::PoweringUp if view.busy => false,
            Power::Requested | Power::PoweringUp | Power::On => {
                matches!(view.mark, Mark::None | Mark::Unhealthy)
            }
        };
        if !missing {
            self.nodes[id].restored_at = Time::LONG_AGO;
        } else if self.due(id, node.restored_at + ASK_AGAIN_AFTER) && self.confirmed(id) {
            self.nodes[id].restored_at = self.now;
            self.note(id, Note::DrainRestored, "suspending the node had cleared someone else's drain");
            self.command(id, Command::RestoreDrain(note));
        }
    }

    fn forget_claim(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        if take(&mut node.claimed)
            && let Some(vm) = &mut node.vm
        {
            vm.used = true;
            vm.single_use |= node.terms.is_some_and(|terms| terms.exclusive);
        }
        node.terms = None;
        // The record of its registration names the job.
        if node.view.power != Power::On {
            node.job = None;
        }
    }

    pub(super) fn touch(&mut self, id: NodeId) {
        if !std::mem::replace(&mut self.nodes[id].dirty, true) {
            self.dirty_nodes.push(id);
        }
    }

    /// Whether `at` has come. If not, the node is reviewed when it does.
    pub(super) fn due(&mut self, id: NodeId, at: Time) -> bool {
        if at > self.now && at < self.nodes[id].wake_at {
            self.nodes[id].wake_at = at;
            self.set_timer(at, Timer::Node(id));
        }
        at <= self.now
    }

    /// Whether this step's reading shows the node as it is. If not, the node is reviewed after the next.
    pub(super) fn confirmed(&mut self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        // A command of this very step has made the reading old, whatever the clock says.
        let fresh = self.reading_is_fresh && self.read_at >= node.view_floor && !node.awaits_reading;
        if !fresh {
            self.await_reading(id);
            self.out.read_slurm = true;
        }
        fresh
    }

    /// Like [`Self::confirmed`], for a reading with the node's details.
    pub(super) fn confirmed_in_detail(&mut self, id: NodeId) -> bool {
        if self.confirmed(id) && self.nodes[id].detailed_at == self.read_at {
            return true;
        }
        self.await_reading(id);
        self.out.details.push(id);
        self.out.read_slurm = true;
        false
    }

    pub(super) fn await_reading(&mut self, id: NodeId) {
        if !std::mem::replace(&mut self.nodes[id].awaits_reading, true) {
            self.awaiting_reading.push(id);
        }
    }

    /// Sends a command, unless it was only just sent or the node's state is not confirmed.
    /// Returns true the first time that it goes out, which is when the caller records why.
    pub(super) fn ask(&mut self, id: NodeId, command: Command) -> bool {
        let kind = discriminant(&command);
        let repeated = self.nodes[id].asked.filter(|(asked, _)| *asked == kind);
        if repeated.is_some_and(|(_, at)| !self.due(id, at + ASK_AGAIN_AFTER)) || !self.confirmed(id) {
            return false;
        }
        self.nodes[id].asked = Some((kind, self.now));
        self.command(id, command);
        repeated.is_none()
    }

    fn command(&mut self, id: NodeId, command: Command) {
        let node = &mut self.nodes[id];
        node.view_floor = self.now;
        let up = node.view.power == Power::On;
        let premise = match command {
            Command::Drain(_) | Command::RestoreDrain(_) | Command::PowerDown if !up => Premise::NoJob,
            Command::Fail { .. } if !node.view.busy => Premise::NoJob,
            Command::Fail { .. } if !up && !node.view.started_job => Premise::Waiting(node.job_id()),
            _ => Premise::Always,
        };
        self.out.command(command, id, premise);
        // The reading that follows shows whether it worked.
        self.await_reading(id);
    }

    /// Marks a node to be failed, with its VM if it has one.
    pub(super) fn fail(&mut self, id: NodeId, reason: Arc<str>, not_before: Option<Time>) {
        self.leave_demand(id);
        self.nodes[id].failing.get_or_insert(Command::Fail { reason, not_before, rescue: false });
        self.touch(id);
    }

    /// An edit of the policy has left the node unable to get a VM, which should cost its job no more than time.
    pub(super) fn fail_for_edit(&mut self, id: NodeId, reason: Arc<str>) {
        self.leave_demand(id);
        self.nodes[id].failing.get_or_insert(Command::Fail { reason, not_before: None, rescue: true });
        self.touch(id);
    }

    /// A new job has taken a node that was to be failed. Whatever still speaks against the node is found again.
    pub(super) fn call_off_failure(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        if !node.view.down && node.failing.take().is_some() && node.asked.take().is_some() {
            self.note(id, Note::Resumed, "a new job has taken it, so it is not failed after all");
        }
    }

    /// Carries out a failure that is due. Returns whether there is one.
    pub(super) fn press_failure(&mut self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let Some(command @ Command::Fail { reason, .. }) = &node.failing else { return false };
        let (command, reason) = (command.clone(), reason.clone());
        if !(node.view.down && node.view.stopping) && self.ask(id, command) {
            self.note(id, Note::Failed, reason);
            if let Some(vm) = &mut self.nodes[id].vm {
                (vm.stop, vm.seen_stopped) = (Some(StopReason::Failed), false);
            }
        }
        true
    }

    pub(super) fn record(&mut self, id: NodeId, what: What) {
        let node = &self.nodes[id];
        self.out.record_node(node.pool, id, node.job_id(), what);
    }

    pub(super) fn note(&mut self, id: NodeId, note: Note, text: impl Into<Arc<str>>) {
        self.record(id, What::Note(note, text.into()));
    }
}
