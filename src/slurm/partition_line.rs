//! A partition's line in slurm.conf, and the memory that its jobs get when they name none.

use super::conf::{Plan, overridden};
use super::site::is_yes;
use crate::policy::node_conf::number;
use crate::policy::{Partition, Pool};

const DEFAULT_KEYS: [&str; 3] = ["DefMemPerNode", "DefMemPerCPU", "DefMemPerGPU"];

impl Plan<'_> {
    pub(super) fn partition_line(&self, partition: &Partition) -> String {
        let inherits = |key| self.site.partition_defaults.get(key);
        let nodes = self.nodes_of(partition.pools.iter().copied());
        let mut ours = vec![("Nodes", if nodes.is_empty() { "\"\"".to_owned() } else { nodes })];
        // The engine decides when an idle node goes.
        ours.push(("SuspendTime", "INFINITE".into()));
        if inherits("ResumeTimeout").is_some() {
            ours.push(("ResumeTimeout", self.resume_timeout().to_string()));
        }
        if inherits("SuspendTimeout").is_some() || self.site_saves_power() {
            ours.push(("SuspendTimeout", self.policy.slurm.suspend_timeout.secs().to_string()));
        }
        if self.is_default(partition) {
            ours.push(("Default", "YES".into()));
        } else if inherits("Default").is_some_and(is_yes) {
            ours.push(("Default", "NO".into()));
        }
        ours.extend(partition.exclusive.then(|| ("OverSubscribe", "EXCLUSIVE".into())));
        ours.extend(self.memory_default(partition).map(|(key, mib)| (key, mib.to_string())));
        format!("PartitionName={} {}", partition.name, overridden(&ours, &partition.conf))
    }

    pub(super) fn is_default(&self, partition: &Partition) -> bool {
        let yields =
            self.policy.serving.site.keeps_default_partition && self.site.default_partition().is_some();
        partition.default && !yields
    }

    /// Without a default, a job that names no memory takes a whole node's. `None` leaves one that exists in force.
    pub(super) fn memory_default(&self, partition: &Partition) -> Option<(&'static str, u64)> {
        if DEFAULT_KEYS.iter().any(|key| partition.conf.get(key).is_some()) {
            return None;
        }
        let pools = || partition.pools.iter().map(|&at| &self.policy.pools[at]);
        let memory = |pool: &Pool| pool.memory_for_jobs_mib(&self.site.node_defaults);
        // CPUs that are set aside count too: Slurm charges an exclusive job for them, and would reject it.
        let cpus = |pool: &Pool| u64::from(pool.shape().cpus);
        let per_node = pools().map(memory).min()?;
        let per_cpu = pools().map(|pool| memory(pool) / cpus(pool)).min()?;
        match self.site_memory("DefMemPerNode", "DefMemPerCPU") {
            Some(("DefMemPerNode", mib)) => (mib > per_node).then_some(("DefMemPerNode", per_node)),
            Some((_, mib)) if mib <= per_cpu => None,
            _ => {
                let stated =
                    |key| Some((key, partition.conf.get(key).and_then(number).filter(|mib| *mib > 0)?));
                let limit = stated("MaxMemPerNode").or(stated("MaxMemPerCPU"));
                let most = match limit.or_else(|| self.site_memory("MaxMemPerNode", "MaxMemPerCPU")) {
                    Some(("MaxMemPerNode", mib)) => mib / pools().map(cpus).max()?,
                    Some((_, mib)) => mib,
                    None => per_cpu,
                };
                Some(("DefMemPerCPU", per_cpu.min(most).max(1)))
            }
        }
    }

    /// Which of two keys that exclude each other the site has for our partitions, and its MiB.
    ///
    /// Slurm prefers the key per node in a partition, and the key per CPU in the cluster.
    pub(super) fn site_memory(
        &self,
        per_node: &'static str,
        per_cpu: &'static str,
    ) -> Option<(&'static str, u64)> {
        let inherited = [per_node, per_cpu].map(|key| (key, self.site.partition_defaults.get(key)));
        let global = [per_cpu, per_node].map(|key| (key, self.site.get(key)));
        let mut stated =
            inherited.into_iter().chain(global).filter_map(|(key, text)| Some((key, number(text?)?)));
        stated.find(|(_, mib)| *mib > 0)
    }
}
