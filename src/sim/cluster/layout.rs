//! Pools and partitions as Slurm sees them, and what a job asks of them. Nothing here changes.

use std::ops::Range;

use crate::policy::Policy;
use crate::time::Span;
use crate::trace::job::{Job, Names};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Resources {
    pub cpus: u32,
    pub memory_mib: u32,
    pub gpus: u32,
}

impl Resources {
    pub fn covers(self, wanted: Resources) -> bool {
        self.cpus >= wanted.cpus && self.memory_mib >= wanted.memory_mib && self.gpus >= wanted.gpus
    }
}

/// A job's request, fixed when it arrives.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Need {
    pub partition: u16,
    pub nodes: u32,
    pub each: Resources,
    /// It shares no node.
    pub whole: bool,
    /// [`Span::MAX`] for a job that Slurm knows no limit for.
    pub limit: Span,
}

pub(super) struct Pool {
    pub nodes: Range<u32>,
    pub shape: Resources,
}

pub(super) struct Partition {
    /// Lowest `Weight` first.
    pub pools: Vec<usize>,
    pub exclusive: bool,
}

pub(super) struct Layout {
    pub pools: Vec<Pool>,
    pub partitions: Vec<Partition>,
    /// The partition for each name of the trace that the policy has too.
    routes: Vec<Option<u16>>,
    default: u16,
    textbook: bool,
}

impl Layout {
    pub fn new(policy: &Policy, names: &Names, cores_per_node: Option<u32>, textbook: bool) -> Layout {
        let mut first = 0;
        let pools = policy.pools.iter().map(|pool| {
            let (shape, nodes) = (pool.shape(), first..first + pool.size());
            first = nodes.end;
            let memory_mib = u32::try_from(shape.memory_mib).unwrap_or(u32::MAX);
            Pool {
                nodes,
                shape: Resources { cpus: cores_per_node.unwrap_or(shape.cpus), memory_mib, gpus: shape.gpus },
            }
        });
        let mut routes = vec![None; names.count()];
        let mut partitions = Vec::new();
        for (index, partition) in (0..).zip(&policy.partitions) {
            if let Some(name) = names.find(&partition.name) {
                routes[name.index()] = Some(index);
            }
            let mut pools = partition.pools.clone();
            pools.sort_by_key(|&pool| (policy.pools[pool].node_conf.number("Weight").unwrap_or(1u32), pool));
            partitions.push(Partition { pools, exclusive: partition.exclusive });
        }
        let default = policy.default_partition() as u16;
        Layout { pools: pools.collect(), partitions, routes, default, textbook }
    }

    pub fn pools_of(&self, need: &Need) -> impl Iterator<Item = usize> + Clone {
        let (pools, each) = (&self.partitions[usize::from(need.partition)].pools, need.each);
        pools.iter().copied().filter(move |&pool| self.pools[pool].shape.covers(each))
    }

    /// `None` if the job's partition could never hold it.
    pub fn need_of(&self, job: &Job) -> Option<Need> {
        let partition = self.routes[job.partition.index()].unwrap_or(self.default);
        let mut need = Need { partition, whole: true, limit: job.limit, ..Need::default() };
        if !self.textbook {
            need.each = Resources { cpus: 0, memory_mib: job.memory_mib, gpus: job.gpus.into() };
            need.whole = job.exclusive || self.partitions[usize::from(partition)].exclusive;
            need.limit = if job.has_limit { job.limit } else { Span::MAX };
        }
        let sizes = self.pools_of(&need).map(|pool| &self.pools[pool]).filter(|pool| !pool.nodes.is_empty());
        let sizes = sizes.map(|pool| pool.shape.cpus.max(1));
        // A job that names its nodes waits for large enough ones; one that names processors fits any.
        let cpus = if job.nodes > 0 && !self.textbook { sizes.max() } else { sizes.min() }?;
        need.nodes = job.nodes.max(job.cpus.div_ceil(cpus));
        if !self.textbook {
            need.each.cpus = job.cpus.div_ceil(need.nodes);
        }
        let (mut nodes, mut all_cpus) = (0, 0);
        for pool in self.pools_of(&need).map(|pool| &self.pools[pool]) {
            nodes += pool.nodes.len() as u64;
            all_cpus += pool.nodes.len() as u64 * u64::from(pool.shape.cpus);
        }
        (u64::from(need.nodes) <= nodes && u64::from(job.widest_cpus) <= all_cpus).then_some(need)
    }
}
