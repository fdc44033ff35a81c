//! A simulation beside the history that it replayed.

use serde::Serialize;

use super::summary::rough;
use super::{Fate, Outcome};
use crate::report::Spread;
use crate::report::html::number;
use crate::report::rounded;
use crate::time::Span;

#[derive(Clone, Copy, Serialize)]
pub struct Pair {
    actual: f64,
    simulated: f64,
    /// As a fraction of the actual figure; none if that is zero.
    error: Option<f64>,
}

impl Pair {
    fn new(actual: f64, simulated: f64) -> Pair {
        Pair { actual, simulated, error: (actual > 0.0).then(|| rounded(simulated / actual - 1.0)) }
    }
}

/// Over the jobs that have a recorded wait and finished in the simulation.
#[derive(Serialize)]
pub struct Actual {
    jobs: usize,
    mean_wait_s: Pair,
    p50_wait_s: Pair,
    p95_wait_s: Pair,
    max_wait_s: Pair,
    /// Nodes times run time, job by job.
    node_s: Pair,
    makespan_s: Pair,
    /// How far each job's wait is off, either way.
    wait_error_s: Spread,
}

impl Actual {
    pub const HEADER: [&str; 4] = ["", "Recorded", "Simulated", "Error"];

    pub fn of(outcome: &Outcome) -> Actual {
        let (mut waits, mut errors) = ([Vec::new(), Vec::new()], Vec::new());
        let (mut node_s, mut ends) = ([0.0; 2], [outcome.first_arrival; 2]);
        for (job, result) in outcome.setup.trace.jobs.iter().zip(&outcome.results) {
            let Some(recorded) = job.recorded_wait_s.filter(|_| result.fate == Fate::Completed) else {
                continue;
            };
            let (recorded, simulated) = (Span::from_secs(recorded.into()), result.start - job.submit);
            // A record that gives only processors says nothing of nodes.
            let nodes = if job.nodes > 0 { job.nodes } else { result.nodes };
            for (side, (wait, nodes)) in
                [(recorded, nodes), (simulated, result.nodes)].into_iter().enumerate()
            {
                waits[side].push(wait);
                node_s[side] += job.run.secs_f64() * f64::from(nodes);
                ends[side] = ends[side].max(job.submit + wait + job.run);
            }
            errors.push(recorded.max(simulated) - recorded.min(simulated));
        }
        let [recorded, simulated] = waits.map(Spread::of);
        let makespans = ends.map(|end| (end - outcome.first_arrival).secs_f64());
        Actual {
            jobs: errors.len(),
            mean_wait_s: Pair::new(recorded.mean, simulated.mean),
            p50_wait_s: Pair::new(recorded.p50, simulated.p50),
            p95_wait_s: Pair::new(recorded.p95, simulated.p95),
            max_wait_s: Pair::new(recorded.max, simulated.max),
            node_s: Pair::new(node_s[0], node_s[1]),
            makespan_s: Pair::new(makespans[0], makespans[1]),
            wait_error_s: Spread::of(errors),
        }
    }

    pub fn rows(&self) -> Vec<Vec<String>> {
        let row = |label: &str, pair: Pair, show: fn(f64) -> String| {
            let error = pair.error.map_or(String::new(), |error| format!("{:+.1}%", error * 100.0));
            vec![label.to_owned(), show(pair.actual), show(pair.simulated), error]
        };
        vec![
            row("Mean wait", self.mean_wait_s, rough),
            row("Median wait", self.p50_wait_s, rough),
            row("p95 wait", self.p95_wait_s, rough),
            row("Longest wait", self.max_wait_s, rough),
            row("Node-hours of jobs", self.node_s, |seconds| number(seconds / 3600.0, 1)),
            row("Makespan", self.makespan_s, rough),
        ]
    }

    pub fn note(&self) -> String {
        format!(
            "Of {} jobs, half have a wait within {} of the recorded one, and 95% within {}. This tests the model \
             only if the policy describes the machine that ran them.",
            number(self.jobs as f64, 0),
            rough(self.wait_error_s.p50),
            rough(self.wait_error_s.p95)
        )
    }
}
