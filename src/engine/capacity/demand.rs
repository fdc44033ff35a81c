//! Nodes that are created together: those of one job in one pool, all or nothing, or a batch of unrelated ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::engine::Engine;
use crate::engine::action::Command;
use crate::engine::event::{JobConstraints, Power};
use crate::engine::fleet::{JobId, NodeId, PoolId, RequestId, StockId};
use crate::engine::nodes::Role;
use crate::engine::record::AttemptRecord;
use crate::engine::timers::Alarm;
use crate::provider::Kinds;
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) struct DemandId(u64);

#[derive(Clone, Debug)]
pub(in crate::engine) struct Demand {
    pub id: DemandId,
    pub pool: PoolId,
    /// Those that still need an instance. One that has left is removed when the demand next advances.
    pub nodes: Vec<NodeId>,
    /// Those that already got theirs, and are failed too if the rest cannot be had.
    pub served: Vec<NodeId>,
    /// All or nothing, in one location.
    pub atomic: bool,
    pub since: Time,
    pub progress: Progress,
    pub request: Option<RequestId>,
    /// Slots that other demands must leave alone.
    pub earmarks: Vec<(StockId, u32)>,
    pub alarm: Alarm,
    pub dirty: bool,
}

/// How far a demand has come on its ladder.
#[derive(Clone, Debug, Default)]
pub(in crate::engine) struct Progress {
    /// The furthest rung that it may use, and since when.
    pub rung: usize,
    pub rung_since: Time,
    /// For each rung, a bit for each offering that was asked in this round.
    pub tried: [u16; 16],
    /// For each rung, a bit for each offering that was passed over with a record.
    pub explained: [u16; 16],
    /// For each rung, a bit for each offering whose stock turned out not to exist.
    pub absent: [u16; 16],
    /// For each rung, a bit for each offering whose last answer was an error that its other locations may not give.
    /// The demand goes no further than such a rung.
    pub refused: [u16; 16],
    /// The latest of those errors.
    pub refusal: Option<Arc<str>>,
    /// The next round, or the next try after an outage.
    pub retry_at: Option<Time>,
    pub requests: u32,
    /// How many queued requests were withdrawn in favour of a stock.
    pub queue_exits: u8,
    pub ignore_cooldowns: bool,
    /// Its job's warm nodes do not tie it to their location.
    pub may_split: bool,
    pub outage_since: Option<Time>,
    /// Idle instances are giving up their slots for it, since then.
    pub freeing_since: Option<Time>,
    pub setback: Option<Setback>,
}

/// Why the last offering was of no use.
#[derive(Clone, Debug)]
pub(in crate::engine) enum Setback {
    Refused(AttemptRecord),
    Outage(Arc<str>),
    /// This concerns the job alone, and is not held against the pool.
    Unsuited(Arc<str>),
}

impl Progress {
    pub fn new(now: Time) -> Progress {
        Progress { rung_since: now, ..Progress::default() }
    }

    /// Goes back to the first rung, and remembers what has been asked and said.
    pub fn restart(&mut self, now: Time) {
        let (requests, explained, setback) = (self.requests, self.explained, self.setback.take());
        *self = Progress { requests, explained, setback, ..Progress::new(now) };
    }
}

impl Demand {
    /// The fewest instances that are of any use.
    pub fn least(&self) -> u32 {
        if self.atomic { self.nodes.len() as u32 } else { 1 }
    }

    pub fn is_batch(&self) -> bool {
        !self.atomic && self.nodes.len() > 1
    }
}

/// Nodes with equal keys share a demand. Static nodes sort first, so they get a stock's slots first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    is_for_jobs: bool,
    pool: PoolId,
    gang: Option<JobId>,
    avoids_interruption: bool,
    kinds: Kinds,
}

impl Engine {
    pub(in crate::engine) fn form_demands(&mut self) {
        let mut keyed: Vec<(GroupKey, NodeId)> = Vec::with_capacity(self.dirty.unassigned.len());
        while let Some(id) = self.dirty.unassigned.pop() {
            let node = &self.nodes[id];
            let pool = &self.pools[node.pool];
            if node.demand.is_some() || node.commands.failure.is_some() {
                continue;
            }
            let gang = node
                .job_claim()
                .filter(|claim| claim.is_gang && !pool.config.best_effort)
                .map(|claim| claim.job);
            let avoids_interruption = pool.ladder.mixes_interruptible
                && (node.spare || node.constraints().is_some_and(|job| !job.requeueable));
            let is_for_jobs = node.role != Role::Static || gang.is_some();
            let kinds = self.chosen_kinds(id);
            let key = GroupKey { is_for_jobs, pool: node.pool, gang, avoids_interruption, kinds };
            if !self.needs_job_read(id) || self.poll_fresh(id).is_some() {
                keyed.push((key, id));
            }
        }
        keyed.sort_unstable();
        keyed.dedup();
        for group in keyed.chunk_by(|a, b| a.0 == b.0) {
            let GroupKey { pool, gang, kinds, .. } = group[0].0;
            let mut nodes: Vec<NodeId> = group.iter().map(|(_, id)| *id).collect();
            if let Some(job) = gang {
                nodes = self.unserved_nodes(job, pool, nodes);
                nodes.retain(|id| self.chosen_kinds(*id) == kinds);
            }
            if !nodes.is_empty() {
                let demand = self.open_demand(pool, nodes, gang.is_some(), Progress::new(self.now));
                gang.inspect(|job| self.add_part(*job, demand));
            }
        }
    }

    /// Whether the ladder must know the constraints of the node's job, or all its nodes, and a hook is all we have.
    fn needs_job_read(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let pool = &self.pools[node.pool];
        let ladder = &pool.ladder;
        let has_choices = || self.pools.len() > 1 || ladder.many_locations || ladder.may_wait;
        node.constraints().is_none()
            && node.view.busy
            && (ladder.mixes_interruptible
                || ladder.queues
                || (self.jobs.choices.are_possible && ladder.kinds.iter().count() > 1)
                || pool.config.placement.is_some()
                || (ladder.many_locations && !self.instances.is_empty())
                || (node.job_claim().is_some_and(|claim| claim.may_be_component) && has_choices()))
    }

    /// A job's nodes in one pool that need an instance, also those whose last one is still being deleted.
    fn unserved_nodes(&self, job: JobId, pool: PoolId, mut known: Vec<NodeId>) -> Vec<NodeId> {
        known.extend(self.jobs.nodes_of(job));
        known.sort_unstable();
        known.dedup();
        known.retain(|id| {
            let node = &self.nodes[*id];
            let is_free = node.demand.is_none() && node.request.is_none() && node.commands.failure.is_none();
            let waits = node.view.power == Power::PoweringUp && node.role != Role::Surplus;
            let lacks_one = node.stage.live_instance().is_none() && node.stage.loss().is_none();
            node.pool == pool
                && node.job_claim().is_some_and(|claim| claim.job == job)
                && is_free
                && waits
                && lacks_one
        });
        known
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
            self.leave_demand(node);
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
            request: None,
            earmarks: Vec::new(),
            alarm: Alarm::default(),
            dirty: true,
        };
        self.demands.insert(id, demand);
        self.dirty.demands.push_back(id);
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

    pub(in crate::engine) fn leave_demand(&mut self, id: NodeId) {
        if let Some(demand) = self.nodes[id].demand.take() {
            self.mark_demand_dirty(demand);
        }
    }

    /// Lets every demand that waits look again at what it could get.
    pub(in crate::engine) fn reconsider_demands(&mut self) {
        let waits = |demand: &&Demand| {
            !demand.dirty && demand.request.is_none_or(|id| self.requests[&id].is_queued())
        };
        for id in self.demands.values().filter(waits).map(|demand| demand.id).collect::<Vec<_>>() {
            self.mark_demand_dirty(id);
        }
    }

    /// The pool's rungs have changed under its demands.
    pub(in crate::engine) fn restart_ladders(&mut self, pool: PoolId) {
        self.restart_demands(pool, |_| true);
        for request in self.requests.values_mut().filter(|request| request.pool == pool) {
            request.place = None;
        }
    }

    /// Sends the chosen demands of the pool back to the first rung, and has all its demands advance.
    pub(in crate::engine) fn restart_demands(&mut self, pool: PoolId, chosen: impl Fn(&Demand) -> bool) {
        for demand in self.demands.values_mut().filter(|demand| demand.pool == pool) {
            if chosen(demand) {
                demand.progress = Progress::new(self.now);
            }
            if !std::mem::replace(&mut demand.dirty, true) {
                self.dirty.demands.push_back(demand.id);
            }
        }
    }

    /// The job whose nodes an all-or-nothing demand has.
    pub(in crate::engine) fn job_of(&self, demand: &Demand) -> Option<JobId> {
        Some(self.nodes[*demand.nodes.first().filter(|_| demand.atomic)?].job_claim()?.job)
    }

    /// What satisfies all the demand's jobs.
    pub(super) fn constraints_of(&self, demand: &Demand) -> Option<JobConstraints> {
        demand.nodes.iter().filter_map(|id| self.nodes[*id].constraints()).reduce(JobConstraints::and)
    }

    /// As the reason of the demand's nodes.
    pub(in crate::engine) fn describe_setback(&self, demand: &Demand) -> Option<Arc<str>> {
        Some(match demand.progress.setback.as_ref()? {
            Setback::Refused(attempt) => attempt.node_reason(&self.fleet),
            Setback::Outage(text) => format!("provider outage: {text}").into(),
            Setback::Unsuited(text) => format!("no suitable capacity: {text}").into(),
        })
    }

    /// Fails the demand's nodes, which requeues their jobs.
    pub(in crate::engine) fn fail_demand(&mut self, demand: &mut Demand, reason: &Arc<str>) {
        self.fail_nodes(demand, reason, false);
    }

    /// For a pool that stays open, where a job would come straight back to the same shortage unless it is delayed.
    pub(in crate::engine) fn fail_demand_with_delay(&mut self, demand: &mut Demand, reason: &Arc<str>) {
        self.fail_nodes(demand, reason, true);
    }

    /// For a job that is only to be placed again, which should cost it only time.
    pub(in crate::engine) fn fail_demand_to_requeue(&mut self, demand: &mut Demand, reason: &Arc<str>) {
        let nodes = [&demand.nodes[..], &demand.served].concat();
        self.fail_demand(demand, reason);
        nodes.into_iter().for_each(|id| self.rescue_job(id));
    }

    fn fail_nodes(&mut self, demand: &mut Demand, reason: &Arc<str>, delayed: bool) {
        self.jobs.forget_old(self.now);
        if let Some(job) = self.job_in_parts(demand) {
            self.discard_other_parts(job, demand.pool);
        }
        let job_on = |engine: &Engine, id: NodeId| engine.nodes[id].job_claim().map(|claim| claim.job);
        let first = demand.nodes.first().and_then(|id| job_on(self, *id));
        demand
            .served
            .retain(|id| self.nodes[*id].view.power == Power::PoweringUp && job_on(self, *id) == first);
        let mut counted = BTreeMap::new();
        for id in demand.nodes.drain(..).chain(demand.served.drain(..)) {
            let job = job_on(self, id);
            let not_before = job.and_then(|job| {
                *counted.entry(job).or_insert_with(|| self.jobs.count_requeue(job, self.now))
            });
            let failures = first.map_or(1, |job| self.jobs.recent_requeues(job) as u32);
            let delay = delayed.then(|| self.now + self.policy.retry_after(failures));
            // A static or spare node has no job to delay, and would be started again at once if any node is open.
            if job.is_none() && self.allowance(demand.pool) > 0 {
                self.nodes[id].rest_until = Some(self.now + self.policy.retry_after(1));
            }
            let (reason, not_before) = (reason.clone(), not_before.max(delay));
            let for_job = delayed || demand.atomic;
            self.plan_failure(
                id,
                Command::Fail { reason, not_before, rescue: false, unwanted: false, for_job },
            );
        }
    }
}
