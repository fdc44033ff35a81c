//! `ebbtide maintenance impact`: the service knows the windows, and Slurm is asked for the jobs as the caller.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;

use clap::Args;
use serde::Serialize;

use super::maintenance::{heading, windows};
use super::when::Clock;
use crate::cli::{block_on, load_policy, output};
use crate::engine::{MaintenanceStage, NodeState, is_at_risk};
use crate::policy::Policy;
use crate::service::upkeep::Window;
use crate::slurm::{Client, JobRow, RunningJob, hostlist};
use crate::time::{Span, Time};

/// List the jobs that maintenance will hit, with their owners and the work at risk
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide maintenance impact --until wed")]
pub struct Impact {
    /// Only windows that open by then, on the site's clock: 3d, wed or 2027-01-12
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Hit {
    id: u32,
    user: String,
    account: Option<String>,
    /// Those of its nodes that are in the window.
    nodes: Vec<String>,
    node_count: usize,
    window_starts: Time,
    limit_ends: Option<Time>,
    requeueable: bool,
    /// What it will have done on all of its nodes when the window opens. Zero if it ends first.
    node_hours_at_risk: f64,
    #[serde(skip)]
    at_risk: bool,
}

/// The jobs on a window's nodes. One that an earlier window cuts short is not `counted` again.
fn hits(
    window: &Window,
    starts: Time,
    jobs: &[(RunningJob, Vec<String>)],
    counted: &mut BTreeSet<u32>,
) -> Vec<Hit> {
    let names: BTreeSet<&str> = window.nodes.iter().map(|node| node.name.as_str()).collect();
    let hit = |(job, all): &(RunningJob, Vec<String>)| {
        let hosts = all.iter().map(|name| name.split('.').next().unwrap_or_default());
        let nodes: Vec<String> = hosts.filter(|host| names.contains(host)).map(str::to_owned).collect();
        if nodes.is_empty() || counted.contains(&job.id) {
            return None;
        }
        let at_risk = is_at_risk(job.limit_ends, starts);
        counted.extend(at_risk.then_some(job.id));
        let worked = if at_risk { starts.max(Time::now()) - job.started_at } else { Span::ZERO };
        Some(Hit {
            id: job.id,
            user: job.user.clone(),
            account: job.account.clone(),
            nodes,
            node_count: all.len(),
            window_starts: starts,
            limit_ends: job.limit_ends,
            requeueable: job.requeueable,
            node_hours_at_risk: (worked.secs_f64() * all.len() as f64 / 36.0).round() / 100.0,
            at_risk,
        })
    };
    jobs.iter().filter_map(hit).collect()
}

/// Whether a pending job could use the window's nodes, but would reach into it.
fn is_fenced_out(job: &JobRow, window: &Window, policy: &Policy) -> bool {
    let partitions = job.partition.split(',').filter_map(|name| policy.partition(name));
    let mut pools = partitions.flat_map(|partition| &partition.pools).map(|index| &policy.pools[*index].name);
    window.starts.is_some_and(|starts| is_at_risk(job.limit.map(|limit| Time::now() + limit), starts))
        && pools.any(|pool| window.nodes.iter().any(|node| node.pool == *pool))
}

impl Impact {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let clock = Clock::of_site(flag);
        let until = self.until.map(|text| clock.parse(&text, Time::now(), true)).transpose()?;
        let mut windows = windows(flag)?;
        windows.retain(|window| window.starts.is_some_and(|at| until.is_none_or(|until| at <= until)));
        let policy = load_policy(flag)?.policy;
        let slurm = Client::new(&policy);
        let (running, pending) =
            block_on(async { Ok((slurm.running_jobs().await?, slurm.pending_jobs().await?)) })?;
        let pending = pending
            .iter()
            .filter(|job| windows.iter().any(|window| is_fenced_out(job, window, &policy)))
            .count();
        let expand = |job: RunningJob| Ok((job.clone(), hostlist::expand(&job.nodes)?));
        let jobs = running.into_iter().map(expand).collect::<anyhow::Result<Vec<_>>>()?;
        let mut counted = BTreeSet::new();
        let found: Vec<Vec<Hit>> = windows
            .iter()
            .map(|window| hits(window, window.starts.unwrap_or(Time::NEVER), &jobs, &mut counted))
            .collect();
        if self.json {
            let jobs: Vec<&Hit> = found.iter().flatten().filter(|hit| hit.at_risk).collect();
            let total = jobs.iter().fold(0.0, |sum, hit| sum + hit.node_hours_at_risk);
            return output::json(&serde_json::json!({
                "jobs": jobs, "node_hours_at_risk": total, "pending_jobs": pending, "windows": windows,
            }));
        }
        if windows.is_empty() {
            return output::text("No maintenance is announced or scheduled for that time.");
        }
        let mut parts: Vec<String> = windows
            .iter()
            .zip(&found)
            .map(|(window, hits)| heading(window, &clock) + &table(hits, &clock))
            .collect();
        let early = windows.iter().filter(|window| window.can_start_early).flat_map(|window| &window.nodes);
        let idle =
            early.filter(|node| (node.state, node.stage) == (NodeState::Idle, MaintenanceStage::Waiting));
        parts.push(format!(
            "At risk: {}. Idle and able to go now: {}. Too long to start there first: {}.",
            output::count(counted.len(), "job"),
            output::count(idle.count(), "node"),
            output::count(pending, "pending job"),
        ));
        output::text(&parts.join("\n"))
    }
}

fn table(hits: &[Hit], clock: &Clock) -> String {
    if hits.is_empty() {
        return "\n  No job runs on them.".to_owned();
    }
    let row = |hit: &Hit| {
        vec![
            hit.id.to_string(),
            hit.user.clone(),
            hit.account.clone().unwrap_or("-".into()),
            format!("{} of {}", hit.nodes.len(), hit.node_count),
            hit.limit_ends.map_or("never".into(), |at| clock.show(at)),
            if hit.requeueable { "yes" } else { "no" }.to_owned(),
            if hit.at_risk {
                format!("{:.1} node-hours", hit.node_hours_at_risk)
            } else {
                "none, ends first".into()
            },
        ]
    };
    let header = ["JOB", "USER", "ACCOUNT", "NODES HIT", "LIMIT ENDS", "REQUEUE", "WORK AT RISK"];
    output::table(&header, hits.iter().map(row)).lines().map(|line| format!("\n  {line}")).collect()
}
