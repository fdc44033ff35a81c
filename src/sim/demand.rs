//! Demand in nodes, and more or less of it.

use std::collections::BTreeMap;

use super::{Fate, Outcome, Scheduler};
use crate::policy::Partition;
use crate::time::Time;
use crate::trace::job::{Job, Trace};

/// A node, in the units of [`Work::size`].
pub(crate) const NODE: u32 = 1 << 10;

/// A job that finished.
pub(crate) struct Work<'a> {
    pub job: &'a Job,
    pub start: Time,
    pub partition: &'a Partition,
    /// A job that shares its nodes counts for its part of their processors, rounded down.
    pub size: u32,
}

impl Outcome {
    pub(crate) fn work(&self) -> impl Iterator<Item = Work<'_>> {
        let (setup, policy) = (&self.setup, &self.setup.policy);
        let default = &policy.partitions[policy.default_partition()];
        let route = |name: &str| {
            let partition = policy.partition(name).unwrap_or(default);
            // The largest, so that a lower bound stays one.
            let largest = partition.pools.iter().map(|pool| policy.pools[*pool].shape().cpus).max();
            (partition, setup.cores_per_node.or(largest).unwrap_or(1).max(1))
        };
        let routes: Vec<_> = setup.trace.names.all().iter().map(|name| route(name)).collect();
        let finished =
            setup.trace.jobs.iter().zip(&self.results).filter(|(_, result)| result.fate == Fate::Completed);
        finished.map(move |(job, result)| {
            let (partition, cpus) = routes[job.partition.index()];
            let size = match setup.scheduler != Scheduler::Slurm || job.exclusive || partition.exclusive {
                true => result.nodes.saturating_mul(NODE),
                false => (u64::from(job.cpus) * u64::from(NODE) / u64::from(cpus)) as u32,
            };
            Work { job, start: result.start, partition, size }
        })
    }
}

/// The same days with `factor` times the work: jobs are repeated or left out at even intervals, within each
/// class of size.
pub(crate) fn scaled(trace: &Trace, factor: f64) -> Trace {
    let mut owed: BTreeMap<u32, f64> = BTreeMap::new();
    let mut jobs = Vec::new();
    for job in &trace.jobs {
        let work = i128::from(job.run.millis()) * i128::from(job.cpus);
        let owed = owed.entry(work.max(1).ilog2()).or_default();
        let copies = (factor + *owed / work as f64).round().clamp(factor.floor(), factor.ceil());
        *owed += (factor - copies) * work as f64;
        jobs.extend(std::iter::repeat_n(*job, copies as usize));
    }
    Trace {
        jobs,
        names: trace.names.clone(),
        skipped: trace.skipped.clone(),
        format: trace.format,
        notes: Vec::new(),
    }
}
