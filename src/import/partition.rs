//! From the Toolkit's partitions to ours. Its timeouts belong to partitions, and ours to pools.

use std::collections::BTreeMap;

use super::draft::{Draft, PartitionDraft};
use super::fates;
use super::functions::whole;
use super::settings::Settings;
use crate::machines::Capacity;
use crate::time::Span;

/// The Toolkit's cluster-wide value for all three timings.
pub(super) const DEFAULT_SECS: u32 = 300;

pub(super) struct Partition {
    draft: PartitionDraft,
    resume_timeout: Option<Span>,
    suspend_time: Span,
    suspend_timeout: Option<Span>,
}

/// `implied` are the keys of the partition's line that `partition_conf` may override.
pub(super) fn read(
    settings: &mut Settings<'_>,
    pools: Vec<String>,
    exclusive: bool,
    implied: Vec<(&str, String)>,
) -> Partition {
    let mut conf: BTreeMap<String, String> =
        implied.into_iter().map(|(key, value)| (key.into(), value)).collect();
    for (key, value) in settings.pairs("partition_conf") {
        conf.retain(|earlier, _| !earlier.eq_ignore_ascii_case(&key));
        conf.extend(value.map(|value| (key, value)));
    }
    let mut remove = |key: &str| {
        let written = conf.keys().find(|written| written.eq_ignore_ascii_case(key))?.clone();
        conf.remove(&written)
    };
    let [resume_timeout, suspend_time, suspend_timeout] = ["ResumeTimeout", "SuspendTime", "SuspendTimeout"]
        .map(|key| {
            let value = remove(key)?;
            let never = key == "SuspendTime" && ["-1", "INFINITE"].contains(&value.to_uppercase().as_str());
            let span = value
                .parse::<u32>()
                .ok()
                .map(|secs| Span::from_secs(secs.into()))
                .or(never.then_some(Span::MAX));
            if span.is_none() {
                settings.error(format!("has a {key} of {value:?}; give a number of seconds"));
            }
            span
        });
    let default =
        remove("Default").is_some_and(|value| ["YES", "TRUE"].contains(&value.to_uppercase().as_str()));
    if remove("Nodes").is_some() {
        settings
            .findings
            .leave(settings.path("partition_conf.Nodes"), "Replaced by the nodes of the partition's pools");
    }
    let name = settings.required("partition_name");
    Partition {
        draft: PartitionDraft { name, pools, default, exclusive, conf },
        resume_timeout,
        suspend_time: suspend_time.unwrap_or(Span::from_secs(DEFAULT_SECS.into())),
        suspend_timeout,
    }
}

/// Adds the partitions. Like Slurm, a pool that is in several takes the longest of each timing.
pub(super) fn install(draft: &mut Draft, partitions: Vec<Partition>, cluster: &mut Settings<'_>) {
    let parameters = cluster.section("cloud_parameters");
    let [resume_timeout, suspend_timeout] = ["resume_timeout", "suspend_timeout"].map(|key| {
        let stated = parameters.as_ref().and_then(|all| whole(&all.peek(key).ok()?).ok());
        Span::from_secs(stated.unwrap_or(DEFAULT_SECS).into())
    });
    parameters.into_iter().for_each(|parameters| parameters.finish(fates::IN_SLURM_CONF));
    let flexible: Vec<String> = draft
        .pools
        .iter()
        .filter(|pool| {
            pool.rung.as_ref().is_some_and(|rung| rung["kind"].as_str() == Some(Capacity::FlexStart.name()))
        })
        .map(|pool| pool.name.clone())
        .collect();
    for pool in &mut draft.pools {
        let homes = || partitions.iter().filter(|home| home.draft.pools.contains(&pool.name));
        pool.idle_timeout = homes().filter(|home| !home.draft.exclusive).map(|home| home.suspend_time).max();
        pool.shared_placement = pool.idle_timeout.is_some();
        // Beside a flex-start nodeset, the timeout is for the queue and says nothing of a boot.
        let timed = homes().filter(|home| !home.draft.pools.iter().any(|name| flexible.contains(name)));
        pool.boot_timeout = timed.map(|home| home.resume_timeout.unwrap_or(resume_timeout)).max();
        pool.boot_timeout = pool.boot_timeout.map(|timeout| timeout.min(Span::from_hours(17)));
    }
    draft.suspend_timeout =
        partitions.iter().map(|home| home.suspend_timeout.unwrap_or(suspend_timeout)).max();
    for Partition { draft: partition, .. } in partitions {
        if draft.partitions.iter().any(|other| other.name == partition.name && !other.name.is_empty()) {
            cluster.findings.error(format!("two partitions are named `{}`; rename one", partition.name));
        }
        draft.partitions.push(partition);
    }
}
