//! Nodes that fail their health check: each is replaced, unless so many fail that the fault is not theirs.

use super::{Disruption, DisruptionCount};
use crate::engine::Engine;
use crate::engine::action::Command;
use crate::engine::event::Power;
use crate::engine::fleet::{NodeId, PoolId};
use crate::engine::record::{EventKind, StopReason};
use crate::provider::Verb;
use crate::time::{Span, Time};

/// For so long a repair counts towards the alarm.
const REMEMBERED_FOR: Span = Span::from_hours(1);
/// A percentage of a small pool would raise the alarm for one bad host.
const FEWEST_FOR_ALARM: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Repair {
    /// The node failed its check then, and counts towards its pool's health alarm.
    Proposed { since: Time },
    /// An operator wants the node replaced, however many others have failed.
    Approved,
}

impl Engine {
    fn proposed_repair(&self, id: NodeId) -> Option<Time> {
        if let Some(Repair::Proposed { since }) = self.nodes[id].repair { Some(since) } else { None }
    }

    pub(in crate::engine) fn plan_repairs(&mut self, pool: PoolId, count: &mut DisruptionCount) {
        let (now, config) = (self.now, self.pools[pool].config.clone());
        let waits = |id: &NodeId| {
            let node = &self.nodes[*id];
            node.is_unhealthy()
                && node.disruption.is_none()
                && node.stage.live_instance().is_some()
                && node.stage.maintenance().is_none()
        };
        let unhealthy: Vec<NodeId> =
            self.fleet.nodes_of(pool).filter(|_| count.unhealthy > 0).filter(waits).collect();
        let unapproved = unhealthy.iter().filter(|id| self.proposed_repair(**id).is_some()).count();
        let state = &mut self.pools[pool].disruptions;
        state.repairs.retain(|at| *at + REMEMBERED_FOR > now);
        let failures = (unapproved + state.repairs.len()) as u32;
        // It lasts while any of them is unhealthy, as a shared cause does not let go of all at once.
        let alarm = unapproved > 0
            && (state.health_alarm || failures >= config.upkeep.alarm_at.of(count.in_use, FEWEST_FOR_ALARM));
        if !std::mem::replace(&mut state.health_alarm, alarm) && alarm {
            let text = format!(
                "{failures} health checks failed within {REMEMBERED_FOR}, so no node is replaced; fix the \
                 cause, or run `ebbtide breaker reset {}` to replace them",
                config.name
            );
            self.note_for(pool, &unhealthy, EventKind::HealthAlarm, text);
        }
        if alarm {
            return;
        }
        let limit = config.upkeep.max_unavailable.of(count.in_use, 1);
        for id in unhealthy {
            // If the cause is shared, the others report it meanwhile.
            let since = self.proposed_repair(id);
            let ripe =
                since.is_none_or(|at| self.poll_disruption_time(pool, at + self.policy.retry_after(1)));
            if ripe && count.out < limit && !self.is_frozen(id) && self.nodes[id].kept_drain.is_none() {
                let replace =
                    |instance| Disruption::Replace { instance, reason: StopReason::Unhealthy, canary: false };
                self.nodes[id].disruption = self.instance(id).map(|instance| replace(instance.fact.id));
                self.pools[pool].disruptions.repairs.extend(since.map(|_| now));
                (count.out, count.unhealthy) = (count.out + 1, count.unhealthy - 1);
                self.mark_dirty(id);
            }
        }
    }

    /// The agent has just drained the node.
    pub(in crate::engine) fn observe_failed_check(&mut self, id: NodeId) {
        self.nodes[id].repair = Some(Repair::Proposed { since: self.now });
        // A boot that fails its check is counted when its node is failed.
        if self.nodes[id].view.power == Power::On {
            self.mark_faulty(id);
        }
        self.note(id, EventKind::Unhealthy, "its agent found a fault");
        self.blame_rollout(id, "failed its health check");
        self.mark_disruptions_dirty(self.nodes[id].pool);
    }

    /// An operator wants the nodes that are unhealthy now replaced, however many they are.
    pub(in crate::engine) fn approve_repairs(&mut self, pool: PoolId) {
        for id in self.fleet.nodes_of(pool) {
            self.nodes[id].repair = Some(Repair::Approved);
        }
        self.pools[pool].disruptions.repairs.clear();
        self.mark_disruptions_dirty(pool);
    }

    pub(in crate::engine) fn repair(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let Some(key) = node.stage.live_instance().filter(|_| !node.view.busy) else { return };
        let instance = &self.instances[key];
        let may_report = instance.fact.class.can(Verb::ReportFaulty) && !instance.host_reported;
        if !(may_report && self.upkeep_of(id).report_faulty) {
            self.stop_node(id, Command::PowerDown, StopReason::Unhealthy);
        } else if let Some(fresh) = self.poll_fresh(id) {
            self.note(id, EventKind::HostReported, "its host is reported as faulty, and it moves to another");
            self.instances[key].host_reported = true;
            self.begin_maintenance(fresh, key, Verb::ReportFaulty);
        }
    }
}
