//! The boot breaker: a pool whose new VMs keep failing gets no more, apart from one trial at a time.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::event::Power;
use super::fleet::{NodeId, PoolId};
use super::node::Role;
use super::record::Note;
use super::{Engine, Timer};
use crate::time::{Span, Time};

const MAX_TRIAL_PAUSE: Span = Span::from_hours(6);
/// How long a trial node waits for a job that would prove it.
const TRIAL_JOB_TIMEOUT: Span = Span::from_mins(1);

/// How a pool's new VMs have failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakerCause {
    #[default]
    NeverRegistered,
    /// They registered, and Slurm drained each before a job had run well on it.
    Drained,
}

impl BreakerCause {
    /// Such as `5 VMs in a row never registered`.
    pub fn describe(self, failures: u32) -> String {
        match self {
            Self::NeverRegistered => format!("{failures} VMs in a row never registered"),
            Self::Drained => {
                format!("{failures} new VMs in a row were drained by Slurm before a job ran on them")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenBreaker {
    pub since: Time,
    pub cause: BreakerCause,
    pub failures: u32,
    pub trial_at: Time,
    pub trials: u32,
}

#[derive(Debug)]
pub(super) struct BreakerState {
    /// Failures in a row, by cause. A registration ends the first series, and a job that runs well the second.
    failures: [u32; 2],
    /// Only VMs created since then are counted.
    counts_from: Time,
    pub open: Option<OpenBreaker>,
    pub trial: Option<NodeId>,
}

impl Default for BreakerState {
    fn default() -> BreakerState {
        BreakerState { failures: [0; 2], counts_from: Time::LONG_AGO, open: None, trial: None }
    }
}

impl BreakerState {
    pub fn reason(&self) -> Option<Arc<str>> {
        let OpenBreaker { cause, failures, .. } = self.open?;
        Some(format!("boot breaker open: {}; see `ebbtide status`", cause.describe(failures)).into())
    }

    /// Why these nodes get no VMs, unless the breaker is closed or they are its trial.
    pub fn refusal(&self, nodes: &[NodeId]) -> Option<Arc<str>> {
        self.reason().filter(|_| nodes.iter().any(|id| Some(*id) != self.trial))
    }
}

impl Engine {
    pub(super) fn start_trial(&mut self, pool: PoolId) {
        let state = &self.pools[pool];
        let Some(mut open) = state.breaker.open.filter(|open| open.trial_at <= self.now) else { return };
        if self.paused_since.is_some() {
            return;
        }
        let is_up = |id: NodeId| {
            let node = &self.nodes[id];
            node.view.power == Power::On || node.role == Role::Surplus || node.kept_drain.is_some()
        };
        if self.fleet.nodes_of(pool).all(is_up) {
            return self.close_breaker(pool, "no node is left to try, or to keep closed");
        }
        let usable = |id: &NodeId| {
            let node = &self.nodes[*id];
            node.view.power == Power::Off
                && node.role != Role::Surplus
                && node.kept_drain.is_none()
                && node.held_until.is_none()
                && node.vm.is_none()
        };
        let busy = state.breaker.trial.is_some_and(|id| self.nodes[id].view.power == Power::PoweringUp);
        let chosen = self.fleet.nodes_of(pool).find(usable).filter(|_| !busy);
        open.trials += u32::from(chosen.is_some());
        let first = state.config.breaker.trial_after;
        open.trial_at = self.now + (first * (1 << open.trials.min(16))).min(MAX_TRIAL_PAUSE.max(first));
        self.set_breaker(pool, Some(open));
        if let Some(id) = chosen {
            if let Some(earlier) = self.pools[pool].breaker.trial.replace(id) {
                self.nodes[earlier].summoned = false;
            }
            self.nodes[id].summoned = true;
            self.touch(id);
        }
    }

    pub(super) fn set_breaker(&mut self, pool: PoolId, open: Option<OpenBreaker>) {
        self.pools[pool].breaker.open = open;
        self.memory_changed = true;
        if let Some(open) = open {
            self.set_timer(open.trial_at, Timer::Pool(pool));
        }
        self.touch_pool(pool);
    }

    /// The node's new VM has failed in this way.
    pub(super) fn count_failure(&mut self, id: NodeId, cause: BreakerCause) {
        let (pool, now) = (self.nodes[id].pool, self.now);
        let fact = self.vm_mut(id).fact;
        let state = &mut self.pools[pool];
        let breaker = &mut state.breaker;
        if fact.created_at < breaker.counts_from || fact.started_at.is_none() {
            return;
        }
        breaker.failures[cause as usize] += 1;
        let (failures, pause) = (breaker.failures[cause as usize], state.config.breaker.trial_after);
        if breaker.open.is_none() && failures >= state.config.breaker.failures {
            let open = OpenBreaker { since: now, cause, failures, trial_at: now + pause, trials: 0 };
            self.set_breaker(pool, Some(open));
            let text = format!("{}; one node will be tried in {pause}", cause.describe(failures));
            self.note_pool(pool, Note::BreakerOpen, text);
        }
    }

    /// A VM made at `created_at` has got past the point at which others fail for this `cause`.
    pub(super) fn count_success(&mut self, pool: PoolId, created_at: Time, cause: BreakerCause) {
        let breaker = &mut self.pools[pool].breaker;
        match breaker.open {
            Some(open) if open.cause == cause && created_at > open.since => {
                let why = match cause {
                    BreakerCause::NeverRegistered => "a new VM has registered",
                    BreakerCause::Drained => "a new VM has run a job",
                };
                self.close_breaker(pool, why);
            }
            Some(_) => {}
            None => breaker.failures[cause as usize] = 0,
        }
    }

    /// The node is up and idle, and its VM has had no job. If it is a trial, only a job can prove it, and the
    /// jobs that pend may all need more nodes. So the pool opens, until the next failure.
    pub(super) fn await_trial_job(&mut self, id: NodeId) {
        let (pool, idle_since) = (self.nodes[id].pool, self.nodes[id].idle_since);
        let created_at = self.vm_mut(id).fact.created_at;
        let is_trial = |open: OpenBreaker| open.cause == BreakerCause::Drained && created_at > open.since;
        if self.pools[pool].breaker.open.is_some_and(is_trial)
            && self.due(id, idle_since + TRIAL_JOB_TIMEOUT.min(self.idle_timeout(pool)))
        {
            self.close_breaker(
                pool,
                "no job came to the trial node; one more failure opens the breaker again",
            );
            let state = &mut self.pools[pool];
            state.breaker.failures[BreakerCause::Drained as usize] = state.config.breaker.failures - 1;
            state.breaker.counts_from = created_at;
        }
    }

    pub(super) fn close_breaker(&mut self, pool: PoolId, why: &str) {
        let fresh = BreakerState { counts_from: self.now, ..BreakerState::default() };
        let old = std::mem::replace(&mut self.pools[pool].breaker, fresh);
        if let Some(trial) = old.trial {
            self.nodes[trial].summoned = false;
        }
        if old.open.is_some() {
            self.set_breaker(pool, None);
            self.note_pool(pool, Note::BreakerClosed, why);
        }
    }
}
