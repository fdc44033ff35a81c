//! Sets Slurm's files, and what the running controller has, against the policy.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::Report;
use crate::install::conf::Order;
use crate::names::join_node;
use crate::policy::{Policy, Pool};
use crate::slurm::conf::{INCLUDE_FILE, Site};
use crate::slurm::{Client, Settings, TEARDOWN_REASON, hostlist};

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
    if site.includes_by_path
        && site.get("SlurmctldParameters").is_some_and(|all| all.contains("enable_configless"))
    {
        let cause = format!("{INCLUDE_FILE} is included by a path, so configless nodes are not sent it");
        report.error("slurm-conf", cause, format!("write the line as: Include {INCLUDE_FILE}"));
    }
    for path in &planned.changed {
        report.error("slurm-conf", format!("{} is not what the policy calls for", path.display()), APPLY);
    }
    for note in &planned.advice {
        let (cause, cure) = note.split_once(". ").unwrap_or((note, "see `ebbtide slurm-conf`"));
        report.warn("slurm-conf", cause, cure);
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
    let names = |pool: &Pool| -> Vec<String> {
        (0..pool.size()).map(|index| join_node(&policy.cluster, &pool.name, index)).collect()
    };
    let nodes: BTreeSet<String> = policy.pools.iter().flat_map(names).collect();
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
    for (key, path) in &hooks {
        if !fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0) {
            let cure = "install all of ebbtide's programs, or correct `slurm.hook_dir` in the policy";
            report.error("hooks", format!("{path}, the {key}, is not a program"), cure);
        }
    }
    check_controller(&slurm, &hooks, &nodes, planned.changed.is_empty() && site.includes_ours, report).await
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
        let running = settings.get(key).or(settings.get(&format!("{key}[0]"))).unwrap_or("(null)");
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
        report.error("slurm-conf", cause, "restart slurmctld; jobs carry on");
    }
    Some(settings)
}

fn expanded<'a>(lists: impl Iterator<Item = &'a String>) -> BTreeSet<String> {
    lists.flat_map(|list| hostlist::expand(list).unwrap_or_default()).collect()
}
