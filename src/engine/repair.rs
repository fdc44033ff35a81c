//! Nodes that fail their health check: each is replaced, unless so many fail that the fault is not theirs.

use super::Engine;
use super::action::{Action, Command};
use super::event::Power;
use super::fleet::{NodeId, PoolId};
use super::record::{Note, StopReason};
use super::upkeep::{Errand, Tally};
use crate::machines::Capacity;
use crate::time::{Span, Time};

/// For so long a repair counts towards the alarm.
const REMEMBERED_FOR: Span = Span::from_hours(1);
/// A percentage of a small pool would raise the alarm for one bad host.
const FEWEST_FOR_ALARM: u32 = 3;

impl Engine {
    pub(super) fn plan_repairs(&mut self, pool: PoolId, tally: &mut Tally) {
        let (now, config) = (self.now, self.pools[pool].config.clone());
        let waits = |id: &NodeId| {
            let node = &self.nodes[*id];
            node.is_sick() && node.errand.is_none() && node.live_vm().is_some_and(|vm| vm.away.is_none())
        };
        let sick: Vec<NodeId> = self.fleet.nodes_of(pool).filter(|_| tally.sick > 0).filter(waits).collect();
        let unexcused = sick.iter().filter(|id| self.nodes[**id].sick_since > Time::LONG_AGO).count();
        let state = &mut self.pools[pool].upkeep;
        state.repairs.retain(|at| *at + REMEMBERED_FOR > now);
        let failures = (unexcused + state.repairs.len()) as u32;
        // It lasts while any of them is sick, as a shared cause does not let go of all at once.
        let alarm = unexcused > 0
            && (state.alarm || failures >= config.upkeep.alarm_at.of(tally.in_use, FEWEST_FOR_ALARM));
        if !std::mem::replace(&mut state.alarm, alarm) && alarm {
            let text = format!(
                "{failures} health checks failed within {REMEMBERED_FOR}, so no node is replaced; mend the \
                 cause, or run `ebbtide breaker reset {}` to replace them",
                config.name
            );
            self.record_for(pool, &sick, super::What::Note(Note::HealthAlarm, text.into()));
        }
        if alarm {
            return;
        }
        let limit = config.upkeep.max_unavailable.of(tally.in_use, 1);
        for id in sick {
            // If the cause is shared, the others report it meanwhile.
            let since = self.nodes[id].sick_since;
            let ripe = self.upkeep_due(pool, since + self.policy.retry_after(1));
            if ripe && tally.out < limit && !self.is_frozen(id) && self.nodes[id].kept_drain.is_none() {
                let vm = self.vm_mut(id).fact.id;
                self.nodes[id].errand =
                    Some(Errand::Replace { vm, reason: StopReason::Unhealthy, canary: false });
                self.pools[pool].upkeep.repairs.extend((since > Time::LONG_AGO).then_some(now));
                (tally.out, tally.sick) = (tally.out + 1, tally.sick - 1);
                self.touch(id);
            }
        }
    }

    /// The agent has just drained the node.
    pub(super) fn notice_sickness(&mut self, id: NodeId) {
        self.nodes[id].sick_since = self.now;
        // A boot that fails its check is counted when its node is failed.
        if self.nodes[id].view.power == Power::On {
            self.mark_faulty(id);
        }
        self.note(id, Note::Unhealthy, "it failed its health check; its reason in Slurm says how");
        self.blame_rollout(id, "failed its health check");
        self.touch_upkeep(self.nodes[id].pool);
    }

    /// An operator wants the nodes that are sick now replaced, however many they are.
    pub(super) fn excuse_sickness(&mut self, pool: PoolId) {
        for id in self.fleet.nodes_of(pool) {
            self.nodes[id].sick_since = Time::LONG_AGO;
        }
        self.pools[pool].upkeep.repairs.clear();
        self.touch_upkeep(pool);
    }

    pub(super) fn repair(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let Some(vm) = node.live_vm().filter(|_| !node.view.busy) else { return };
        // A new VM in the same reservation might get the same host.
        let reports = self.pools[node.pool].config.upkeep.report_faulty
            && vm.fact.capacity == Capacity::Reservation
            && !vm.reported;
        let target = vm.fact.target();
        if !reports {
            if self.ask(id, Command::PowerDown) {
                self.stop_for(id, StopReason::Unhealthy);
            }
        } else if self.confirmed(id) {
            self.note(id, Note::HostReported, "its host is reported as faulty, and it moves to another");
            self.out.others.push(Action::ReportFaulty(target));
            self.vm_mut(id).reported = true;
            self.nodes[id].errand = None;
            self.send_away(id);
        }
    }
}
