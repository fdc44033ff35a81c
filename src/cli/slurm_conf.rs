//! `ebbtide slurm-conf`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, bail};
use clap::Args;
use serde_json::json;

use super::{block_on, output};
use crate::policy::Policy;
use crate::policy::locate::{self, Redirect};
use crate::sandbox::GPU_DEVICES;
use crate::service::control::{self, Request, Status};
use crate::slurm::conf::{self, GRES_FILE, HEADER, INCLUDE_FILE, Plan, Site};
use crate::slurm::{Base, Client, NodeRow, Version, hostlist};
use crate::store::write_atomically;

const TOPOLOGY_FILE: &str = "topology.conf";
/// Settings that `scontrol reconfigure` does not pick up before 23.11.
const RESTART_KEYS: [&str; 3] = ["NodeName=", "TopologyPlugin=", "GresTypes="];

/// Print the lines that slurm.conf must include, or install them
#[derive(Args)]
#[command(after_help = "Examples:\n  ebbtide slurm-conf\n  sudo ebbtide slurm-conf --apply")]
pub struct SlurmConf {
    /// Write ebbtide.conf beside slurm.conf, reload the service, and reconfigure Slurm or name the restart it needs
    #[arg(long)]
    apply: bool,
    /// With --apply: say what would change, and change nothing
    #[arg(long, requires = "apply")]
    dry_run: bool,
    /// Print topology.conf instead, from the running VMs' physical blocks; with --apply, install it too
    #[arg(long)]
    topology: bool,
    /// Write for this Slurm release instead of the installed one
    #[arg(long, value_name = "YY.MM")]
    slurm_version: Option<Version>,
    /// Print the files, and what was done, as JSON
    #[arg(long)]
    json: bool,
}

impl SlurmConf {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let file = locate::find(flag);
        let policy = Policy::load(&file)?.policy;
        block_on(self.execute(&policy, Redirect::path_beside(&file).exists()))
    }

    async fn execute(&self, policy: &Policy, sandboxed: bool) -> anyhow::Result<ExitCode> {
        let slurm = Client::new(policy);
        let main = slurm.conf_path();
        let version = match self.slurm_version {
            Some(version) => version,
            None => {
                slurm.version().await.context("cannot tell Slurm's version; give it with --slurm-version")?
            }
        };
        if self.apply && !main.exists() {
            bail!("{} does not exist; set SLURM_CONF, or `slurm.conf` in the policy", main.display());
        }
        let old = |name: &str| fs::read_to_string(main.with_file_name(name)).unwrap_or_default();
        let reading =
            if (self.apply || self.topology) && main.exists() { slurm.nodes().await.ok() } else { None };
        let hook_dir = policy
            .slurm
            .hook_dir
            .clone()
            .map_or_else(|| env::current_exe().map(|exe| exe.with_file_name("")), Ok)?;
        let site = Site::read(&main);
        let topology = self.topology || old(TOPOLOGY_FILE).starts_with(HEADER);
        let mut notes = Vec::new();
        let sizes = match self.apply {
            true => safe_sizes(policy, &declared(&old(INCLUDE_FILE)), reading.as_deref(), &mut notes)?,
            false => policy.pools.iter().map(|pool| pool.size()).collect(),
        };
        let plan = Plan { policy, version, hook_dir: &hook_dir, site: &site, sizes, topology };
        if let Some(path) = plan.displaced_prolog().filter(|_| policy.slurm.prompt_starts) {
            notes.push(format!("slurm.conf has its own PrologSlurmctld, so jobs start up to 30 s late. Set `slurm.site_prolog = {path:?}` to have both."));
        }
        notes.extend(plan.job_script_note());
        let devices = if sandboxed { main.with_file_name(GPU_DEVICES) } else { "/dev/nvidia".into() };
        let mut files = BTreeMap::from([(INCLUDE_FILE, plan.include_file())]);
        files.extend(plan.gres_file(&devices.to_string_lossy()).map(|text| (GRES_FILE, text)));
        files.extend(
            topology.then(|| (TOPOLOGY_FILE, topology_file(&plan, reading.as_deref().unwrap_or_default()))),
        );
        if !self.apply {
            notes.iter().for_each(|note| eprintln!("{note}"));
            let shown = if self.topology { TOPOLOGY_FILE } else { INCLUDE_FILE };
            return if self.json {
                output::json(&json!({ "files": files }))
            } else {
                output::text(&files[shown])
            };
        }

        if topology && !old(TOPOLOGY_FILE).is_empty() && !old(TOPOLOGY_FILE).starts_with(HEADER) {
            bail!(
                "{} is the site's own; move it away to have it generated",
                main.with_file_name(TOPOLOGY_FILE).display()
            );
        }
        let restart_lines = |text: &str| -> Vec<String> {
            text.lines()
                .filter(|line| RESTART_KEYS.iter().any(|key| line.starts_with(key)))
                .map(str::to_owned)
                .collect()
        };
        // The controller may still be without the nodes of an earlier `--apply`.
        let known: BTreeSet<String> = reading
            .iter()
            .flatten()
            .flat_map(|row| hostlist::expand(&row.nodes).unwrap_or_default())
            .collect();
        let (wanted, before) = (declared(&files[INCLUDE_FILE]), old(INCLUDE_FILE));
        let of_pools =
            |name: &&String| policy.pools.iter().any(|pool| index_in(policy, &pool.name, name).is_some());
        let nodes_differ = restart_lines(&before) != restart_lines(&files[INCLUDE_FILE])
            || !wanted.iter().all(|name| known.contains(name))
            || known.iter().filter(of_pools).any(|name| !wanted.contains(name));
        let restart = version < Version(23, 11) && nodes_differ;
        let changed: Vec<PathBuf> = files
            .iter()
            .filter(|(name, text)| old(name) != **text)
            .map(|(name, _)| main.with_file_name(name))
            .collect();
        let mut done = Vec::new();
        let verb =
            |past: &str, plain: &str| if self.dry_run { format!("Would {plain}") } else { past.to_owned() };
        if !self.dry_run {
            // The service goes first: it must know a node before Slurm asks for it, and may refuse the policy.
            match control::ask::<String>(&policy.state_dir, &Request::Reload) {
                Ok(version) => done.push(format!("The service has version {version} of the policy.")),
                Err(error) if error.is::<control::NotRunning>() => {}
                Err(error) => {
                    return Err(error.context("the service refused the policy, so nothing was written"));
                }
            }
        }
        let previous: Vec<String> =
            changed.iter().map(|path| fs::read_to_string(path).unwrap_or_default()).collect();
        for path in &changed {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if !self.dry_run {
                write_atomically(path, &files[name.as_ref()])
                    .with_context(|| format!("cannot write {}; try sudo", path.display()))?;
            }
            done.push(format!("{} {}.", verb("Wrote", "write"), path.display()));
        }
        // Every Slurm command parses the file, so a bad value in `node_conf` or `conf` shows at once.
        if reading.is_some()
            && let Err(error) = slurm.nodes().await
            && !self.dry_run
        {
            changed.iter().zip(&previous).try_for_each(|(path, text)| write_atomically(path, text))?;
            bail!(
                "Slurm cannot read the new configuration, so the old one is back; check `node_conf` and `conf`: {error}"
            );
        }
        if files.contains_key(GRES_FILE) && !old("gres.conf").contains(GRES_FILE) {
            notes.push(format!(
                "Add this line to gres.conf: Include {}",
                main.with_file_name(GRES_FILE).display()
            ));
        }
        let how = if sandboxed {
            "scontrol shutdown slurmctld (the sandbox starts it again)"
        } else {
            "systemctl restart slurmctld"
        };
        let reconfigure = site.includes_ours && reading.is_some() && !restart;
        if !site.includes_ours {
            notes.push(format!(
                "End {} with this line, then restart slurmctld: Include {}",
                main.display(),
                main.with_file_name(INCLUDE_FILE).display()
            ));
        } else if reading.is_none() {
            notes.push("slurmctld does not answer. It reads the new file when it starts.".to_owned());
        } else if restart {
            notes.push(format!("The nodes have changed, and `scontrol reconfigure` would kill Slurm {version}. Restart it instead; jobs carry on: {how}"));
        } else {
            if !self.dry_run {
                slurm.reconfigure().await.context("the file is written, but Slurm was not reconfigured")?;
            }
            done.push(format!("{} Slurm.", verb("Reconfigured", "reconfigure")));
        }
        if self.json {
            let reconfigured = reconfigure && !self.dry_run;
            return output::json(
                &json!({ "files": files, "changed": changed, "reconfigured": reconfigured, "restart_needed": !reconfigure, "notes": notes }),
            );
        }
        output::text(&[done, notes].concat().join("\n"))
    }
}

/// The nodes that an include file declares.
fn declared(text: &str) -> BTreeSet<String> {
    let lists = text.lines().filter_map(|line| line.strip_prefix("NodeName=")?.split(' ').next());
    lists.flat_map(|list| hostlist::expand(list).unwrap_or_default()).collect()
}

fn index_in(policy: &Policy, pool: &str, node: &str) -> Option<u32> {
    node.strip_prefix(&format!("{}-{pool}-", policy.cluster))?.parse().ok()
}

/// Pool sizes that drop no node which is still up: Slurm kills the jobs of a node that leaves its configuration.
fn safe_sizes(
    policy: &Policy,
    declared: &BTreeSet<String>,
    reading: Option<&[NodeRow]>,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<u32>> {
    let is_off = |row: &&NodeRow| {
        row.state.has("powered_down") && row.state.base() != Base::Busy && !row.state.has("powering_up")
    };
    let off: BTreeSet<String> = reading
        .into_iter()
        .flatten()
        .filter(is_off)
        .flat_map(|row| hostlist::expand(&row.nodes).unwrap_or_default())
        .collect();
    let listed: BTreeSet<String> = reading
        .into_iter()
        .flatten()
        .flat_map(|row| hostlist::expand(&row.nodes).unwrap_or_default())
        .collect();
    let mut sizes: Vec<u32> = policy.pools.iter().map(|pool| pool.size()).collect();
    let mut kept = Vec::new();
    for name in
        declared.iter().filter(|name| !off.contains(*name) && (reading.is_none() || listed.contains(*name)))
    {
        match policy
            .pools
            .iter()
            .enumerate()
            .find_map(|(at, pool)| Some((at, index_in(policy, &pool.name, name)?)))
        {
            Some((at, index)) if index >= policy.pools[at].size() => {
                sizes[at] = sizes[at].max(index + 1);
                kept.push(name);
            }
            Some(_) => {}
            None if reading.is_none() => bail!(
                "the policy drops {name}, and slurmctld cannot say whether it runs a job; start slurmctld first"
            ),
            None => bail!(
                "{name} is up, and its pool has left the policy; put the pool back with counts of 0 until its nodes are off"
            ),
        }
    }
    if !kept.is_empty() {
        let list = hostlist::compress(kept);
        notes.push(format!("Still declared, so that their jobs can finish: {list}. They take no new ones. Apply again when they are off."));
    }
    Ok(sizes)
}

/// Nodes without a VM, and those of other origin, each get a switch of their own under the root.
fn topology_file(plan: &Plan<'_>, reading: &[NodeRow]) -> String {
    let status = control::ask::<Status>(&plan.policy.state_dir, &Request::Status)
        .map(|status| status.nodes)
        .unwrap_or_default();
    let blocks: BTreeMap<String, String> =
        status.into_iter().filter_map(|node| Some((node.name, node.block?))).collect();
    let mut nodes = Vec::new();
    for (at, pool) in plan.policy.pools.iter().enumerate() {
        for name in hostlist::expand(&plan.nodes_of([at].into_iter())).unwrap_or_default() {
            let path = format!("{}/{}", pool.name, blocks.get(&name).map_or("", String::as_str));
            nodes.push((name, path));
        }
    }
    let foreign = |name: &String| {
        plan.policy.pools.iter().all(|pool| index_in(plan.policy, &pool.name, name).is_none())
    };
    let others: BTreeSet<String> = reading
        .iter()
        .flat_map(|row| hostlist::expand(&row.nodes).unwrap_or_default())
        .filter(foreign)
        .collect();
    nodes.extend(others.into_iter().map(|name| (name, String::new())));
    conf::topology(&nodes)
}
