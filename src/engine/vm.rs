//! A VM's arrival, deletion and departure, with all that is counted per VM: slots, zones, addresses, expiry.

use super::Engine;
use super::action::{Action, Fence, Purpose};
use super::event::VmFact;
use super::faulty::Condition;
use super::fleet::{NodeId, ZoneId};
use super::node::{Deletion, Loss, Phase, Role, Vm};
use super::record::{Note, StopReason, What};
use crate::cloud::{Failure, VmStatus};
use crate::machines::Capacity;
use crate::time::{Span, Time};

/// Jobs end this long before their VM does, so that Slurm can clean up.
const EXPIRY_MARGIN: Span = Span::from_secs(30);
const FENCE_LENGTH: Span = Span::from_hours(1);

/// The pause before a delete is sent again. It is retried until it is confirmed.
pub(super) fn delete_pause(failures: u32) -> Span {
    (Span::from_secs(2) * (1 << failures.min(8))).min(Span::from_mins(5))
}

impl Engine {
    pub(super) fn vm_mut(&mut self, id: NodeId) -> &mut Vm {
        self.nodes[id].vm.as_mut().expect("the caller saw a VM")
    }

    /// Gives a node that has no VM this one. `fresh` says that no job has run on it yet.
    pub(super) fn attach(&mut self, fact: VmFact, fresh: bool) {
        let id = fact.node;
        let node = &mut self.nodes[id];
        let pool = &mut self.pools[node.pool];
        // Slurm puts any job on any warm VM, however ill it suits that job.
        let home = pool.home_zone().filter(|_| pool.many_zones && fresh && !pool.config.best_effort);
        let astray =
            home.is_some() && pool.anchors.get(usize::from(fact.zone.0)).is_none_or(|count| *count == 0);
        let risky = fact.capacity == Capacity::Spot && pool.config.mixes_spot();
        let single_use = (astray || risky) && !pool.config.reuse && node.role != Role::Static;
        if !single_use {
            pool.anchors.resize(pool.anchors.len().max(usize::from(fact.zone.0) + 1), 0);
            pool.anchors[usize::from(fact.zone.0)] += 1;
        }
        (node.lost, node.vmless_since) = (None, None);
        node.vm = Some(Vm {
            fact: VmFact { address: None, expires_at: None, maintenance: None, ..fact },
            phase: Phase::Starting,
            registered: false,
            seen_stopped: false,
            barred_at: Time::NEVER,
            single_use,
            used: !fresh,
            anchors: !single_use,
            stop: None,
            condition: if fresh { Condition::Untried } else { Condition::Proven },
            reshaped: false,
            orphan_since: None,
            known_since: self.now,
            listed: self.listings,
            away: None,
            last_absence: None,
            urge: None,
            refused: false,
            reported: false,
        });
        if let Some(reservation) = fact.reservation {
            self.reservations[reservation].members.insert(id);
        }
        if let Some(placement) = fact.placement {
            self.placements.join(placement, node.pool, fact.zone, fact.capacity, 1);
        }
        if self.pools[self.nodes[id].pool].config.upkeep.max_age.is_some() {
            self.touch_upkeep(self.nodes[id].pool);
        }
        self.recall_vm(id);
        self.update(fact);
        self.touch(id);
    }

    /// Takes in news of the VM that the node already has.
    pub(super) fn update(&mut self, fact: VmFact) {
        let (id, now) = (fact.node, self.now);
        if self.may_be_over(fact) || self.predates_return(fact) {
            return;
        }
        let leaving = matches!(self.vm_mut(id).phase, Phase::Stopped | Phase::Deleting(_));
        let away = !leaving && self.follow_notice(fact);
        let vm = self.vm_mut(id);
        match (fact.status, vm.phase) {
            (_, Phase::Deleting(_)) => return,
            _ if away => {}
            (VmStatus::Stopped, _) => {
                self.notice_loss(id);
                let vm = self.vm_mut(id);
                (vm.phase, vm.seen_stopped) = (Phase::Stopped, true);
                vm.fact.started_at = vm.fact.started_at.max(fact.started_at);
                return self.withdraw_vm(id);
            }
            (VmStatus::Running, Phase::Stopped) if fact.started_at > vm.fact.started_at => {
                let since = fact.started_at.unwrap_or(now).min(now);
                (vm.phase, vm.registered, vm.fact.started_at) =
                    (Phase::Booting { since }, false, Some(since));
                self.nodes[id].lost = None;
                self.touch(id);
            }
            (_, Phase::Stopped) => return,
            (VmStatus::Running, Phase::Starting) => {
                // The cloud's clock is not ours.
                vm.fact.started_at = Some(fact.started_at.unwrap_or(now).min(now));
                vm.phase = Phase::Booting { since: vm.fact.started_at.unwrap_or(now) };
                self.touch(id);
            }
            _ => {}
        }
        let vm = self.vm_mut(id);
        vm.fact.machine_type = vm.fact.machine_type.or(fact.machine_type);
        if let Some(end) = fact.expires_at.filter(|_| vm.fact.expires_at.is_none()) {
            vm.fact.expires_at = Some(end);
            self.expiries.entry(fence_start(end)).or_default().insert(id);
            self.fences_changed = true;
            self.touch(id);
        }
        if let Some(address) = fact.address.filter(|address| self.vm_mut(id).fact.address != Some(*address)) {
            self.give_address(id, address);
        }
    }

    /// The VM will run no more jobs, though it may exist for a while yet. Safe to repeat.
    pub(super) fn withdraw_vm(&mut self, id: NodeId) {
        self.take_address(id, true);
        if self.vm_mut(id).fact.maintenance.take().is_some() {
            self.set_window(id, None);
        }
        let node = &mut self.nodes[id];
        let Some(vm) = &mut node.vm else { return };
        if std::mem::take(&mut vm.anchors) {
            self.pools[node.pool].anchors[usize::from(vm.fact.zone.0)] -= 1;
        }
        if let Some(start) = vm.fact.expires_at.take().map(fence_start) {
            if self.expiries.get_mut(&start).is_some_and(|nodes| nodes.remove(&id) && nodes.is_empty()) {
                self.expiries.remove(&start);
            }
            self.fences_changed = true;
        }
        self.touch(id);
    }

    /// The VM has stopped or vanished, and not at our request.
    pub(super) fn notice_loss(&mut self, id: NodeId) {
        let Some(vm) = self.nodes[id].live_vm() else { return };
        let (loss, text) = match vm.fact.capacity {
            _ if vm.fact.expires_at.is_some_and(|end| fence_start(end) <= self.now) => {
                (Loss::Expired, "the VM reached the end of its run duration")
            }
            Capacity::Spot => (Loss::Preempted, "the Spot VM was preempted"),
            _ if vm.used && vm.phase == Phase::Starting => (Loss::Unwitnessed, "the VM was found stopped"),
            _ => (Loss::Vanished, "the VM was deleted or stopped, and not by ebbtide"),
        };
        if loss == Loss::Vanished && matches!(vm.phase, Phase::Booting { .. }) && self.nodes[id].claimed {
            self.count_failed_boot(id);
        }
        self.nodes[id].lost = Some(loss);
        self.note(id, Note::Lost, text);
    }

    /// The VM no longer exists.
    pub(super) fn detach(&mut self, id: NodeId) {
        self.withdraw_vm(id);
        let node = &mut self.nodes[id];
        let Some(vm) = node.vm.take() else { return };
        (node.last_vm, node.listing_floor) = (vm.fact.id, self.now);
        self.touch_spares(id);
        self.learn_gone(id);
        if let Some(reservation) = vm.fact.reservation {
            self.reservations[reservation].members.remove(&id);
            self.return_slots(reservation, 1);
        }
        self.leave_placement(vm.fact.placement, 1, vm.fact.capacity);
    }

    pub(super) fn delete(&mut self, id: NodeId, reason: StopReason) {
        self.record(id, What::Delete(reason));
        self.learn_deleting(id);
        let vm = self.vm_mut(id);
        vm.registered &= vm.phase != Phase::Stopped;
        vm.phase = Phase::Deleting(Deletion { retry_at: None, failures: 0 });
        let target = vm.fact.target();
        if vm.condition.is_faulty() || reason == StopReason::Straggler {
            self.out.others.push(Action::ReadConsole(target));
        }
        self.out.deletes.push(target);
        self.withdraw_vm(id);
    }

    /// Only this ends a deletion: while a delete by name is in flight, the name must not be used again.
    pub(super) fn take_deletion(&mut self, id: NodeId, zone: ZoneId, failure: Option<Failure>) {
        if self.take_duplicate_deletion(id, zone, failure.is_none()) {
            return;
        }
        let Some(Vm { phase: Phase::Deleting(deletion), .. }) = &mut self.nodes[id].vm else { return };
        match failure {
            None => {
                self.record(id, What::Deleted);
                self.detach(id);
            }
            Some(failure) => {
                let pause = delete_pause(deletion.failures);
                *deletion = Deletion { retry_at: Some(self.now + pause), failures: deletion.failures + 1 };
                self.note(id, Note::DeleteFailed, format!("{}; next try in {pause}", failure.message));
                self.touch(id);
            }
        }
    }

    pub(super) fn retry_deletion(&mut self, id: NodeId) {
        let Some(Vm { phase: Phase::Deleting(Deletion { retry_at: Some(at), failures }), fact, .. }) =
            self.nodes[id].vm
        else {
            return;
        };
        if self.paused_since.is_none() && self.due(id, at) {
            self.vm_mut(id).phase = Phase::Deleting(Deletion { retry_at: None, failures });
            self.out.deletes.push(fact.target());
        }
    }

    pub(super) fn publish_fences(&mut self) {
        if std::mem::take(&mut self.fences_changed) {
            let fences = self.expiries.iter().map(|(&from, nodes)| Fence {
                purpose: Purpose::Expiry,
                from,
                until: from + FENCE_LENGTH,
                nodes: nodes.iter().copied().collect(),
            });
            let fences = fences.chain(self.maintenance_fences()).collect();
            self.out.others.push(Action::Fences(fences));
        }
    }
}

/// Rounded down, so that VMs granted together share one Slurm reservation.
fn fence_start(expiry: Time) -> Time {
    Time::from_secs((expiry - EXPIRY_MARGIN).secs() / 10 * 10)
}
