//! Keeps jobs safe while Slurm's nodes and partitions change: what `slurm-conf --apply` checks, and what it says.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::bail;

use crate::control::{self, Request, Status};
use crate::engine::NodeState;
use crate::policy::Policy;
use crate::slurm::declared::{Change, Declared, NodeLine};
use crate::slurm::guard::{self, Guard};
use crate::slurm::{Client, Conflict, JobRow, Transition, Version, Vms, hostlist};

/// For Slurm to see a prolog end, and to send its job's launch.
const LAUNCH_TIME: Duration = Duration::from_secs(1);
/// Slurm looks every 30 s for jobs whose nodes have come up.
const SWEEP_TIME: Duration = Duration::from_secs(35);

/// Empty if the service is not running.
pub(super) fn known_vms(policy: &Policy) -> Vms {
    let Ok(status) = control::ask::<Status>(&policy.state_dir, &Request::Status) else {
        return Vms::default();
    };
    let mut vms = Vms::default();
    for node in status.nodes.into_iter().filter(|_| status.ready) {
        let is_up = matches!(node.state, NodeState::Idle | NodeState::Draining) && node.zone.is_some();
        if node.state == NodeState::Off {
            vms.without.insert(node.name);
        } else if is_up && node.old_machine_type.is_none() && status.policy.applied == policy.digest {
            vms.current.insert(node.name);
        }
    }
    vms
}

/// From 23.11 a reconfiguration kills every prolog. Slurm then starts the jobs whose nodes are up, and drops their
/// launches as it shuts down. So no job may be allocated or have a prolog; without one, it waits for Slurm's next sweep.
///
/// An older Slurm keeps its prologs, but fails a launch that it sends while it reads its configuration. So no prolog
/// may end meanwhile.
pub(super) async fn pause_launches(
    slurm: &Client,
    policy: &Policy,
    version: Version,
    nodes: &[String],
) -> Guard {
    let stem = format!("ebbtide-reconfigure_{}", policy.cluster);
    // The file is written, so Slurm must be reconfigured even if one of these fails.
    let _ = tokio::time::timeout(SWEEP_TIME, await_sweep(slurm)).await;
    let guard = slurm.guard(&stem, nodes, guard::BRIEF).await.unwrap_or_default();
    let request = if version >= Version(23, 11) { Request::EndPrologs } else { Request::HoldPrologs };
    let _ = control::ask::<()>(&policy.state_dir, &request);
    tokio::time::sleep(LAUNCH_TIME).await;
    guard
}

/// Waits until Slurm has launched the jobs whose nodes are up. Its sweep might otherwise launch one at the very moment
/// of the reconfiguration, and the sweep after this one is half a minute away.
async fn await_sweep(slurm: &Client) -> anyhow::Result<()> {
    let mut booting = HashSet::new();
    for row in slurm.nodes().await? {
        if row.state.has("powering_up") || row.state.has("powered_down") {
            booting.extend(hostlist::expand(&row.nodes)?);
        }
    }
    let mut jobs = slurm.configuring_jobs().await?;
    let is_booting =
        |job: &JobRow| hostlist::expand(&job.nodes).iter().flatten().any(|node| booting.contains(node));
    // The components of a heterogeneous job are launched together.
    let waiting: HashSet<u32> =
        jobs.iter().filter(|job| is_booting(job)).map(|job| job.leader.unwrap_or(job.id)).collect();
    jobs.retain(|job| !waiting.contains(&job.leader.unwrap_or(job.id)));
    while !jobs.is_empty() {
        tokio::time::sleep(LAUNCH_TIME).await;
        let left: HashSet<u32> = slurm.configuring_jobs().await?.iter().map(|job| job.id).collect();
        jobs.retain(|job| left.contains(&job.id));
    }
    Ok(())
}

/// A heterogeneous job's script waits for all its components, but Slurm expects it to run once the first is ready.
/// A restart or a reconfiguration makes that node register without it.
pub(super) async fn waiting_leader_note(slurm: &Client) -> anyhow::Result<Option<String>> {
    let queue = slurm.queue().await?;
    let is_expected = |id: &u32| queue.iter().any(|job| job.id == *id && job.batch && job.state == "RUNNING");
    let leader =
        queue.iter().filter(|job| job.is_configuring()).filter_map(|job| job.leader).find(is_expected);
    Ok(leader.map(|id| {
        format!(
            "Slurm does not have the new configuration yet. The heterogeneous job {id} still waits for some of its nodes, \
             and a restart or a reconfiguration would make Slurm requeue or fail it. Apply again once it has started."
        )
    }))
}

fn dropped_partitions<'a>(policy: &Policy, old: &'a Declared) -> Vec<&'a String> {
    old.partitions.iter().filter(|name| policy.partition(name).is_none()).collect()
}

/// Slurm kills the jobs of a partition that leaves its configuration, pending ones too.
pub(super) async fn check_partitions(slurm: &Client, policy: &Policy, old: &Declared) -> anyhow::Result<()> {
    let dropped = dropped_partitions(policy, old);
    let jobs = if dropped.is_empty() { Vec::new() } else { slurm.queue().await? };
    for name in dropped {
        if let Some(job) = jobs.iter().find(|job| job.partition.split(',').any(|other| other == name)) {
            bail!(
                "the policy drops partition {name}, and Slurm would kill its jobs, such as {id}; put the partition back \
                 until they have ended, or move those that pend with `scontrol update jobid={id} partition=OTHER`",
                id = job.id
            );
        }
    }
    Ok(())
}

/// Stops the partitions that are about to go from taking jobs, and checks that none came just before.
pub(super) async fn close_partitions(slurm: &Client, policy: &Policy, old: &Declared) -> anyhow::Result<()> {
    let set_all = async |state| {
        for name in dropped_partitions(policy, old) {
            // The controller may never have had it.
            let _ = slurm.set_partition_state(name, state).await;
        }
    };
    set_all("drain").await;
    let checked = check_partitions(slurm, policy, old).await;
    if checked.is_err() {
        set_all("up").await;
    }
    checked
}

/// What keeps some nodes from the policy's lines. `wanted` gives a node's.
pub(super) fn kept_advice<'a>(
    next: &Transition,
    answered: bool,
    wanted: impl Fn(&str) -> Option<&'a NodeLine>,
) -> Vec<Conflict> {
    let compress = |mut names: Vec<&String>| {
        names.sort_by_key(|name| (name.rsplit_once('-').map(|(pool, _)| pool), name.len()));
        Some(hostlist::compress(names)).filter(|list| !list.is_empty())
    };
    let list = |change| {
        let in_use = next.kept.iter().filter(|(name, _)| !next.kept_for.contains_key(*name));
        let nodes = in_use.filter(|(name, old)| wanted(name).is_some_and(|new| old.change_to(new) == change));
        compress(nodes.map(|(name, _)| name).collect())
    };
    let advise = |list: String, why: &str, fix: &str| match answered {
        true => Conflict::warning(format!("The old line stays for {list}, {why}"), fix),
        false => Conflict::warning(
            format!("The old line stays for {list}, as slurmctld cannot say whether a job runs there"),
            "Start slurmctld, and apply again.",
        ),
    };
    let counted = list(Change::NeedsNoJob).map(|list| {
        let fix = "Apply again when they are off, or idle on the new machine; `ebbtide rollout POOL` replaces old VMs.";
        advise(list, "as a job runs there or the VM is of the old machine", fix)
    });
    let at_boot = list(Change::NeedsNoVm).map(|list| {
        let fix = "Apply again when they are off. To turn a static node off, drain it, wait until `ebbtide status` shows that, and run \
                   `scontrol update nodename=NODE state=power_down`; resume it once you have applied.";
        advise(list, "as a running slurmd cannot take on the new one", fix)
    });
    let requeued = compress(next.kept_for.keys().collect()).map(|list| {
        let jobs: BTreeSet<u32> = next.kept_for.values().copied().collect();
        let jobs = Vec::from_iter(jobs.iter().map(u32::to_string)).join(", ");
        let why = format!("as Slurm would lose the requeued jobs that still list them: {jobs}");
        let fix = "Apply again when those jobs have started. If one cannot start without these nodes, cancel it, \
                   apply, and submit it again.";
        advise(list, &why, fix)
    });
    counted.into_iter().chain(at_boot).chain(requeued).collect()
}
