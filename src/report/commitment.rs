//! A commitment: paid for every hour, and a discount that floats over whichever VMs are running.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Steps;
use crate::time::{Span, Time};

/// How long there were so many nodes that a commitment could cover. It prices a commitment of any size.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    period_ms: i64,
    /// Those outside the period too.
    node_ms: i128,
    /// Within the period, by the number of nodes.
    ms_at: Vec<i64>,
}

/// What one commitment did over a period.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cover {
    pub usd_per_hour: f64,
    /// Of the node-time that it could cover.
    pub share: f64,
    /// Node-milliseconds that were paid for, with nothing running.
    pub(super) unused_ms: i128,
}

impl Load {
    /// `steps` counts on-demand VMs and reserved slots, filled or not; `period` is when the commitment is paid.
    pub fn of(steps: &mut Steps, period: Range<Time>) -> Load {
        let mut load = Load { period_ms: (period.end - period.start).millis(), ..Load::default() };
        for (during, count) in steps.stretches() {
            load.node_ms += i128::from((during.end - during.start).millis()) * count as i128;
            load.ms_at.resize(load.ms_at.len().max(count + 1), 0);
            let within = during.end.min(period.end) - during.start.max(period.start);
            load.ms_at[count] += within.max(Span::ZERO).millis();
        }
        load
    }

    pub fn cover(&self, count: u32, usd_per_hour: f64) -> Cover {
        let each = (0..).zip(&self.ms_at).map(|(nodes, ms)| i128::from(*ms) * i128::from(count.min(nodes)));
        let covered: i128 = each.sum();
        let unused_ms = i128::from(self.period_ms) * i128::from(count) - covered;
        Cover { usd_per_hour, share: covered as f64 / self.node_ms.max(1) as f64, unused_ms }
    }
}

impl Cover {
    /// The mean price of a node-hour that would have cost `full_price`.
    pub fn rate(&self, full_price: f64) -> f64 {
        self.share * self.usd_per_hour + (1.0 - self.share) * full_price
    }
}
