//! Slurm's backfill: a job starts out of turn only if that delays none of the jobs planned before it.
//!
//! As in Slurm, a plan holds whole nodes. Unlike Slurm's, it counts them by pool and does not name them.

use std::mem::take;

use super::jobs::Stage;
use super::queues::Waiting;
use super::{Cluster, Node};
use crate::engine::NodeId;
use crate::time::{Span, Time};

/// How many of each pool's nodes are neither in use nor planned for, from now on.
#[derive(Default)]
struct Profile {
    pools: usize,
    /// When each step begins. The last has no end.
    times: Vec<Time>,
    /// By step, then pool.
    free: Vec<i32>,
}

impl Profile {
    fn step_at(&self, at: Time) -> usize {
        self.times.partition_point(|begins| *begins <= at) - 1
    }

    /// The step that begins at `at`, made if need be.
    fn split(&mut self, at: Time) -> usize {
        let step = self.step_at(at);
        if self.times[step] == at {
            return step;
        }
        self.times.insert(step + 1, at);
        let (row, length) = (step * self.pools, self.free.len());
        self.free.resize(length + self.pools, 0);
        self.free.copy_within(row..length, row + self.pools);
        step + 1
    }

    fn least(&self, pool: usize, from: Time, until: Time) -> i32 {
        let steps = (self.step_at(from)..self.times.len()).take_while(|&step| self.times[step] < until);
        steps.map(|step| self.free[step * self.pools + pool]).min().unwrap_or(i32::MAX)
    }

    fn hold(&mut self, pool: usize, from: Time, until: Time, count: i32) {
        if from < until && count > 0 {
            for step in self.split(from)..self.split(until) {
                self.free[step * self.pools + pool] -= count;
            }
        }
    }

    /// The first later step from which `pools` have `count` nodes for `length`.
    fn earliest(&self, pools: &mut [(usize, i32)], count: i32, length: Span, horizon: Time) -> Option<Time> {
        let mut first = 1;
        'starts: while let Some(&start) = self.times.get(first).filter(|start| **start <= horizon) {
            pools.iter_mut().for_each(|(_, least)| *least = i32::MAX);
            for step in (first..self.times.len()).take_while(|&step| self.times[step] < start + length) {
                let (mut throughout, mut here) = (0, 0);
                for (pool, least) in pools.iter_mut() {
                    let free = self.free[step * self.pools + *pool].max(0);
                    *least = free.min(*least);
                    (throughout, here) = (throughout + *least, here + free);
                }
                if throughout < count {
                    first = if here < count { step + 1 } else { first + 1 };
                    continue 'starts;
                }
            }
            return Some(start);
        }
        None
    }
}

/// Room to work in, kept between passes.
#[derive(Default)]
pub(super) struct Plan {
    profile: Profile,
    tested: Vec<Waiting>,
    /// For each node, when its jobs' limits have all run out.
    free_at: Vec<Time>,
    releases: Vec<(Time, usize, i32)>,
    pools: Vec<(usize, i32)>,
    /// For each pool, how many empty nodes the job may take and how many nodes it has taken.
    budgets: Vec<(i32, i32)>,
}

impl Cluster {
    /// Returns whether a job started.
    pub(super) fn backfill(&mut self) -> bool {
        let (mut plan, mut chosen) = (take(&mut self.queues.plan), take(&mut self.queues.chosen));
        let most = self.settings.bf_max_job_test as usize;
        plan.tested.clear();
        if (0..self.layout.pools.len()).any(|pool| self.free_lists.count(pool) > 0) {
            plan.tested.extend(self.queues.slurm.iter().flat_map(|queue| queue.iter().take(most)));
            plan.tested.sort_by_key(|waiting| waiting.job);
            plan.tested.truncate(most);
        }
        let (mut started, mut surveyed) = (false, false);
        for index in 0.. {
            // Plans matter only to jobs behind them that might start now.
            while plan.tested.last().is_some_and(|last| !self.might_fit(&last.need)) {
                plan.tested.pop();
            }
            let Some(&waiting) = plan.tested.get(index) else { break };
            if !std::mem::replace(&mut surveyed, true) {
                self.survey(&mut plan);
            }
            if self.fits_now(&mut plan, &waiting, &mut chosen) {
                self.queues.remove(&waiting);
                self.allocate(waiting, &mut chosen);
                started = true;
            } else if index + 1 < plan.tested.len() {
                self.plan_later(&mut plan, &waiting);
            }
        }
        (self.queues.plan, self.queues.chosen) = (plan, chosen);
        started
    }

    /// Down to `bf_resolution`, but always in the future.
    fn rounded(&self, at: Time) -> Time {
        let step = self.settings.bf_resolution.millis().max(1);
        Time::from_millis(at.millis().div_euclid(step) * step).max(self.now + Span::from_millis(1))
    }

    fn survey(&self, plan: &mut Plan) {
        plan.free_at.clear();
        plan.free_at.resize(self.nodes.len(), self.now);
        for allocation in self.allocations.iter().filter(|allocation| allocation.stage != Stage::Vacant) {
            let deadline = self.rounded(allocation.deadline);
            for id in &allocation.nodes {
                plan.free_at[id.0 as usize] = plan.free_at[id.0 as usize].max(deadline);
            }
        }
        plan.releases.clear();
        for (node, &free_at) in self.nodes.iter().zip(&plan.free_at).filter(|(node, _)| node.in_service()) {
            match plan.releases.last_mut() {
                Some((at, pool, count)) if (*at, *pool) == (free_at, usize::from(node.pool)) => *count += 1,
                _ => plan.releases.push((free_at, usize::from(node.pool), 1)),
            }
        }
        plan.releases.sort_unstable();
        let Profile { pools, times, free } = &mut plan.profile;
        *pools = self.layout.pools.len();
        times.clear();
        times.push(self.now);
        free.clear();
        free.resize(*pools, 0);
        for &(at, pool, count) in &plan.releases {
            if times.last() != Some(&at) {
                times.push(at);
                free.extend_from_within(free.len() - *pools..);
            }
            free[(times.len() - 1) * *pools + pool] += count;
        }
        for id in self.reserved.iter().filter(|id| self.node(**id).in_service()) {
            let (node, free_at) = (self.node(*id), plan.free_at[id.0 as usize]);
            plan.profile.hold(node.pool.into(), node.reservation.0.max(free_at), node.reservation.1, 1);
        }
    }

    /// Chooses nodes that no plan needs before the job's limit ends, and takes them out of the profile.
    fn fits_now(&self, plan: &mut Plan, waiting: &Waiting, chosen: &mut Vec<NodeId>) -> bool {
        if !self.might_fit(&waiting.need) {
            return false;
        }
        let Plan { profile, free_at, budgets, .. } = plan;
        let (now, end) = (self.now, self.now + waiting.need.limit);
        budgets.resize(profile.pools, (0, 0));
        self.layout
            .pools_of(&waiting.need)
            .for_each(|pool| budgets[pool] = (profile.least(pool, now, end), 0));
        let allows = |id: NodeId, node: &Node| {
            let (pool, from) = (usize::from(node.pool), free_at[id.0 as usize]);
            let (empty, taken) = &mut budgets[pool];
            let room = if from == now { *empty } else { profile.least(pool, from, end) };
            let allowed = node.is_clear(now, end) && (from >= end || room > *taken);
            *taken += i32::from(allowed && from < end);
            allowed
        };
        if !self.choose(&waiting.need, chosen, allows) {
            return false;
        }
        let (until, place) = (self.rounded(end), |id: &NodeId| (self.node(*id).pool, free_at[id.0 as usize]));
        for alike in chosen.chunk_by(|a, b| place(a) == place(b)) {
            let (pool, from) = place(&alike[0]);
            profile.hold(pool.into(), from, until, alike.len() as i32);
        }
        chosen.iter().for_each(|id| free_at[id.0 as usize] = free_at[id.0 as usize].max(until));
        true
    }

    fn plan_later(&self, plan: &mut Plan, waiting: &Waiting) {
        let Plan { profile, pools, .. } = plan;
        pools.clear();
        pools.extend(self.layout.pools_of(&waiting.need).map(|pool| (pool, 0)));
        let (mut count, limit) = (waiting.need.nodes as i32, waiting.need.limit);
        let Some(start) = profile.earliest(pools, count, limit, self.now + self.settings.bf_window) else {
            return;
        };
        let until = self.rounded(start + limit).max(start + limit.min(self.settings.bf_resolution));
        for &(pool, free) in pools.iter() {
            profile.hold(pool, start, until, free.min(count));
            count -= free.min(count);
        }
    }
}
