//! Sets Slurm's files, and what the running controller has, against the policy.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::Report;
use crate::install::conf::{CGROUP_FILE, Order, lacks_include_file};
use crate::names::join_node;
use crate::policy::site::POWER_PROGRAMS;
use crate::policy::{Policy, Pool};
use crate::slurm::conf::{INCLUDE_FILE, Site};
use crate::slurm::topology::{self, CONF_FILE, YAML_FILE};
use crate::slurm::{Client, Settings, Severity, TEARDOWN_REASON, Version, hostlist};

const APPLY: &str = "run `sudo ebbtide slurm-conf --apply`, and do what it says";
const HOOKS: [&str; 4] = ["ResumeProgram", "SuspendProgram", "ResumeFailProgram", "PrologSlurmctld"];

/// Returns the running controller's settings, if it answers.
pub(super) async fn check(policy: &Policy, sandboxed: bool, report: &mut Report) -> Option<Settings> {
    let slurm = Client::new(policy);
    let main = slurm.conf_path();
    // Without the file, Slurm's commands would look for a controller in DNS.
    let planned = match fs::File::open(&main) {
        Ok(_) => Order::PREVIEW.execute(policy, sandboxed).await,
        Err(error) => Err(anyhow::anyhow!("cannot read {}: {error}", main.display())),
    };
    let planned = match planned {
        Ok(planned) => planned,
        Err(error) => {
            let cure = "run this on the controller; `slurm.conf` and `slurm.bin_dir` in the policy say where Slurm is";
            report.error("slurm-conf", format!("{error:#}"), cure);
            report.skipped.push("hooks");
            return None;
        }
    };
    let (site, ours) = (Site::read(&main), &planned.files[INCLUDE_FILE]);
    let wanted = |key: &str| {
        ours.lines().filter_map(|line| line.split_once('=')).find(|pair| pair.0.eq_ignore_ascii_case(key))
    };
    if !site.includes_ours {
        let cure = format!("end it with the line: Include {INCLUDE_FILE}");
        report.error("slurm-conf", format!("{} does not include {INCLUDE_FILE}", main.display()), cure);
    }
    if site.includes_by_path && site.has_item("SlurmctldParameters", "enable_configless") {
        let cause = format!("{INCLUDE_FILE} is included by a path, so configless nodes are not sent it");
        report.error("slurm-conf", cause, format!("write the line as: Include {INCLUDE_FILE}"));
    }
    if site.get("SlurmdLogFile").is_none() {
        let cause =
            "slurm.conf has no SlurmdLogFile, so a failed node's console cannot say why a job did not start";
        report.warn("slurm-conf", cause, "add the line: SlurmdLogFile=/var/log/slurm/slurmd.log");
    }
    for path in &planned.changed {
        let fault = if path.ends_with(CGROUP_FILE) {
            "is missing, so Slurm's cgroup plugins can start no job".to_owned()
        } else if let Some(keys) = path.ends_with(INCLUDE_FILE).then(|| stale_keys(path, ours)).flatten() {
            format!("is not what the policy calls for beside this slurm.conf; they differ in {keys}")
        } else {
            "is not what the policy calls for".to_owned()
        };
        report.error("slurm-conf", format!("{} {fault}", path.display()), APPLY);
    }
    for conflict in &planned.advice {
        match conflict.severity {
            Severity::Error => report.error("slurm-conf", &conflict.cause, &conflict.cure),
            Severity::Warning => report.warn("slurm-conf", &conflict.cause, &conflict.cure),
            Severity::Hint => report.hints.push(conflict.to_string()),
        }
    }
    for (key, _) in site.after_ours.iter().filter_map(|key| wanted(key)) {
        let cause = format!(
            "{} sets {key}={} after it includes {INCLUDE_FILE}",
            main.display(),
            site.get(key).unwrap_or_default()
        );
        let check = if HOOKS.contains(&key) { "hooks" } else { "slurm-conf" };
        report.error(check, cause, format!("make the Include of {INCLUDE_FILE} the last line"));
    }
    let nodes: BTreeSet<String> = policy.pools.iter().flat_map(|pool| node_names(policy, pool)).collect();
    let twice: BTreeSet<String> = expanded(site.nodes.iter()).intersection(&nodes).cloned().collect();
    if !twice.is_empty() {
        let cause = format!(
            "{} itself declares {}, and Slurm refuses a node that is declared twice",
            main.display(),
            hostlist::compress(twice)
        );
        report.error(
            "slurm-conf",
            cause,
            "remove those NodeName lines and their partitions; the Toolkit has them in cloud.conf",
        );
    }
    let hooks: Vec<_> = HOOKS.into_iter().filter_map(wanted).collect();
    check_site_programs(policy, report);
    for (key, path) in &hooks {
        if !is_program(path.as_ref()) {
            let cure = "install all of ebbtide's programs, or correct `slurm.hook_dir` in the policy";
            report.error("hooks", format!("{path}, the {key}, is not a program"), cure);
        }
    }
    if lacks_include_file(&site, &main) {
        report.skipped.push("hooks");
        return None;
    }
    let settled = planned.changed.is_empty() && site.includes_ours;
    let settings = check_controller(&slurm, &hooks, &nodes, settled, report).await?;
    if settled {
        check_topology(&slurm, policy, planned.files.contains_key(YAML_FILE), report).await;
    }
    suggest_requeues(&slurm, &site, report).await;
    Some(settings)
}

/// The keys that start the lines in which a file differs from the `wanted` text.
fn stale_keys(file: &Path, wanted: &str) -> Option<String> {
    let found = fs::read_to_string(file).ok()?;
    let (found, wanted): (BTreeSet<&str>, BTreeSet<&str>) =
        (found.lines().collect(), wanted.lines().collect());
    let settings = found.symmetric_difference(&wanted).filter(|line| !line.starts_with('#'));
    let keys: BTreeSet<&str> = settings.filter_map(|line| Some(line.split_once('=')?.0)).collect();
    (!keys.is_empty()).then(|| Vec::from_iter(keys).join(", "))
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn check_site_programs(policy: &Policy, report: &mut Report) {
    let power = POWER_PROGRAMS.iter().map(|(.., key)| *key).zip(&policy.serving.site.programs);
    for (key, path) in power.chain([("site_prolog", &policy.slurm.site_prolog)]) {
        if let Some(path) = path.as_ref().filter(|path| !is_program(path)) {
            let cure = format!("make it executable, or correct `slurm.{key}` in the policy");
            report.error("hooks", format!("{}, the {key}, is not a program", path.display()), cure);
        }
    }
}

/// Slurm rejects a job that needs a node outside its topology.
async fn check_topology(slurm: &Client, policy: &Policy, has_own_entry: bool, report: &mut Report) {
    // Some releases fail the command when there is no topology.
    let Ok(Some(placed)) = slurm.topology_nodes(has_own_entry.then_some(topology::NAME)).await else {
        return;
    };
    // The command shows one topology, and a partition or a node may name another.
    let by_default = policy.partitions.iter().filter(|partition| partition.conf.get("Topology").is_none());
    let pools: BTreeSet<usize> = by_default.flat_map(|partition| partition.pools.iter().copied()).collect();
    let pools =
        pools.iter().map(|&at| &policy.pools[at]).filter(|pool| pool.node_conf.get("Topology").is_none());
    let missing: Vec<String> =
        pools.flat_map(|pool| node_names(policy, pool)).filter(|name| !placed.contains(name)).collect();
    if !missing.is_empty() {
        let apply = "run `sudo ebbtide slurm-conf --topology --apply`";
        let cure = match slurm.conf_path().with_file_name(YAML_FILE).exists() {
            true => format!("{apply}, which adds an entry for the pools to {YAML_FILE}"),
            false => format!("add them to {CONF_FILE}, or move it away and {apply}; then restart slurmctld"),
        };
        report.error(
            "slurm-conf",
            format!(
                "Slurm's topology lacks {}, so it rejects jobs that need them",
                hostlist::compress(missing)
            ),
            cure,
        );
    }
}

async fn suggest_requeues(slurm: &Client, site: &Site, report: &mut Report) {
    const OPTION: &str = "requeue_on_resume_failure";
    if !site.has_item("SchedulerParameters", OPTION)
        && slurm.version().await.is_ok_and(|is| is >= Version(25, 5))
    {
        report.hints.push(format!(
            "a stockout ends a --no-requeue job before it has run; add {OPTION} to SchedulerParameters to have it wait"
        ));
    }
}

fn node_names(policy: &Policy, pool: &Pool) -> Vec<String> {
    (0..pool.size()).map(|index| join_node(&policy.cluster, &pool.name, index)).collect()
}

/// `settled` says that the files are right, so that only a restart is missing.
async fn check_controller(
    slurm: &Client,
    hooks: &[(&str, &str)],
    nodes: &BTreeSet<String>,
    settled: bool,
    report: &mut Report,
) -> Option<Settings> {
    let (settings, rows) = match (slurm.settings().await, slurm.nodes().await) {
        (Ok(settings), Ok(rows)) => (settings, rows),
        (Err(error), _) | (_, Err(error)) => {
            report.error("slurm-conf", error.to_string(), "mend what it names, and start slurmctld");
            report.skipped.push("hooks");
            return None;
        }
    };
    for (key, path) in hooks {
        // From 24.05 there may be several prologs. Ours is included last.
        let last = (0..).map_while(|at| settings.get(&format!("{key}[{at}]"))).last();
        let running = settings.get(key).or(last).unwrap_or("(null)");
        if Path::new(running) != Path::new(path) {
            report.error("hooks", format!("the running slurmctld has {key}={running}, not {path}"), APPLY);
        }
    }
    let closed = expanded(
        rows.iter()
            .filter(|row| row.reason == TEARDOWN_REASON && row.state.has("drain"))
            .map(|row| &row.nodes),
    );
    if !closed.is_empty() {
        let list = hostlist::compress(closed);
        let cure = format!("to use them again: scontrol update nodename='{list}' state=idle");
        report.warn("slurm-conf", "a teardown has left nodes drained", cure);
    }
    let known = expanded(rows.iter().map(|row| &row.nodes));
    let unknown: Vec<&String> = nodes.difference(&known).collect();
    if !unknown.is_empty() && settled {
        let cause = format!("the running slurmctld lacks {}", hostlist::compress(unknown));
        report.error(
            "slurm-conf",
            cause,
            "run `ebbtide slurm-conf --apply`, which checks for jobs and names the restart that is needed",
        );
    }
    Some(settings)
}

fn expanded<'a>(lists: impl Iterator<Item = &'a String>) -> BTreeSet<String> {
    lists.flat_map(|list| hostlist::expand(list).unwrap_or_default()).collect()
}
