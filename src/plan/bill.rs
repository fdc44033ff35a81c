//! What one run leaves behind for the planner: enough to price any commitment, and to bound its cost.

use serde::{Deserialize, Serialize};

use crate::policy::commitment::Commitment;
use crate::report::{Ledger, Load, Parts, Steps};
use crate::sim::demand::NODE;
use crate::sim::{Outcome, ledger};
use crate::time::{Span, Time};
use crate::world::Timing;

#[derive(Clone, Serialize, Deserialize)]
pub struct PoolBill {
    /// Before any commitment.
    own: Ledger,
    others: Ledger,
    load: Load,
    period_s: f64,
    /// For the first node, the second and so on: the fewest seconds that it could be rented for.
    /// `None` if the pool shares a partition, as its jobs could then have run elsewhere.
    layers_s: Option<Vec<i64>>,
}

impl PoolBill {
    pub fn of(outcome: &Outcome, pool: usize) -> PoolBill {
        let (pools, period) = (&outcome.setup.policy.pools, &outcome.period);
        let others = pools.iter().zip(&outcome.ledgers).enumerate().filter(|(index, _)| *index != pool);
        PoolBill {
            own: outcome.ledgers[pool].ledger.clone(),
            others: ledger::settle(others.map(|(_, pair)| pair), period),
            load: outcome.ledgers[pool].load(&pools[pool].commitment, period),
            period_s: (period.end - period.start).secs_f64(),
            layers_s: layers(outcome, pool),
        }
    }

    /// Of the whole cluster.
    pub fn cost(&self, commitment: &Commitment, count: u32, usd_per_hour: f64) -> Parts {
        let mut ledger = self.others.clone();
        ledger::commit(&mut ledger, &self.own, commitment, self.load.cover(count, usd_per_hour));
        ledger.cost()
    }

    /// Each layer is rented at `paid`, or held for the whole period at `standing`, whichever costs less.
    pub fn lower_bound(&self, paid: Option<f64>, standing: Option<f64>) -> Option<f64> {
        let layer = |seconds: &i64| {
            let ways =
                [paid.map(|price| price * *seconds as f64), standing.map(|price| price * self.period_s)];
            ways.into_iter().flatten().reduce(f64::min)
        };
        Some(
            self.others.cost().total
                + self.layers_s.as_ref()?.iter().map(layer).sum::<Option<f64>>()? / 3600.0,
        )
    }
}

/// Cuts the running jobs into layers one node high. Knowing the future, a gap in a layer costs its length
/// or a restart, whichever is less.
fn layers(outcome: &Outcome, pool: usize) -> Option<Vec<i64>> {
    let policy = &outcome.setup.policy;
    if policy.partitions.iter().any(|partition| partition.pools.contains(&pool) && partition.pools.len() > 1)
    {
        return None;
    }
    let timing = outcome.setup.cloud.timing.over(Timing::simulator());
    let staging = if policy.pools[pool].datasets.is_empty() { Span::ZERO } else { timing.staging.median() };
    let restart = timing.boot.median() + staging + timing.delete.median();
    let mut busy = Steps::default();
    for work in outcome.work().filter(|work| work.partition.pools == [pool]) {
        busy.add(work.start..work.start + work.job.run, work.size);
    }
    // For each layer, its time so far and when it last filled or emptied.
    let (mut layers, mut level, mut end): (Vec<(Span, Time)>, _, _) = (Vec::new(), 0, Time::EPOCH);
    for (during, size) in busy.stretches() {
        let (now, wanted) = (during.start, size.div_ceil(NODE as usize));
        layers.resize(layers.len().max(wanted), (Span::ZERO, now));
        let most = if wanted > level { restart } else { Span::MAX };
        for (total, since) in &mut layers[level.min(wanted)..level.max(wanted)] {
            (*total, *since) = (*total + (now - *since).min(most), now);
        }
        (level, end) = (wanted, during.end);
    }
    layers[..level].iter_mut().for_each(|(total, since)| *total += end - *since);
    Some(layers.into_iter().map(|(total, _)| total.secs()).collect())
}
