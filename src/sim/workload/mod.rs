//! Generates a trace for a cluster that has no history.
//!
//! The same table and seed give the same jobs. Each purpose has its own random stream, so changing
//! run times, say, leaves arrivals and sizes as they were.

mod arrivals;
mod distribution;
mod spec;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::time::Span;
use crate::trace::job::{Format, Job, JobId, MAX_JOBS, Names, Skipped, Trace};
use arrivals::Arrivals;
pub use distribution::Distribution;
pub use spec::{Bursts, Class, Workload};

/// How long a number of jobs may take to arrive: a century.
const MAX_HORIZON: Span = Span::from_hours(36_500 * 24);

#[derive(Debug, thiserror::Error)]
#[error("workload.{key}: {problem}")]
pub struct WorkloadError {
    pub key: String,
    pub problem: String,
}

impl WorkloadError {
    fn new(key: &str, problem: &str) -> WorkloadError {
        WorkloadError { key: key.into(), problem: problem.into() }
    }
}

/// The numbers are part of every golden result. They start high to stay clear of other users of a seed.
#[derive(Clone, Copy)]
enum Purpose {
    Arrivals = 0x1000,
    Classes,
    BurstStarts,
    BurstShapes,
    Sizes,
    Runs,
}

impl Purpose {
    fn stream(self, seed: u64) -> ChaCha8Rng {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(self as u64);
        random
    }
}

pub fn generate(workload: &Workload, seed: u64) -> Result<Trace, WorkloadError> {
    workload.check()?;
    let too_many = || {
        let problem = format!("it gives over the limit of {MAX_JOBS} jobs; shorten it, or set jobs");
        WorkloadError::new("duration", &problem)
    };
    let horizon = workload.duration.unwrap_or(MAX_HORIZON);
    if workload.jobs.is_none() && workload.jobs_per_hour * horizon.secs_f64() / 3600.0 > MAX_JOBS as f64 {
        return Err(too_many());
    }
    let mut arrivals = Arrivals::new(workload, seed)?;
    let (mut sizes, mut runs) = (Purpose::Sizes.stream(seed), Purpose::Runs.stream(seed));
    let mut names = Names::default();
    let labels: Vec<_> = workload
        .classes
        .iter()
        .map(|class| (names.intern(&class.partition), names.intern(&class.name)))
        .collect();

    let mut jobs = Vec::new();
    while Some(jobs.len()) != workload.jobs {
        let (offset_s, index) = arrivals.draw();
        if offset_s >= horizon.secs() {
            if workload.duration.is_some() {
                break;
            }
            let problem = format!("they take over the limit of {horizon} to arrive; raise jobs_per_hour");
            return Err(WorkloadError::new("jobs", &problem));
        }
        if jobs.len() == MAX_JOBS {
            return Err(too_many());
        }
        let class = &workload.classes[index];
        let (nodes, cpus) = class.size(&mut sizes);
        let (run, limit) = class.run_and_limit(&mut runs);
        let submit = Workload::START + Span::from_secs(offset_s);
        jobs.push(Job {
            limit: limit.unwrap_or(run),
            has_limit: limit.is_some(),
            nodes,
            cpus,
            widest_cpus: cpus,
            memory_mib: class.memory_mib,
            gpus: class.gpus,
            exclusive: class.exclusive.unwrap_or(nodes > 0),
            requeueable: class.requeue.unwrap_or(true),
            partition: labels[index].0,
            account: labels[index].1,
            ..Job::new(JobId::Plain(jobs.len() as u32 + 1), submit, run)
        });
    }
    Ok(Trace { jobs, names, skipped: Skipped::default(), format: Format::Generated, notes: Vec::new() })
}

impl Class {
    /// Nodes and CPUs, as [`Job`] counts them.
    fn size(&self, random: &mut ChaCha8Rng) -> (u32, u32) {
        if let Some(cpus) = &self.cpus {
            return (0, cpus.draw(random));
        }
        let nodes = self.nodes.as_ref().map_or(1, |nodes| nodes.draw(random));
        (nodes, nodes)
    }

    fn run_and_limit(&self, random: &mut ChaCha8Rng) -> (Span, Option<Span>) {
        let run_s = self.run.draw(random);
        let scaled = self.limit_factor.map(|factor| Span::from_secs_f64((f64::from(run_s) * factor).round()));
        let limit = scaled.into_iter().chain(self.limit).min().map(|limit| Span::from_secs(limit.secs()));
        let run = Span::from_secs(run_s.into());
        (limit.map_or(run, |limit| run.min(limit)), limit)
    }
}

#[cfg(test)]
mod tests;
