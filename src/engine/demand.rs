//! Nodes that are created together: those of one job, all or nothing, or a batch of unrelated single ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::event::{Job, Power, Terms};
use super::fleet::{JobId, NodeId, PoolId, ReservationId, Serial};
use super::node::Role;
use super::record::{Record, What};
use super::{Engine, Timer};
use crate::time::{Span, Time};

const REQUEUE_WINDOW: Span = Span::from_mins(10);
const MAX_REQUEUES_IN_WINDOW: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DemandId(u64);

#[derive(Clone, Debug)]
pub(super) struct Demand {
    pub id: DemandId,
    pub pool: PoolId,
    /// Those that still need a VM. One that has left is removed when the demand next advances.
    pub nodes: Vec<NodeId>,
    /// Those that already got theirs, and are failed too if the rest cannot be had.
    pub served: Vec<NodeId>,
    /// All or nothing, in one zone.
    pub atomic: bool,
    pub since: Time,
    pub progress: Progress,
    pub attempt: Option<Serial>,
    /// Slots that other demands must leave alone.
    pub earmarks: Vec<(ReservationId, u32)>,
    pub wake_at: Time,
    pub dirty: bool,
}

/// How far a demand has come on its ladder.
#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    /// The furthest rung that it may use, and since when.
    pub rung: usize,
    pub rung_since: Time,
    /// Per rung, a bit for each zone: asked in this round, and passed over with a record.
    pub tried: [u16; 16],
    pub explained: [u16; 16],
    /// Likewise, where the rung's reservation turned out not to exist.
    pub absent: [u16; 16],
    /// The next round, or the next try after the API failed.
    pub retry_at: Option<Time>,
    pub requests: u32,
    /// Queued requests withdrawn in favour of a reservation.
    pub queue_exits: u8,
    pub ignore_cooldowns: bool,
    pub api_trouble_since: Option<Time>,
    /// Idle VMs are giving up their slots for it, since then.
    pub freeing_since: Option<Time>,
    /// Why the last source was of no use, and whether that concerns the job alone.
    pub setback: Option<(Setback, bool)>,
}

#[derive(Clone, Debug)]
pub(super) enum Setback {
    Tried(super::record::Try),
    Text(Arc<str>),
}

impl Progress {
    pub fn new(now: Time) -> Progress {
        Progress { rung_since: now, ..Progress::default() }
    }
}

impl Demand {
    /// The fewest VMs that are of any use.
    pub fn least(&self) -> u32 {
        if self.atomic { self.nodes.len() as u32 } else { 1 }
    }
}

/// When we last requeued each job for want of capacity.
#[derive(Debug, Default)]
pub(super) struct Requeues(BTreeMap<JobId, Vec<Time>>);

impl Requeues {
    pub fn contains(&self, job: JobId) -> bool {
        self.0.contains_key(&job)
    }

    /// Counts a requeue. Returns when the job may start again, if it has to wait.
    fn count(&mut self, job: JobId, now: Time) -> Option<Time> {
        let times = self.0.entry(job).or_default();
        times.retain(|at| *at + REQUEUE_WINDOW > now);
        times.push(now);
        (times.len() >= MAX_REQUEUES_IN_WINDOW)
            .then(|| times[times.len() - MAX_REQUEUES_IN_WINDOW] + REQUEUE_WINDOW)
    }

    fn forget_old(&mut self, now: Time) {
        self.0.retain(|_, times| times.last().is_some_and(|at| *at + REQUEUE_WINDOW > now));
    }
}

/// Nodes with equal keys share a demand. Static nodes sort first, so they get the reservation first.
type GroupKey = (bool, PoolId, Option<JobId>, bool);

impl Engine {
    pub(super) fn form_demands(&mut self) {
        let mut keyed: Vec<(GroupKey, NodeId)> = Vec::with_capacity(self.unassigned.len());
        while let Some(id) = self.unassigned.pop() {
            let node = &self.nodes[id];
            let pool = &self.pools[node.pool];
            if node.demand.is_some() || node.failing.is_some() {
                continue;
            }
            let unread = node.terms.is_none() && node.view.busy && pool.needs_terms();
            let job = node.job.as_ref().filter(|job| job.nodes.len() > 1 && !pool.config.best_effort);
            let delicate = pool.config.mixes_spot()
                && (node.spare || node.terms.is_some_and(|terms| !terms.requeueable));
            let key =
                (node.role != Role::Static || job.is_some(), node.pool, job.map(|job| job.id), delicate);
            if !unread || self.confirmed(id) {
                keyed.push((key, id));
            }
        }
        keyed.sort_unstable();
        keyed.dedup();
        for group in keyed.chunk_by(|a, b| a.0 == b.0) {
            let (_, pool, job, _) = group[0].0;
            let mut nodes: Vec<NodeId> = group.iter().map(|(_, id)| *id).collect();
            if let Some(job) = job.and_then(|_| self.nodes[nodes[0]].job.clone()) {
                nodes = self.unserved_nodes(&job, pool);
            }
            if !nodes.is_empty() {
                self.open_demand(pool, nodes, job.is_some(), Progress::new(self.now));
            }
        }
    }

    /// A job's nodes in one pool that need a VM, also those whose last one is still being deleted.
    fn unserved_nodes(&self, job: &Job, pool: PoolId) -> Vec<NodeId> {
        let needs_vm = |id: &NodeId| {
            let node = &self.nodes[*id];
            let free = node.demand.is_none() && node.attempt.is_none() && node.failing.is_none();
            let waiting =
                node.view.power == Power::PoweringUp && node.role != Role::Surplus && node.lost.is_none();
            node.pool == pool && node.job_id() == Some(job.id) && free && waiting && node.live_vm().is_none()
        };
        job.nodes.iter().copied().filter(needs_vm).collect()
    }

    pub(super) fn open_demand(
        &mut self,
        pool: PoolId,
        nodes: Vec<NodeId>,
        atomic: bool,
        progress: Progress,
    ) -> DemandId {
        self.last_demand += 1;
        let id = DemandId(self.last_demand);
        for &node in &nodes {
            self.nodes[node].demand = Some(id);
        }
        let demand = Demand {
            id,
            pool,
            nodes,
            served: Vec::new(),
            atomic,
            since: self.now,
            progress,
            attempt: None,
            earmarks: Vec::new(),
            wake_at: Time::NEVER,
            dirty: true,
        };
        self.demands.insert(id, demand);
        self.dirty_demands.push_back(id);
        id
    }

    /// Moves all but the first `keep` nodes of a batch into demands of `size` nodes each.
    pub(super) fn split(&mut self, demand: &mut Demand, keep: usize, size: usize) {
        for nodes in demand.nodes.split_off(keep).chunks(size) {
            let progress = Progress { freeing_since: None, ..demand.progress.clone() };
            let id = self.open_demand(demand.pool, nodes.to_vec(), false, progress);
            self.demands.entry(id).and_modify(|part| part.since = demand.since);
        }
    }

    pub(super) fn leave_demand(&mut self, id: NodeId) {
        if let Some(demand) = self.nodes[id].demand.take() {
            self.touch_demand(demand);
        }
    }

    pub(super) fn touch_demand(&mut self, id: DemandId) {
        if let Some(demand) = self.demands.get_mut(&id).filter(|demand| !demand.dirty) {
            demand.dirty = true;
            self.dirty_demands.push_back(id);
        }
    }

    /// Like [`Engine::due`], for a demand.
    pub(super) fn demand_due(&mut self, demand: &mut Demand, at: Time) -> bool {
        if at > self.now && at < demand.wake_at {
            demand.wake_at = at;
            self.set_timer(at, Timer::Demand(demand.id));
        }
        at <= self.now
    }

    /// The pool's rungs have changed under its demands.
    pub(super) fn restart_ladders(&mut self, pool: PoolId) {
        let ids: Vec<DemandId> = self.demands.values().filter(|d| d.pool == pool).map(|d| d.id).collect();
        for id in ids {
            self.demands.entry(id).and_modify(|demand| demand.progress = Progress::new(self.now));
            self.touch_demand(id);
        }
        for attempt in self.attempts.values_mut().filter(|attempt| attempt.pool == pool) {
            attempt.source = None;
        }
    }

    /// Demands with a request under way carry on with it.
    pub(super) fn restart_waiting_ladders(&mut self, pool: PoolId) {
        let ids: Vec<DemandId> = self.demands.values().filter(|d| d.pool == pool).map(|d| d.id).collect();
        for id in ids {
            if let Some(demand) = self.demands.get_mut(&id).filter(|demand| demand.attempt.is_none()) {
                demand.progress = Progress::new(self.now);
            }
            self.touch_demand(id);
        }
    }

    /// The strictest terms among the demand's jobs.
    pub(super) fn terms_of(&self, demand: &Demand) -> Option<Terms> {
        demand.nodes.iter().filter_map(|id| self.nodes[*id].terms).reduce(super::observe::strictest)
    }

    /// Fails the demand's nodes, which requeues their jobs.
    pub(super) fn fail_demand(&mut self, demand: &mut Demand, reason: &Arc<str>) {
        self.fail_nodes(demand, reason, false);
    }

    /// The same, when the pool stays open, so that only a pause keeps the job from coming straight back.
    pub(super) fn fail_demand_later(&mut self, demand: &mut Demand, reason: &Arc<str>) {
        self.fail_nodes(demand, reason, true);
    }

    fn fail_nodes(&mut self, demand: &mut Demand, reason: &Arc<str>, pause: bool) {
        self.requeues.forget_old(self.now);
        let job = demand.nodes.first().and_then(|id| self.nodes[*id].job_id());
        demand
            .served
            .retain(|id| self.nodes[*id].view.power == Power::PoweringUp && self.nodes[*id].job_id() == job);
        let mut counted = BTreeMap::new();
        for id in demand.nodes.drain(..).chain(demand.served.drain(..)) {
            let count = |job| *counted.entry(job).or_insert_with(|| self.requeues.count(job, self.now));
            let not_before = self.nodes[id].job_id().and_then(count);
            let failures =
                job.and_then(|job| self.requeues.0.get(&job)).map_or(1, |times| times.len() as u32);
            let paused = pause.then(|| self.now + self.policy.retry_after(failures));
            self.fail(id, reason.clone(), not_before.max(paused));
        }
    }

    pub(super) fn record_for(&mut self, pool: PoolId, nodes: &[NodeId], what: What) {
        let mut jobs: Vec<JobId> = nodes.iter().filter_map(|id| self.nodes[*id].job_id()).collect();
        jobs.dedup();
        self.out.record(Record { pool, nodes: nodes.to_vec(), jobs, what });
    }
}
