//! `idle_timeout = "auto"`: learns how soon a pool's idle nodes are wanted again, and what a restart costs.
//!
//! Gaps are measured on the pool's demand, not on its instances, so one that outlasts its instance is seen too. Demand
//! is a stack of one-node layers: a gap opens when it falls below a layer, and closes when it is back.

use std::collections::VecDeque;

use super::offering::Ladder;
use crate::engine::Engine;
use crate::engine::event::Power;
use crate::engine::fleet::{NodeId, PoolId};
use crate::policy::{MAX_RESTART_COST, Pool};
use crate::time::{Span, Time};

/// Timeouts to choose from, in seconds. Each is an eighth more than the last.
const CHOICES: [i64; 96] = {
    let (mut choices, mut at) = ([0; 96], 1);
    while at < choices.len() {
        let last = choices[at - 1];
        choices[at] = last + if last < 8 { 1 } else { last / 8 };
        at += 1;
    }
    choices
};
const FADE_EVERY: Span = Span::from_mins(10);
/// Halves a weight in seven days.
const FADE: f64 = 0.999_312_6;
/// With fewer gaps the timeout is the cost of a restart, which is never worse than twice the best.
const FEWEST_GAPS: f64 = 10.0;
/// How far one boot or shutdown moves its average.
const SAMPLE_WEIGHT: f64 = 0.05;

/// What has been learned of one pool. A driver keeps it across restarts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IdleModel {
    /// For each choice, the gaps that it is the first to bridge: their weight, and their seconds in all.
    pub bridged: Vec<(f64, f64)>,
    /// The weight of gaps that were longer than a restart costs.
    pub outlasted: f64,
    pub faded_at: Time,
    /// Averages, in seconds: a boot's billed part, a job's wait for it, and a shutdown.
    pub boot: Option<f64>,
    pub wait: Option<f64>,
    pub shutdown: Option<f64>,
}

#[derive(Debug, Default)]
pub(in crate::engine) struct Learner {
    model: IdleModel,
    /// Open gaps, oldest first: since when, and of how many layers.
    open: VecDeque<(Time, u32)>,
    /// The change in demand at the latest instant. An end and a start at one instant make no gap.
    latest: (Time, i64),
    /// The one shutdown that is being timed.
    stopping: Option<(NodeId, Time)>,
    timeout: Span,
    /// USD an hour for an instance of the first metered rung.
    price: Option<f64>,
}

impl IdleModel {
    /// In seconds of an idle instance.
    fn restart_cost(&self, pool: &Pool, price: Option<f64>) -> Span {
        let auto = pool.auto_idle.unwrap_or_default();
        let waiting = price.map_or(0.0, |price| self.wait.unwrap_or(0.0) * auto.wait_price / price);
        let measured = self.boot.map(|boot| Span::from_secs_f64(boot + self.shutdown.unwrap_or(0.0)));
        let billed = auto.restart_cost.or(measured).unwrap_or(pool.idle_timeout);
        (billed + Span::from_secs_f64(waiting)).min(MAX_RESTART_COST)
    }

    /// The timeout that would have cost least, up to the cost of a restart.
    fn best_timeout(&self, restart: Span) -> Span {
        let mut missed = self.outlasted + self.bridged.iter().map(|(weight, _)| weight).sum::<f64>();
        if missed < FEWEST_GAPS {
            return restart;
        }
        let (mut idled, mut best) = (0.0, (f64::INFINITY, 0));
        for (&timeout, (weight, seconds)) in CHOICES.iter().zip(&self.bridged) {
            if timeout > restart.secs() {
                break;
            }
            (missed, idled) = (missed - weight, idled + seconds);
            let cost = idled + missed * (timeout as f64 + restart.secs_f64());
            if cost < best.0 {
                best = (cost, timeout);
            }
        }
        Span::from_secs(best.1)
    }

    fn add_gaps(&mut self, length: Span, count: u32) {
        let place = CHOICES.partition_point(|timeout| Span::from_secs(*timeout) < length);
        self.bridged.resize(self.bridged.len().max(place + 1), (0.0, 0.0));
        self.bridged[place].0 += f64::from(count);
        self.bridged[place].1 += f64::from(count) * length.secs_f64();
    }

    fn fade(&mut self, now: Time) {
        let periods = (now - self.faded_at).millis() / FADE_EVERY.millis();
        if periods > 0 {
            let factor = FADE.powi(periods.min(1_000_000) as i32);
            self.bridged.iter_mut().for_each(|gaps| *gaps = (gaps.0 * factor, gaps.1 * factor));
            self.outlasted *= factor;
            self.faded_at += FADE_EVERY * periods;
        }
    }
}

fn average(mean: &mut Option<f64>, sample: Span) {
    let sample = sample.secs_f64().max(0.0);
    *mean = Some(mean.map_or(sample, |mean| mean + (sample - mean) * SAMPLE_WEIGHT));
}

impl Learner {
    /// The learner for a pool's new settings, which keeps what `old` knew.
    pub fn for_pool(pool: &Pool, ladder: &Ladder, old: Option<Box<Learner>>) -> Option<Box<Learner>> {
        let mut learner = pool.auto_idle.map(|_| old.unwrap_or_default())?;
        let metered = (0..ladder.rungs.len()).find(|rung| ladder.class(*rung).is_metered());
        learner.price = pool.rungs[metered.unwrap_or(0)].price.filter(|price| *price > 0.0);
        learner.choose(pool);
        Some(learner)
    }

    fn choose(&mut self, pool: &Pool) {
        self.timeout = self.model.best_timeout(self.model.restart_cost(pool, self.price));
    }

    fn shift(&mut self, now: Time, change: i64, pool: &Pool) {
        if now > self.latest.0 {
            self.settle(now, self.model.restart_cost(pool, self.price));
            self.choose(pool);
        }
        self.latest.1 += change;
    }

    /// Books the latest instant, which is over, and the gaps that no timeout would bridge any more.
    fn settle(&mut self, now: Time, restart: Span) {
        self.model.fade(now);
        let (at, mut change) = std::mem::replace(&mut self.latest, (now, 0));
        if change < 0 {
            self.open.push_back((at, -change as u32));
        }
        while let Some((since, layers)) = self.open.back_mut().filter(|_| change > 0) {
            let closed = (*layers).min(change as u32);
            self.model.add_gaps(at - *since, closed);
            (*layers, change) = (*layers - closed, change - i64::from(closed));
            if *layers == 0 {
                self.open.pop_back();
            }
        }
        while let Some((_, layers)) = self.open.pop_front_if(|(since, _)| now - *since > restart) {
            self.model.outlasted += f64::from(layers);
        }
    }
}

impl Engine {
    /// The timeout in force, whether stated or learned.
    pub fn idle_timeout(&self, pool: PoolId) -> Span {
        let pool = &self.pools[pool];
        pool.learner.as_ref().map_or(pool.config.idle_timeout, |learner| learner.timeout)
    }

    pub fn idle_model(&self, pool: PoolId) -> Option<&IdleModel> {
        self.pools[pool].learner.as_ref().map(|learner| &learner.model)
    }

    /// Gives back what an earlier run learned. Call before the first reading.
    pub fn restore_idle_model(&mut self, pool: PoolId, model: IdleModel) {
        let pool = &mut self.pools[pool];
        if let Some(learner) = &mut pool.learner {
            learner.model = model;
            learner.choose(&pool.config);
        }
    }

    /// The node has just got its first job, or lost its last.
    pub(in crate::engine) fn learn_load(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let stock = self.instance(id).and_then(|instance| instance.fact.stock);
        let pool = &mut self.pools[node.pool];
        // No timeout bears on these, nor on a node that a job leaves before it is up.
        if node.is_standing()
            || stock.is_some_and(|id| pool.keeps_idle(id))
            || (!node.view.busy && node.view.power != Power::On)
        {
            return;
        }
        if let Some(learner) = &mut pool.learner {
            learner.shift(self.now, if node.view.busy { 1 } else { -1 }, &pool.config);
        }
    }

    /// The node's instance, running since `since`, has just registered.
    pub(in crate::engine) fn learn_boot(&mut self, id: NodeId, since: Time) {
        let node = &self.nodes[id];
        let pool = &mut self.pools[node.pool];
        if let Some(learner) = &mut pool.learner {
            let asked_at = node.resume.timer_started_at.map_or(since, |at| at.min(since));
            average(&mut learner.model.boot, self.now - since);
            average(&mut learner.model.wait, self.now - asked_at);
            learner.choose(&pool.config);
        }
    }

    pub(in crate::engine) fn learn_deleting(&mut self, id: NodeId) {
        if let Some(learner) = &mut self.pools[self.nodes[id].pool].learner {
            learner.stopping.get_or_insert((id, self.now));
        }
    }

    pub(in crate::engine) fn learn_gone(&mut self, id: NodeId) {
        if let Some(learner) = &mut self.pools[self.nodes[id].pool].learner
            && let Some((_, since)) = learner.stopping.take_if(|(timed, _)| *timed == id)
        {
            average(&mut learner.model.shutdown, self.now - since);
        }
    }
}
