//! When jobs arrive: a Poisson stream and bursts, both following the week's rhythm, in time order.
//!
//! A stream runs at a constant rate on a clock that the rhythm then stretches, hour by hour. So the
//! rhythm moves arrivals within a week and leaves the week's mean alone.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand_chacha::ChaCha8Rng;

use super::distribution::{Weights, exponential};
use super::{Purpose, Workload, WorkloadError};

const HOURS_A_WEEK: usize = 7 * 24;

struct Poisson {
    random: ChaCha8Rng,
    per_hour: f64,
    /// On the unstretched clock.
    weeks: f64,
    /// Seconds from the start; infinite at a rate of zero.
    next_s: f64,
}

impl Poisson {
    fn new(random: ChaCha8Rng, per_hour: f64, rhythm: &Weights) -> Poisson {
        let mut stream = Poisson { random, per_hour, weeks: 0.0, next_s: f64::INFINITY };
        stream.advance(rhythm);
        stream
    }

    fn advance(&mut self, rhythm: &Weights) {
        self.weeks += exponential(&mut self.random) / (self.per_hour * HOURS_A_WEEK as f64);
        self.next_s = if self.weeks.is_finite() {
            let (hour, through) = rhythm.locate(self.weeks.fract());
            ((self.weeks.floor() * HOURS_A_WEEK as f64 + hour as f64 + through) * 3600.0).floor()
        } else {
            f64::INFINITY
        };
    }
}

/// A burst under way, ordered by its next arrival.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Burst {
    next_s: i64,
    start_s: i64,
    class: usize,
    jobs: u32,
    arrived: u32,
}

pub(super) struct Arrivals<'a> {
    workload: &'a Workload,
    rhythm: Weights,
    classes: Weights,
    singles: Poisson,
    single_classes: ChaCha8Rng,
    burst_starts: Poisson,
    burst_shapes: ChaCha8Rng,
    bursts: BinaryHeap<Reverse<Burst>>,
}

impl<'a> Arrivals<'a> {
    pub fn new(workload: &'a Workload, seed: u64) -> Result<Arrivals<'a>, WorkloadError> {
        let weights = |key, weights: &[f64]| {
            Weights::new(weights.iter().copied()).map_err(|problem| WorkloadError::new(key, &problem))
        };
        let daily = workload.daily.as_deref().unwrap_or(&[1.0]);
        let weekly = workload.weekly.as_deref().unwrap_or(&[1.0; 7]);
        weights("daily", daily)?;
        weights("weekly", weekly)?;
        let hours: Vec<_> =
            (0..HOURS_A_WEEK).map(|hour| weekly[hour / 24] * daily[hour % 24 * daily.len() / 24]).collect();
        let rhythm = weights("daily", &hours)?;
        let shares: Vec<_> = workload.classes.iter().map(|class| class.weight).collect();
        let bursts_per_hour = workload.bursts.as_ref().map_or(0.0, |bursts| 3600.0 / bursts.every.secs_f64());
        Ok(Arrivals {
            workload,
            classes: weights("class.weight", &shares)?,
            singles: Poisson::new(Purpose::Arrivals.stream(seed), workload.jobs_per_hour, &rhythm),
            single_classes: Purpose::Classes.stream(seed),
            burst_starts: Poisson::new(Purpose::BurstStarts.stream(seed), bursts_per_hour, &rhythm),
            burst_shapes: Purpose::BurstShapes.stream(seed),
            bursts: BinaryHeap::new(),
            rhythm,
        })
    }

    /// The next arrival: seconds from the start, and its class. The stream never ends.
    pub fn draw(&mut self) -> (i64, usize) {
        let single_s = self.singles.next_s as i64;
        if let Some(bursts) = &self.workload.bursts {
            let start_s = self.burst_starts.next_s as i64;
            if start_s < self.bursts.peek().map_or(single_s, |burst| burst.0.next_s.min(single_s)) {
                let class = self.classes.pick(&mut self.burst_shapes);
                let jobs = bursts.jobs.draw(&mut self.burst_shapes);
                self.bursts.push(Reverse(Burst { next_s: start_s, start_s, class, jobs, arrived: 0 }));
                self.burst_starts.advance(&self.rhythm);
            }
            if self.bursts.peek().is_some_and(|burst| burst.0.next_s < single_s)
                && let Some(Reverse(mut burst)) = self.bursts.pop()
            {
                let arrival = (burst.next_s, burst.class);
                burst.arrived += 1;
                burst.next_s =
                    burst.start_s + bursts.over.secs() * i64::from(burst.arrived) / i64::from(burst.jobs);
                if burst.arrived < burst.jobs {
                    self.bursts.push(Reverse(burst));
                }
                return arrival;
            }
        }
        self.singles.advance(&self.rhythm);
        (single_s, self.classes.pick(&mut self.single_classes))
    }
}
