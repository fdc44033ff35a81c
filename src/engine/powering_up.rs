//! A node that Slurm is waiting for: get it a VM, keep Slurm's timer alive, and watch the boot.

use super::Engine;
use super::action::{Action, Command};
use super::event::{LineFit, Mark};
use super::fleet::NodeId;
use super::node::{Loss, Phase, Role};
use super::powered_off::OLD_LINE_REASON;
use super::record::{Note, StopReason};
use super::review::ASK_AGAIN_AFTER;
use crate::machines::Capacity;
use crate::time::{Span, Time};

/// Time allowed between a request and a running VM, when the timer is renewed or an old VM is found.
const PROVISION_ALLOWANCE: Span = Span::from_mins(5);
const STUCK_STARTING_AFTER: Span = Span::from_mins(30);
/// Slurm compares boot times in whole seconds.
const BOOT_TIME_SLACK: Span = Span::from_secs(1);
/// By then a running VM's kernel has started, so a renewal makes its boot too old for certain.
const KERNEL_STARTED_AFTER: Span = Span::from_secs(4);
const MAX_REPLACEMENTS: u8 = 3;

impl Engine {
    pub(super) fn review_powering_up(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        node.claimed |= node.view.busy && node.job.is_some();
        if node.view.down && !matches!(node.view.mark, Mark::Admin(_)) && node.failing.is_none() {
            self.fail(id, "it was down while powering up".into(), None);
        }
        let node = &self.nodes[id];
        if node.view.mark == Mark::Unhealthy && node.failing.is_none() {
            if node.live_vm().is_some() {
                self.count_failed_boot(id);
            }
            self.fail(id, "it failed its health check at boot".into(), None);
        }
        let frozen = self.is_frozen(id);
        if self.press_failure(id) || !self.absorb_loss(id) || !self.settle_renewal(id) {
            return;
        }
        let unwanted = self.nodes[id].claimed && !self.nodes[id].view.busy && self.is_single_use(id);
        let node = &mut self.nodes[id];
        let Some(vm) = &mut node.vm else { return self.await_vm(id) };
        vm.orphan_since = None;
        match vm.phase {
            Phase::Deleting(_) => self.await_vm(id),
            Phase::Stopped if node.attempt.is_some() => {}
            Phase::Ready | Phase::Stopped | Phase::Outdated if frozen => {
                vm.barred_at = Time::NEVER;
                self.keep_timer_alive(id);
            }
            // Ahead of any reset, which might land after the node had been let go and had registered unasked.
            Phase::Booting { .. } | Phase::Outdated if unwanted => {
                if self.confirmed(id) {
                    self.fail(id, "no job waits for it any more".into(), None);
                }
            }
            // It was away in maintenance.
            Phase::Ready if !vm.registered => self.discard_stopped(id),
            // Slurm has not let go of it, so a job has asked for a reboot. Its data and its capacity stay.
            Phase::Ready if vm.stop.is_none() && !vm.single_use && !self.pools[node.pool].exclusive => {
                if self.confirmed(id) {
                    let vm = self.vm_mut(id);
                    (vm.phase, vm.registered) = (Phase::Outdated, false);
                    self.reset(id);
                }
            }
            Phase::Ready => {
                if self.confirmed(id) {
                    self.delete(id, StopReason::Stale);
                }
            }
            Phase::Stopped => self.discard_stopped(id),
            Phase::Starting => {
                let deadline = vm.fact.created_at + STUCK_STARTING_AFTER;
                if node.attempt.is_none() && self.due(id, deadline) {
                    self.mark_faulty(id);
                    return self.fail(
                        id,
                        format!("its VM did not start within {STUCK_STARTING_AFTER}").into(),
                        None,
                    );
                }
                self.keep_timer_alive(id);
            }
            Phase::Booting { since } => self.watch_boot(id, since),
            Phase::Outdated => self.reset(id),
        }
    }

    /// A VM lost before it registered is replaced behind the node's name. Returns whether to go on.
    fn absorb_loss(&mut self, id: NodeId) -> bool {
        let Some(loss) = self.nodes[id].lost else { return true };
        if !self.confirmed(id) {
            return false;
        }
        let node = &mut self.nodes[id];
        node.lost = None;
        node.replacements += 1;
        if node.replacements > MAX_REPLACEMENTS {
            let fate = if loss == Loss::Preempted { "preempted" } else { "lost" };
            self.fail(
                id,
                format!("{} VMs in a row were {fate} while booting", MAX_REPLACEMENTS + 1).into(),
                None,
            );
            return false;
        }
        true
    }

    /// Notes when a renewal has taken effect. Returns false while a VM's fate hangs on that.
    fn settle_renewal(&mut self, id: NodeId) -> bool {
        let node = &mut self.nodes[id];
        if node.view.renewing {
            node.oldest_boot = Time::NEVER;
        } else if node.oldest_boot == Time::NEVER {
            if self.reading_is_fresh && self.read_at >= node.view_floor {
                (node.oldest_boot, node.asked) = (self.now, None);
            } else {
                self.await_reading(id);
            }
        }
        let node = &self.nodes[id];
        node.oldest_boot != Time::NEVER || node.live_vm().is_none()
    }

    fn await_vm(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let creating = node.attempt.is_some_and(|serial| !self.attempts[&serial].is_queued());
        let cancelled = node.claimed && !node.view.busy && node.role != Role::Static;
        if node.role == Role::Surplus && !creating {
            return self.fail_for_edit(id, "the pool has shrunk, and no longer has this node".into());
        }
        if node.view.line == LineFit::TooLarge && !creating {
            return self.fail_for_edit(id, OLD_LINE_REASON.into());
        }
        // Slurm calls no hook for a job that is cancelled now. A VM that is on its way may as well come.
        if cancelled && !creating {
            if self.confirmed(id) {
                self.fail(id, "no job waits for it any more".into(), None);
            }
            return;
        }
        match node.demand {
            Some(demand) => self.touch_demand(demand),
            None if node.attempt.is_none() && node.vm.is_none() => self.unassigned.push(id),
            None => {}
        }
        self.keep_timer_alive(id);
    }

    /// Restarts Slurm's timer early enough that a VM granted just before still has time to boot.
    fn keep_timer_alive(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        let pool = &self.pools[node.pool];
        let timeout = pool.resume_timeout;
        let slack = (timeout - pool.config.boot_allowance() - PROVISION_ALLOWANCE).max(timeout / 4);
        if node.resumed_at == Time::LONG_AGO {
            // How far the timer has run is unknown. A quick create is not worth racing.
            node.resumed_at = self.now - slack + (slack / 4).min(PROVISION_ALLOWANCE / 5);
        }
        let at = node.resumed_at
            + if node.unproven_renewal.is_some() { ASK_AGAIN_AFTER.min(slack) } else { slack };
        if !node.view.renewing && self.due(id, at) && self.renew(id) {
            self.note(id, Note::Renewed, "restarted Slurm's resume timer, as no VM is running yet");
            self.due(id, self.now + ASK_AGAIN_AFTER.min(slack));
        }
    }

    fn renew(&mut self, id: NodeId) -> bool {
        self.nodes[id].asked = None;
        let sent = self.ask(id, Command::PowerUp);
        if sent {
            let node = &mut self.nodes[id];
            (node.resumed_at, node.oldest_boot) = (self.now, Time::NEVER);
            node.unproven_renewal = Some(self.now);
        }
        sent
    }

    fn watch_boot(&mut self, id: NodeId, since: Time) {
        let outdated = since < self.nodes[id].oldest_boot + BOOT_TIME_SLACK;
        let unfit = if self.is_frozen(id) { None } else { self.reason_to_replace(id, since) };
        if outdated || unfit.is_some() {
            // It may register at any moment. After one more renewal it cannot, so no job can be harmed.
            if self.due(id, since + KERNEL_STARTED_AFTER) && self.renew(id) {
                self.note(id, Note::Renewed, "so that its VM cannot register before it is reset or replaced");
                let vm = self.vm_mut(id);
                (vm.phase, vm.stop) = (Phase::Outdated, unfit);
            }
            return;
        }
        let node = &self.nodes[id];
        if node.attempt.is_none() {
            self.leave_demand(id);
        }
        let timeout = self.pools[self.nodes[id].pool].config.boot_allowance();
        if !self.due(id, since + timeout) {
            self.retire_after_job(id);
        } else if self.confirmed(id) {
            self.count_failed_boot(id);
            self.fail(
                id,
                format!("its VM ran for {timeout}, the time allowed for a boot, and slurmd never registered")
                    .into(),
                None,
            );
        }
    }

    fn reason_to_replace(&mut self, id: NodeId, since: Time) -> Option<StopReason> {
        let node = &self.nodes[id];
        let fact =
            node.vm.as_ref().filter(|_| node.attempt.is_none() && node.replacements < MAX_REPLACEMENTS)?.fact;
        // A reset may still be on its way, and the boot that it causes would be new enough to register.
        if fact.started_at != Some(since) {
            return None;
        }
        let end = fact.expires_at.filter(|_| fact.capacity == Capacity::FlexStart && node.view.busy);
        if end
            .zip(node.terms)
            .is_some_and(|(end, terms)| !super::ladder::fits(terms.limit, end - since, Span::ZERO))
        {
            return Some(StopReason::TooShortLived);
        }
        let delicate = node.view.busy && node.terms.is_some_and(|terms| !terms.requeueable);
        if delicate && fact.capacity == Capacity::Spot && self.pools[node.pool].guards_spot() {
            return Some(StopReason::Preemptible);
        }
        self.is_straggler(id, since).then_some(StopReason::Straggler)
    }

    /// Whether Slurm has shown a sign of the last renewal. If not, it is sent again.
    fn prove_renewal(&mut self, id: NodeId) -> bool {
        let Some(sent) = self.nodes[id].unproven_renewal else { return true };
        if self.due(id, sent + ASK_AGAIN_AFTER) && self.renew(id) {
            self.note(id, Note::Renewed, "Slurm showed no sign of the last renewal");
        }
        false
    }

    /// Host maintenance may have started the VM again since we looked. After a renewal that boot cannot
    /// register, so no job starts on a VM that is being deleted.
    fn discard_stopped(&mut self, id: NodeId) {
        let resumed_at = self.nodes[id].resumed_at;
        if self.vm_mut(id).barred_at != resumed_at {
            if !self.renew(id) {
                return;
            }
            self.note(id, Note::Renewed, "so that its stopped VM cannot register, should it start again");
        } else if self.prove_renewal(id) && self.nodes[id].oldest_boot != Time::NEVER && self.confirmed(id) {
            return self.delete(id, StopReason::Stopped);
        }
        self.vm_mut(id).barred_at = self.nodes[id].resumed_at;
    }

    /// Resets an outdated VM, or deletes one that is to be replaced.
    fn reset(&mut self, id: NodeId) {
        if self.prove_renewal(id) && self.confirmed(id) {
            let now = self.now;
            self.nodes[id].oldest_boot = Time::LONG_AGO;
            if let Some(
                reason @ (StopReason::Straggler | StopReason::TooShortLived | StopReason::Preemptible),
            ) = self.vm_mut(id).stop
            {
                self.nodes[id].replacements += 1;
                return self.delete(id, reason);
            }
            let vm = self.vm_mut(id);
            (vm.phase, vm.stop) = (Phase::Booting { since: now }, None);
            let target = vm.fact.target();
            self.note(id, Note::Reset, "Slurm refuses a VM that booted before its latest resume request");
            self.out.others.push(Action::Reset(target));
            self.touch(id);
        }
    }
}
