//! The engine's knowledge, for `status` and `why`. Nothing here changes it.

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::breaker::OpenBreaker;
use super::event::{Exemption, LineFit, Mark, Power};
use super::faulty::Condition;
use super::fleet::{JobId, MachineTypeId, NodeId, NoteId, PoolId, ReservationId, TemplateId, ZoneId};
use super::node::{Node, Phase, Role};
use super::{Rollout, SiteWindow};
use crate::cloud::{Maintenance, ReservationState};
use crate::machines::Capacity;
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Busy,
    Idle,
    Booting,
    Creating,
    Waiting,
    Draining,
    Maintenance,
    Deleting,
    Off,
}

#[derive(Clone, Copy, Debug)]
pub struct NodeStatus {
    pub state: NodeState,
    pub is_static: bool,
    pub is_surplus: bool,
    pub known_to_slurm: bool,
    pub vm: Option<(ZoneId, Capacity)>,
    pub address: Option<Ipv4Addr>,
    pub expires_at: Option<Time>,
    /// The job that waits for it.
    pub job: Option<JobId>,
    /// When it began to wait for capacity.
    pub waiting_since: Option<Time>,
    /// Someone else's drain.
    pub drain: Option<NoteId>,
    pub held_until: Option<Time>,
    pub template: Option<TemplateId>,
    /// Its VM is not what the pool would make now.
    pub outdated: bool,
    /// Its VM's machine type, if a new one would have another, or other threads or cores.
    pub old_machine_type: Option<MachineTypeId>,
    /// It gets no new VM until its line in slurm.conf suits the policy's machine.
    pub old_line: bool,
    /// Its VM has failed, and is kept for debugging.
    pub kept: bool,
    pub unhealthy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaintenanceStage {
    Waiting,
    /// It takes no new job, and goes when those that it has are over.
    Draining,
    InProgress,
    /// It is booting, checking its health or staging its data.
    Returning,
}

#[derive(Clone, Debug)]
pub struct PoolStatus {
    /// Why, until when, and from which size of request.
    pub blocked: Option<(Arc<str>, Time, u32)>,
    pub breaker: Option<OpenBreaker>,
    pub rollout: Option<Rollout>,
    /// So many nodes fail their health checks that none is replaced.
    pub health_alarm: bool,
    pub reservations: Vec<ReservationStatus>,
}

#[derive(Clone, Copy, Debug)]
pub struct ReservationStatus {
    pub id: ReservationId,
    pub state: ReservationState,
    /// VMs of ours in it.
    pub ours: u32,
}

impl NodeState {
    pub const ALL: [NodeState; 9] = [
        Self::Busy,
        Self::Idle,
        Self::Booting,
        Self::Creating,
        Self::Waiting,
        Self::Draining,
        Self::Maintenance,
        Self::Deleting,
        Self::Off,
    ];

    pub fn name(self) -> &'static str {
        ["busy", "idle", "booting", "creating", "waiting", "draining", "maintenance", "deleting", "off"]
            [self as usize]
    }
}

impl Engine {
    pub fn node_status(&self, id: NodeId) -> NodeStatus {
        let node = &self.nodes[id];
        let fact = node.vm.as_ref().map(|vm| vm.fact);
        NodeStatus {
            state: self.state_of(node),
            is_static: node.role == Role::Static,
            is_surplus: node.role == Role::Surplus,
            known_to_slurm: node.view.power != Power::Unknown,
            vm: fact.map(|fact| (fact.zone, fact.capacity)),
            address: fact.and_then(|fact| fact.address),
            expires_at: fact.and_then(|fact| fact.expires_at),
            job: node.job_id(),
            waiting_since: node
                .demand
                .and_then(|demand| self.demands.get(&demand))
                .map(|demand| demand.since),
            drain: node.kept_drain,
            held_until: node.held_until,
            template: fact.and_then(|fact| fact.template),
            outdated: self.is_outdated(id),
            old_machine_type: node.vm.as_ref().and_then(|vm| {
                let is_made =
                    |known| self.pools[node.pool].rungs.iter().any(|rung| rung.machine_type == known);
                vm.fact.machine_type.filter(|known| vm.reshaped || !is_made(*known))
            }),
            old_line: node.view.line != LineFit::Fits,
            kept: self.condition(id) == Some(Condition::Kept),
            unhealthy: node.view.mark == Mark::Unhealthy,
        }
    }

    /// The window is absent once the cloud no longer shows it.
    pub fn maintenance_of(&self, id: NodeId) -> Option<(MaintenanceStage, Option<Maintenance>)> {
        let node = &self.nodes[id];
        let vm = node.live_vm()?;
        let stage = match vm.away {
            Some(away) if away.over_at.is_some() || away.back => MaintenanceStage::Returning,
            Some(_) => MaintenanceStage::InProgress,
            None if vm.fact.maintenance?.ongoing => MaintenanceStage::InProgress,
            None if node.view.drain && node.view.mark == Mark::Ours => MaintenanceStage::Draining,
            None => MaintenanceStage::Waiting,
        };
        Some((stage, vm.fact.maintenance))
    }

    pub fn paused_since(&self) -> Option<Time> {
        self.paused_since
    }

    pub fn site_windows(&self) -> &[SiteWindow] {
        &self.watch.site_windows
    }

    fn state_of(&self, node: &Node) -> NodeState {
        let view = node.view;
        match (node.vm.as_ref().map(|vm| vm.phase), view.power) {
            (Some(Phase::Deleting(_) | Phase::Stopped), _) => NodeState::Deleting,
            _ if node.vm.as_ref().is_some_and(|vm| vm.away.is_some()) => NodeState::Maintenance,
            (Some(_), Power::Off | Power::PoweringDown | Power::Unknown) => NodeState::Draining,
            (Some(Phase::Starting), _) => NodeState::Creating,
            (Some(Phase::Booting { .. } | Phase::Outdated), _) => NodeState::Booting,
            // A VM for one job is closed to others from the start, which is no news.
            (Some(_), _)
                if view.busy
                    && node.role != Role::Surplus
                    && node.kept_drain.is_none()
                    && node.errand.is_none()
                    && view.mark != Mark::Unhealthy =>
            {
                NodeState::Busy
            }
            (Some(_), _) if view.stopping || view.mark != Mark::None => NodeState::Draining,
            (Some(_), _) => NodeState::Idle,
            (None, _) if node.attempt.is_some_and(|serial| !self.attempts[&serial].is_queued()) => {
                NodeState::Creating
            }
            (None, Power::PoweringUp | Power::Requested) => NodeState::Waiting,
            (None, _) => NodeState::Off,
        }
    }

    pub fn pool_status(&self, id: PoolId) -> PoolStatus {
        let pool = &self.pools[id];
        let status = |id| {
            let slots = &self.reservations[id];
            ReservationStatus { id, state: slots.state, ours: slots.members.len() as u32 }
        };
        PoolStatus {
            blocked: pool
                .block
                .reason
                .clone()
                .map(|why| (why, pool.block.backoff.until, pool.block.backoff.size)),
            breaker: pool.breaker.open,
            rollout: pool.upkeep.rollout.clone(),
            health_alarm: pool.upkeep.alarm,
            reservations: pool.reservations().map(status).collect(),
        }
    }

    /// The reservations that the policy in force names.
    pub fn reservations_in_use(&self) -> Vec<ReservationId> {
        let pools = self.pools.iter().filter(|pool| self.policy.pool(&pool.config.name).is_some());
        let mut ids: Vec<ReservationId> = pools.flat_map(|pool| pool.reservations()).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The reservation that a pool's rung draws on in a zone.
    pub fn reservation_of(&self, pool: PoolId, rung: usize, zone: ZoneId) -> Option<ReservationId> {
        self.pools[pool].rungs.get(rung)?.sources.iter().find(|source| source.zone == zone)?.reservation
    }

    /// Whether some VM may register at any moment.
    pub fn is_booting(&self, id: NodeId) -> bool {
        self.nodes[id].vm.as_ref().is_some_and(|vm| matches!(vm.phase, Phase::Booting { .. }))
    }

    fn next_under_restraint(&self, id: NodeId) -> Option<(String, Option<Time>)> {
        let node = &self.nodes[id];
        if let Some(until) = node.held_until.filter(|_| node.demand.is_none()) {
            let text = match self.condition(id) {
                Some(Condition::Kept) => "delete its failed VM, which is kept for debugging until then",
                _ => "stay as it is until its hold ends",
            };
            return Some((text.to_owned(), Some(until)));
        }
        let wanting = node.blocked || (node.demand.is_some() && node.attempt.is_none());
        let reason = self.restraint(node.pool).filter(|_| wanting || self.paused_since.is_some())?;
        Some((format!("wait: {reason}"), None))
    }

    /// What happens to the node next, in words, and when if that is known.
    pub fn next_for(&self, id: NodeId) -> (String, Option<Time>) {
        let node = &self.nodes[id];
        let pool = &self.pools[node.pool];
        let wake = (node.wake_at != Time::NEVER).then_some(node.wake_at);
        let say = |text: &str, at| (text.to_owned(), at);
        if let Some(next) = self.next_under_restraint(id) {
            return next;
        }
        if let Some(demand) = node.demand.and_then(|demand| self.demands.get(&demand)) {
            let rungs = &pool.config.rungs;
            let kind = rungs[demand.progress.rung].kind;
            let then = rungs
                .get(demand.progress.rung + 1)
                .map_or("fail the node".into(), |next| format!("try {}", next.kind));
            let attempt = demand.attempt.map(|serial| &self.attempts[&serial]);
            let wake = (demand.wake_at != Time::NEVER).then_some(demand.wake_at);
            return match attempt {
                Some(attempt) if attempt.is_queued() => (
                    format!("wait in the flex-start queue; if it is not granted, {then}"),
                    attempt.queue_until,
                ),
                Some(attempt) => (format!("wait for the {} request to finish", attempt.open.capacity), None),
                None if node.vm.is_some() => say("create a VM once its last one has gone", None),
                None if demand.progress.freeing_since.is_some() => {
                    say("take reserved slots as they come free", None)
                }
                None => (format!("ask for {kind} again; when its wait is over, {then}"), wake),
            };
        }
        match (self.state_of(node), node.vm.as_ref()) {
            (NodeState::Booting, Some(vm)) => {
                let since = if let Phase::Booting { since } = vm.phase { since } else { self.now };
                say(
                    "wait for slurmd to register, or else fail the node",
                    Some(since + pool.config.boot_allowance()),
                )
            }
            (NodeState::Creating | NodeState::Waiting | NodeState::Booting, _) => {
                say("wait for its VM to start", None)
            }
            (NodeState::Maintenance, vm) => say(
                "return to service once its maintenance is over and it has registered",
                vm.and_then(|vm| vm.fact.maintenance).map(|notice| notice.ends),
            ),
            (NodeState::Draining, _) if node.is_sick() && pool.upkeep.alarm => {
                say("stay drained, as too many nodes fail their health checks; see `ebbtide status`", None)
            }
            (NodeState::Draining, _) if node.is_sick() => {
                say("get a new VM, as it failed its health check", None)
            }
            (NodeState::Draining, _) if self.notices.contains_key(&id) && !node.view.stopping => {
                say("go into maintenance", self.notices.get(&id).map(|notice| notice.starts))
            }
            (NodeState::Busy, _) if node.view.stopping => say("delete its VM when the job ends", None),
            (NodeState::Busy, _) => say("stay up while it has a job", None),
            _ if node.view.rebooting => say("wait for the reboot that Slurm has asked for", None),
            (NodeState::Idle, _) if node.spare && node.role != Role::Static => {
                say("stay up as a spare, for min_idle", None)
            }
            (NodeState::Idle, _) if node.role == Role::Static => say("stay up, as it is static", None),
            (NodeState::Idle, _) if node.view.exemption != Exemption::None => say(
                "stay up, as the site's SuspendExcNodes, SuspendExcParts or SuspendExcStates has it",
                None,
            ),
            (NodeState::Idle, vm)
                if vm.and_then(|vm| vm.fact.reservation).is_some_and(|id| pool.keeps_idle(id)) =>
            {
                say("stay up, as its reservation is paid for anyway", None)
            }
            (NodeState::Idle, _) => {
                say("power down unless a job comes", Some(node.idle_since + self.idle_timeout(node.pool)))
            }
            (NodeState::Off | NodeState::Draining, _) if node.kept_drain.is_some() => {
                say("stay drained until someone resumes it", None)
            }
            (NodeState::Draining, vm) => {
                say("delete its VM", wake.filter(|_| vm.is_some_and(|vm| vm.orphan_since.is_some())))
            }
            (NodeState::Deleting, _) => say("wait for the deletion to finish", None),
            (NodeState::Off, _) if node.view.power == Power::On && node.view.stopping => {
                say("wait for Slurm to suspend it; if that does not happen, restart slurmctld", None)
            }
            (NodeState::Off, _) if node.view.power == Power::Unknown => {
                say("nothing until Slurm knows it; run `ebbtide slurm-conf --apply`", None)
            }
            (NodeState::Off, _) if node.role == Role::Surplus => {
                say("nothing; the pool no longer has it", None)
            }
            (NodeState::Off, _) if node.view.line != LineFit::Fits => say(
                "stay drained until its line in slurm.conf is new; run `ebbtide slurm-conf --apply`",
                None,
            ),
            (NodeState::Off, _) if node.blocked => match pool.breaker.open {
                Some(open) => {
                    say("stay drained while the boot breaker is open; one node is tried", Some(open.trial_at))
                }
                None => say("return to service", Some(pool.block.backoff.until)),
            },
            (NodeState::Off, _) if node.role == Role::Static => say("start again, as it is static", None),
            (NodeState::Off, _) => say("start when a job needs it", None),
        }
    }
}
