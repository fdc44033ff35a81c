//! The boot breaker: a pool whose new instances keep failing gets no more, apart from one trial at a time.

use std::sync::Arc;

use crate::engine::Engine;
use crate::engine::event::Power;
use crate::engine::fleet::{NodeId, PoolId};
use crate::engine::nodes::{Role, Stage};
use crate::engine::record::EventKind;
use crate::engine::timers::Timer;
use crate::time::{Span, Time};

const MAX_TRIAL_DELAY: Span = Span::from_hours(6);
/// How long a trial node waits for a job that would prove it.
const TRIAL_JOB_TIMEOUT: Span = Span::from_mins(1);

/// How a pool's new instances have failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

#[derive(Debug, Default)]
pub(in crate::engine) struct BreakerState {
    /// Failures in a row, by cause. A registration ends the first series, and a job that runs well the second.
    failures: [u32; 2],
    /// Only instances created since then are counted.
    counts_from: Option<Time>,
    pub open: Option<OpenBreaker>,
    trial: Option<Trial>,
}

/// The one node that may get an instance while the breaker is open.
#[derive(Clone, Copy, Debug)]
struct Trial {
    node: NodeId,
    started: bool,
}

impl BreakerState {
    pub fn reason(&self) -> Option<Arc<str>> {
        let OpenBreaker { cause, failures, .. } = self.open?;
        Some(format!("boot breaker open: {}; see `ebbtide status`", cause.describe(failures)).into())
    }

    /// Why these nodes get no instances, unless the breaker is closed or they are its trial.
    pub fn refusal(&self, nodes: &[NodeId]) -> Option<Arc<str>> {
        self.reason().filter(|_| nodes.iter().any(|id| self.trial.is_none_or(|trial| trial.node != *id)))
    }

    /// The trial node, until Slurm powers it up.
    pub fn unstarted_trial(&self) -> Option<NodeId> {
        self.trial.filter(|trial| !trial.started).map(|trial| trial.node)
    }

    pub fn observe_start(&mut self, id: NodeId) {
        self.trial.iter_mut().for_each(|trial| trial.started |= trial.node == id);
    }
}

impl Engine {
    pub(in crate::engine) fn start_trial(&mut self, pool: PoolId) {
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
                && !node.is_set_aside()
                && !node.has_instance()
        };
        let busy =
            state.breaker.trial.is_some_and(|trial| self.nodes[trial.node].view.power == Power::PoweringUp);
        let chosen = self.fleet.nodes_of(pool).find(usable).filter(|_| !busy);
        open.trials += u32::from(chosen.is_some());
        let first = state.config.breaker.trial_after;
        open.trial_at = self.now + (first * (1 << open.trials.min(16))).min(MAX_TRIAL_DELAY.max(first));
        self.set_breaker(pool, Some(open));
        if let Some(id) = chosen {
            self.pools[pool].breaker.trial = Some(Trial { node: id, started: false });
            self.mark_dirty(id);
        }
    }

    pub(in crate::engine) fn set_breaker(&mut self, pool: PoolId, open: Option<OpenBreaker>) {
        self.pools[pool].breaker.open = open;
        self.persistent_changed = true;
        if let Some(open) = open {
            self.set_timer(open.trial_at, Timer::Pool(pool));
        }
        self.mark_pool_dirty(pool);
    }

    /// The node's new instance has failed in this way.
    pub(in crate::engine) fn count_failure(&mut self, id: NodeId, cause: BreakerCause) {
        let (pool, now) = (self.nodes[id].pool, self.now);
        let Some(fact) = self.instance(id).map(|instance| instance.fact) else { return };
        let has_run = fact.started_at.is_some() || !matches!(self.nodes[id].stage, Stage::Starting { .. });
        let state = &mut self.pools[pool];
        let breaker = &mut state.breaker;
        if Some(fact.created_at) < breaker.counts_from || !has_run {
            return;
        }
        breaker.failures[cause as usize] += 1;
        let (failures, delay) = (breaker.failures[cause as usize], state.config.breaker.trial_after);
        if breaker.open.is_none() && failures >= state.config.breaker.failures {
            let open = OpenBreaker { since: now, cause, failures, trial_at: now + delay, trials: 0 };
            self.set_breaker(pool, Some(open));
            let text = format!("{}; one node will be tried in {delay}", cause.describe(failures));
            self.note_pool(pool, EventKind::BreakerOpen, text);
        }
    }

    /// An instance made at `created_at` has got past the point at which others fail for this `cause`.
    pub(in crate::engine) fn count_success(&mut self, pool: PoolId, created_at: Time, cause: BreakerCause) {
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

    /// The node is up and idle, and its instance, made at `created_at`, has had no job. If it is a trial, only a job can prove it, and the
    /// jobs that pend may all need more nodes. So the pool opens, until the next failure.
    pub(in crate::engine) fn await_trial_job(&mut self, id: NodeId, created_at: Time) {
        let (pool, idle_since) = (self.nodes[id].pool, self.nodes[id].seen.idle_since);
        let is_trial = |open: OpenBreaker| open.cause == BreakerCause::Drained && created_at > open.since;
        if self.pools[pool].breaker.open.is_some_and(is_trial)
            && self.poll_time(id, idle_since + TRIAL_JOB_TIMEOUT.min(self.idle_timeout(pool)))
        {
            self.close_breaker(
                pool,
                "no job came to the trial node; one more failure opens the breaker again",
            );
            let state = &mut self.pools[pool];
            state.breaker.failures[BreakerCause::Drained as usize] = state.config.breaker.failures - 1;
            state.breaker.counts_from = Some(created_at);
        }
    }

    pub(in crate::engine) fn close_breaker(&mut self, pool: PoolId, why: &str) {
        let fresh = BreakerState { counts_from: Some(self.now), ..BreakerState::default() };
        let old = std::mem::replace(&mut self.pools[pool].breaker, fresh);
        if old.open.is_some() {
            self.set_breaker(pool, None);
            self.note_pool(pool, EventKind::BreakerClosed, why);
        }
    }
}
