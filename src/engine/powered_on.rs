//! A node that is up: notice its registration and its faults, and decide when it goes.

use super::Engine;
use super::action::Command;
use super::breaker::BreakerCause;
use super::event::{Exemption, Mark};
use super::faulty::Condition;
use super::fleet::NodeId;
use super::node::{Loss, Phase, Role};
use super::record::{Note, StopReason, What};
use crate::machines::Capacity;
use crate::time::{Span, Time};

/// A late kill message for the lost VM could otherwise hit the same job on the next one.
const REST_AFTER_LOSS: Span = Span::from_secs(20);
const SUSPENSION_TIMEOUT: Span = Span::from_secs(90);
pub(super) const STUCK_REASON: &str = "Slurm does not suspend it; restart slurmctld to get the node back";
const MAX_RENEWAL_LEAD: Span = Span::from_hours(1);

impl Engine {
    pub(super) fn review_on(&mut self, id: NodeId) {
        if let Some(away) = self.nodes[id].vm.as_ref().and_then(|vm| vm.away) {
            return self.review_away(id, away);
        }
        let view = self.nodes[id].view;
        let failed = self.nodes[id].vm.as_ref().is_some_and(|vm| vm.stop == Some(StopReason::Failed));
        // Neither a view from before its failure is a registration, nor a forced power-down, which passes
        // through "on", either down or still silent.
        if failed && !self.reading_is_fresh {
            self.await_reading(id);
        } else if !(view.down || (view.stopping && view.unresponsive)) {
            self.notice_registration(id);
        }
        self.nodes[id].job = None;
        self.notice_faults(id);
        if view.stopping && !view.busy {
            self.await_suspension(id);
        }
        if self.press_failure(id) {
            return;
        }
        self.watch_first_job(id);
        let node = &mut self.nodes[id];
        let view = node.view;
        if view.stopping {
            node.asked = None;
            return;
        }
        if let Some(vm) = &mut node.vm {
            vm.used |= view.busy;
            // Whatever was asked has been taken back, or never happened.
            let wanted = vm.stop == Some(StopReason::SlotWanted) && !view.busy;
            if !wanted && self.reading_is_fresh && self.read_at > node.view_floor {
                vm.stop = None;
            }
        }
        if self.keep_out_of_service(id)
            || self.close_without_vm(id)
            || self.run_errand(id)
            || self.retire_after_job(id)
            || (!view.busy && self.review_idle(id))
            || self.await_window(id)
        {
            return;
        }
        let node = &self.nodes[id];
        if view.drain && view.mark == Mark::Ours && node.kept_drain.is_none() {
            if self.ask(id, Command::Resume) {
                self.note(id, Note::Resumed, "it is up, so there is no reason to keep it drained");
            }
            return;
        }
        let plain = node.live_vm().is_some_and(|vm| {
            let undisturbed = vm.fact.expires_at.is_none() && vm.fact.maintenance.is_none();
            undisturbed && vm.stop.is_none() && vm.condition == Condition::Proven
        });
        let steady = plain && view.mark == Mark::None && !view.unresponsive && !self.is_single_use(id);
        let node = &mut self.nodes[id];
        node.steady = steady && node.role != Role::Surplus;
        // While the verdict on an idle node is pending, a command that had no effect keeps its pace.
        node.asked = node.asked.filter(|_| node.awaits_reading);
    }

    /// Slurm 22.05 never suspends a node that had a suspended job during a reconfiguration, as it then counts that job
    /// twice. The VM must not be paid for until slurmctld restarts.
    fn await_suspension(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let (down, deadline) = (node.view.down, node.stoppable_since + SUSPENSION_TIMEOUT);
        let has_vm = node.vm.as_ref().is_some_and(|vm| !matches!(vm.phase, Phase::Deleting(_)));
        if !has_vm || self.is_frozen(id) || !self.due(id, deadline) {
        } else if !down && self.nodes[id].failing.is_none() {
            self.fail(id, STUCK_REASON.into(), None);
        } else if down && self.confirmed(id) {
            self.delete(id, StopReason::NotSuspended);
        }
    }

    fn notice_registration(&mut self, id: NodeId) {
        let now = self.now;
        let node = &mut self.nodes[id];
        let Some(vm) = &mut node.vm else { return };
        let since = match vm.phase {
            Phase::Booting { since } => since,
            Phase::Starting | Phase::Outdated => vm.fact.created_at,
            Phase::Ready | Phase::Stopped | Phase::Deleting(_) => return,
        };
        (vm.phase, vm.registered, vm.orphan_since) = (Phase::Ready, true, None);
        // Whatever its failure was for, this VM works.
        node.failing = None;
        let (pool, created_at) = (node.pool, vm.fact.created_at);
        if node.resumed_at > Time::LONG_AGO || node.job.is_some() {
            self.pools[pool].boot_times.add(now - since);
            self.learn_boot(id, since);
            self.record(id, What::Registered { boot: now - since });
        }
        self.count_success(pool, created_at, BreakerCause::NeverRegistered);
    }

    fn notice_faults(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let view = node.view;
        // A node that has restarted stages its data again before it answers.
        let boot_timeout = self.pools[node.pool].config.boot_allowance();
        // The VM may have started again, and brought its node back.
        let unsure = node.vm.as_ref().is_some_and(|vm| vm.phase == Phase::Stopped && !vm.seen_stopped);
        if unsure && !view.down {
            self.nodes[id].failing = None;
            return;
        }
        let at_work = node.lost == Some(Loss::Unwitnessed) && view.busy && !view.unresponsive;
        if node.failing.is_some() || (view.down && view.stopping) || at_work {
            return;
        }
        let gone = node.vm.is_some() && node.live_vm().is_none();
        let reason = if node.lost.is_some() || gone {
            let loss = node.lost;
            self.nodes[id].rest_until = self.now + REST_AFTER_LOSS;
            match loss {
                Some(Loss::Preempted) => "its Spot VM was preempted",
                Some(Loss::Expired) => "its VM reached the end of its run duration",
                Some(Loss::Vanished | Loss::Unwitnessed) | None => "its VM was deleted or stopped",
            }
        } else if self.is_frozen(id) || (view.exemption == Exemption::State && view.mark != Mark::Ours) {
            return;
        } else if view.down && matches!(view.mark, Mark::Slurm | Mark::Ours | Mark::None) {
            "Slurm marked it down; it gets a new VM"
        } else if node.vm.is_none() && node.attempt.is_none() && self.lacks_vm_for_certain(id) {
            "it has no VM"
        } else if view.unresponsive && !view.busy && view.mark == Mark::None {
            if !self.due(id, self.nodes[id].unresponsive_since + boot_timeout) {
                return;
            }
            "slurmd stopped answering"
        } else {
            return;
        };
        if self.confirmed(id) {
            if view.busy && self.nodes[id].lost == Some(Loss::Expired) {
                self.start_company_afresh(id);
            }
            if self.nodes[id].live_vm().is_some() && (view.mark == Mark::Slurm || view.unresponsive) {
                self.mark_faulty(id);
            }
            self.fail(id, reason.into(), None);
        }
    }

    /// The job waited so long for its other nodes that this one expired under it. If it kept those, they
    /// would expire in turn while it waited for this one, for ever.
    fn start_company_afresh(&mut self, id: NodeId) {
        let Some(job) = self.nodes[id].company.take() else { return };
        for &other in &job.nodes {
            let frozen = self.is_frozen(other);
            let node = &mut self.nodes[other];
            if frozen || !node.view.busy || node.company.take_if(|company| company.id == job.id).is_none() {
                continue;
            }
            let waits = node.job_id() == Some(job.id) && node.demand.is_some();
            match &mut node.vm {
                Some(vm) => vm.single_use |= vm.fact.capacity == Capacity::FlexStart,
                None if waits => self.fail(other, "another VM of its job has expired".into(), None),
                None => {}
            }
            self.touch(other);
        }
    }

    /// A controller that has lost its latest state may call a node up whose VM has gone. Until the listings settle
    /// that, no job may land there. Returns whether the node is such a one.
    fn close_without_vm(&mut self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let doubtful = node.vm.is_none() && node.attempt.is_none() && node.last_vm != 0 && !node.view.busy;
        if doubtful {
            self.keep_drained(id, "no VM is known for it");
        }
        doubtful
    }

    /// We never saw this node's VM. While a job runs and slurmd answers, the VM exists, wherever it is.
    fn lacks_vm_for_certain(&mut self, id: NodeId) -> bool {
        let node = &mut self.nodes[id];
        let since = *node.vmless_since.get_or_insert(self.listings);
        self.listings >= since + 2 && (node.view.unresponsive || !node.view.busy)
    }

    pub(super) fn is_single_use(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let exclusive = self.pools[node.pool].exclusive || node.terms.is_some_and(|terms| terms.exclusive);
        node.role != Role::Static && (exclusive || node.vm.as_ref().is_some_and(|vm| vm.single_use))
    }

    /// Closes a node to new jobs if the one that it has is its last. Returns whether that is so.
    pub(super) fn retire_after_job(&mut self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let reason = match node.role {
            _ if !node.view.busy || node.held_until.is_some() => return false,
            Role::Surplus => StopReason::Surplus,
            _ if self.is_single_use(id) => StopReason::SingleUse,
            Role::Static | Role::Dynamic => return false,
        };
        let closed = node.view.stopping || node.kept_drain.is_some();
        if !closed && self.ask(id, Command::Retire(reason.text().into())) {
            self.stop_for(id, reason);
        }
        true
    }

    /// Returns whether the node is going.
    fn review_idle(&mut self, id: NodeId) -> bool {
        if self.is_frozen(id) {
            return false;
        }
        let node = &self.nodes[id];
        let vm = node.vm.as_ref();
        let reserved = vm.and_then(|vm| vm.fact.reservation);
        // A VM that has served, and now seems too small, points to a wrong line. A new VM would fare no better.
        let faulty = node.view.mark == Mark::Slurm
            || (node.view.mark == Mark::Mismatch && vm.is_some_and(|vm| vm.condition.is_faulty()));
        let at_once = match node.role {
            Role::Surplus => Some(StopReason::Surplus),
            _ if faulty && node.view.drain && node.view.exemption != Exemption::State => {
                Some(StopReason::Faulty)
            }
            _ if vm.is_some_and(|vm| vm.stop == Some(StopReason::SlotWanted)) => Some(StopReason::SlotWanted),
            _ if vm.is_some_and(|vm| vm.used) && self.is_single_use(id) => Some(StopReason::SingleUse),
            _ if self.dodges_maintenance(id) => Some(StopReason::Maintenance),
            Role::Static | Role::Dynamic => self.is_expiring(id).then_some(StopReason::Expiring),
        };
        if reserved.is_some() {
            self.look_again();
        }
        let Some(reason) = at_once.or_else(|| self.idle_verdict(id)) else { return false };
        if self.ask(id, Command::PowerDown) {
            self.stop_for(id, reason);
        }
        true
    }

    /// Little fits into the last tenth of a VM's life, so an idle one makes way for a new one.
    fn is_expiring(&mut self, id: NodeId) -> bool {
        let Some(fact) = self.nodes[id].vm.as_ref().map(|vm| vm.fact) else { return false };
        let Some(end) = fact.expires_at.filter(|_| fact.capacity == Capacity::FlexStart) else {
            return false;
        };
        let life = end - fact.started_at.unwrap_or(fact.created_at);
        self.due(id, end - (life / 10).min(MAX_RENEWAL_LEAD))
    }

    fn idle_verdict(&mut self, id: NodeId) -> Option<StopReason> {
        let node = &self.nodes[id];
        let timeout = self.idle_timeout(node.pool);
        let pool = &mut self.pools[node.pool];
        let mut deadline = node.idle_since + timeout;
        match node.vm.as_ref().and_then(|vm| vm.fact.reservation) {
            _ if node.is_standing() || node.view.exemption != Exemption::None => return None,
            Some(reservation) if pool.keeps_idle(reservation) => return None,
            // Its slot is paid for anyway, so VMs that cost money go first.
            Some(_) => deadline = deadline.max(pool.paid_idle_until),
            None => pool.paid_idle_until = pool.paid_idle_until.max(deadline),
        }
        // A short job may have come and gone between two readings; the details tell.
        (self.due(id, deadline) && self.confirmed_in_detail(id)).then_some(StopReason::Idle(timeout))
    }

    pub(super) fn stop_for(&mut self, id: NodeId, reason: StopReason) {
        self.record(id, What::PowerDown(reason));
        if let Some(vm) = &mut self.nodes[id].vm {
            vm.stop = Some(reason);
        }
    }
}
