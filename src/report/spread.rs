//! The summary of a set of durations. Percentiles are exact, by nearest rank.

use serde::{Deserialize, Serialize};

use crate::time::Span;

/// In seconds. All zero for an empty set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub total: f64,
    pub mean: f64,
    pub p50: f64,
    pub p95: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(mut spans: Vec<Span>) -> Spread {
        let count = spans.len();
        if count == 0 {
            return Spread::default();
        }
        let millis: i128 = spans.iter().map(|span| i128::from(span.millis())).sum();
        let mut percentile =
            |share: usize| spans.select_nth_unstable((count * share).div_ceil(100) - 1).1.secs_f64();
        Spread {
            total: millis as f64 / 1000.0,
            mean: (millis as f64 / count as f64).round() / 1000.0,
            p50: percentile(50),
            p95: percentile(95),
            max: percentile(100),
        }
    }

    /// Each figure's mean over several runs.
    pub fn mean_of(all: &[Spread]) -> Spread {
        let mean = |figure: fn(&Spread) -> f64| {
            (all.iter().map(figure).sum::<f64>() / all.len() as f64 * 1000.0).round() / 1000.0
        };
        Spread {
            total: mean(|one| one.total),
            mean: mean(|one| one.mean),
            p50: mean(|one| one.p50),
            p95: mean(|one| one.p95),
            max: mean(|one| one.max),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_members_of_the_set() {
        let spread = Spread::of((1..=40).rev().map(Span::from_secs).collect());
        assert_eq!(spread, Spread { total: 820.0, mean: 20.5, p50: 20.0, p95: 38.0, max: 40.0 });
    }
}
