//! Makes Slurm's files for a policy, and installs them without harm to a running job.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, bail};
use serde::Serialize;

use crate::control::{self, Request, Status};
use crate::policy::Policy;
use crate::policy::locate::GPU_DEVICES;
use crate::slurm::conf::{GRES_FILE, HEADER, INCLUDE_FILE, Plan, Site};
use crate::slurm::{Census, Client, Conflict, Version, hostlist, topology};
use crate::store::write_atomically;

pub const TOPOLOGY_FILE: &str = "topology.conf";
/// From 25.05, Slurm reads this in place of topology.conf.
pub const TOPOLOGY_YAML: &str = "topology.yaml";
pub const CGROUP_FILE: &str = "cgroup.conf";
const CGROUP_TEXT: &str = "# Slurm's cgroup plugins need this file. ebbtide wrote it once, and leaves it to you.\n\
    CgroupPlugin=autodetect\n";

pub struct Order {
    pub apply: bool,
    pub dry_run: bool,
    pub topology: bool,
    /// In place of the installed one.
    pub slurm_version: Option<Version>,
}

/// The files, and what was done.
#[derive(Default, Serialize)]
pub struct Outcome {
    pub files: BTreeMap<&'static str, String>,
    pub changed: Vec<PathBuf>,
    /// Those of the notes that applying does not settle.
    #[serde(skip)]
    pub advice: Vec<Conflict>,
    pub reconfigured: bool,
    pub restart_needed: bool,
    pub notes: Vec<String>,
}

/// The Slurm installation that the files are for.
struct Target<'a> {
    slurm: Client,
    main: PathBuf,
    census: Census<'a>,
    sandboxed: bool,
}

impl Target<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.main.with_file_name(name)
    }

    fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// A file that does not exist is empty.
    fn text(&self, name: &str) -> anyhow::Result<String> {
        match fs::read(self.path(name)) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
            Err(error) => bail!("cannot read {}: {error}; try sudo", self.path(name).display()),
        }
    }
}

/// Slurm's commands retry a missing include file for a minute, and then fail.
pub fn lacks_include_file(site: &Site, main: &Path) -> bool {
    site.includes_ours && !main.with_file_name(INCLUDE_FILE).exists()
}

impl Order {
    /// Finds what applying would do.
    pub const PREVIEW: Order = Order { apply: true, dry_run: true, topology: false, slurm_version: None };

    pub async fn execute(&self, policy: &Policy, sandboxed: bool) -> anyhow::Result<Outcome> {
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
        let site = Site::load(&main)?;
        let can_ask = (self.apply || self.topology) && main.exists() && !lacks_include_file(&site, &main);
        let reading = if can_ask { slurm.nodes().await.ok() } else { None };
        let target = Target { census: Census::new(policy, reading.as_deref()), slurm, main, sandboxed };
        if self.topology && version >= Version(25, 5) && target.has(TOPOLOGY_YAML) {
            bail!(
                "Slurm {version} ignores {TOPOLOGY_FILE} while {} exists; move that file away, or add the pools' nodes to it yourself",
                target.path(TOPOLOGY_YAML).display()
            );
        }
        let old = if self.apply { target.text(INCLUDE_FILE)? } else { String::new() };
        let (sizes, kept) = target.census.safe_sizes(&old)?;
        let hook_dir = policy.slurm.hook_dir.clone().unwrap_or(env::current_exe()?.with_file_name(""));
        let topology = self.topology || target.text(TOPOLOGY_FILE)?.starts_with(HEADER);
        let plan = Plan { policy, version, hook_dir: &hook_dir, site: &site, sizes, topology };
        let mut outcome = generate(&plan, &target)?;
        if !kept.is_empty() {
            let list = hostlist::compress(kept);
            outcome.notes.push(format!("Still declared, so that their jobs can finish: {list}. They take no new ones. Apply again when they are off."));
        }
        if self.apply {
            let restart = restart_note(&plan, &target, &old, &outcome.files[INCLUDE_FILE]);
            self.install(policy, &target, &mut outcome).await?;
            (outcome.restart_needed, outcome.reconfigured) =
                (restart.is_some(), restart.is_none() && !self.dry_run);
            outcome.notes.extend(cgroup_note(&site, &outcome));
            outcome.notes.extend(restart);
            outcome.notes.extend(backup_note(plan.site));
            if outcome.reconfigured {
                target
                    .slurm
                    .reconfigure()
                    .await
                    .context("the file is written, but Slurm was not reconfigured")?;
            }
        }
        Ok(outcome)
    }

    async fn install(
        &self,
        policy: &Policy,
        target: &Target<'_>,
        outcome: &mut Outcome,
    ) -> anyhow::Result<()> {
        let mut changes = Vec::new();
        for (name, new) in &outcome.files {
            let old = target.text(name)?;
            changes.extend((old != *new).then(|| (target.path(name), old, new)));
        }
        if let Some((path, ..)) =
            changes.iter().find(|(_, old, _)| !old.is_empty() && !old.starts_with(HEADER))
        {
            bail!("{} is the site's own; move it away to have it generated", path.display());
        }
        outcome.changed = changes.iter().map(|(path, ..)| path.clone()).collect();
        if self.dry_run {
            return Ok(());
        }
        // The service goes first: it must know a node before Slurm asks for it, and may refuse the policy.
        match control::ask::<String>(&policy.state_dir, &Request::Reload) {
            Ok(version) => {
                outcome.notes.insert(0, format!("The service has version {version} of the policy."))
            }
            Err(error) if error.is::<control::NotRunning>() => {}
            Err(error) => return Err(error.context("the service refused the policy, so nothing was written")),
        }
        for (path, _, new) in &changes {
            write_atomically(path, new)
                .with_context(|| format!("cannot write {}; try sudo", path.display()))?;
        }
        // Every Slurm command parses the file, so a bad value in `node_conf` or `conf` shows at once.
        if target.census.has_answered()
            && let Err(error) = target.slurm.nodes().await
        {
            let mut replaced = changes.iter().filter(|(path, ..)| !path.ends_with(CGROUP_FILE));
            replaced.try_for_each(|(path, old, _)| write_atomically(path, old))?;
            bail!(
                "Slurm cannot read the new configuration, so the old one is back; check `node_conf` and `conf`: {error}"
            );
        }
        Ok(())
    }
}

fn generate(plan: &Plan<'_>, target: &Target<'_>) -> anyhow::Result<Outcome> {
    let (mut files, mut advice) = (BTreeMap::from([(INCLUDE_FILE, plan.include_file())]), plan.conflicts());
    let devices = if target.sandboxed { target.path(GPU_DEVICES) } else { "/dev/nvidia".into() };
    let gres = plan.gres_file(&devices.to_string_lossy());
    let is_gres_included = target
        .text("gres.conf")?
        .lines()
        .any(|line| line.split('#').next().is_some_and(|setting| setting.contains(GRES_FILE)));
    if gres.is_some() && !is_gres_included {
        let cause = "gres.conf does not include the file that --apply writes";
        advice.push(Conflict::warning(cause, format!("Add this line to it: Include {GRES_FILE}")));
    }
    // Slurm needs a file that gres.conf includes, also when the last pool with GPUs has gone.
    let emptied = is_gres_included && target.text(GRES_FILE)?.trim_end() != HEADER;
    files.extend(gres.or(emptied.then(|| format!("{HEADER}\n"))).map(|text| (GRES_FILE, text)));
    if let Some(plugin) = cgroup_plugin(plan.site) {
        if !target.has(CGROUP_FILE) {
            files.insert(CGROUP_FILE, CGROUP_TEXT.to_owned());
        } else if Site::read(&target.path(CGROUP_FILE)).has_item("CgroupPlugin", "disabled") {
            let cause = format!("{CGROUP_FILE} has CgroupPlugin=disabled, so {plugin} can start no job");
            advice.push(Conflict::error(cause, "Set CgroupPlugin=autodetect there."));
        }
    }
    if plan.topology && plan.version >= Version(25, 5) && target.has(TOPOLOGY_YAML) {
        let cause =
            format!("Slurm reads {TOPOLOGY_YAML}, and ignores the {TOPOLOGY_FILE} that --apply writes");
        advice.push(Conflict::warning(cause, "Remove one of the two."));
    }
    files.extend(plan.topology.then(|| (TOPOLOGY_FILE, topology_file(plan, &target.census))));
    Ok(Outcome {
        files,
        notes: advice.iter().map(Conflict::to_string).collect(),
        advice,
        ..Outcome::default()
    })
}

/// A plugin in use that needs cgroup.conf. Without the file, each node is drained at its first job.
fn cgroup_plugin(site: &Site) -> Option<&str> {
    let tracker = site.get("ProctrackType").unwrap_or("proctrack/cgroup");
    let mut plugins =
        [tracker].into_iter().chain(site.items("TaskPlugin")).chain(site.get("JobAcctGatherType"));
    plugins.find(|plugin| plugin.ends_with("cgroup"))
}

fn cgroup_note(site: &Site, outcome: &Outcome) -> Option<String> {
    (outcome.files.contains_key(CGROUP_FILE) && !site.has_item("SlurmctldParameters", "enable_configless"))
        .then(|| format!("The cluster is not configless, so the nodes need a copy of {CGROUP_FILE} too."))
}

fn backup_note(site: &Site) -> Option<String> {
    let controllers = crate::slurm::Controllers::of(site);
    let names: Vec<&str> = (0..controllers.count()).map(|position| controllers.name(position)).collect();
    (names.len() > 1).then(|| {
        format!(
            "The policy and these files must be the same on {}. Where slurmctld needs a restart, restart each one.",
            names.join(" and on ")
        )
    })
}

/// What the admin must do, if reconfiguring Slurm is not enough.
fn restart_note(plan: &Plan<'_>, target: &Target<'_>, old: &str, new: &str) -> Option<String> {
    if !plan.site.includes_ours {
        let main = target.main.display();
        return Some(format!("End {main} with this line, then restart slurmctld: Include {INCLUDE_FILE}"));
    }
    if lacks_include_file(plan.site, &target.main) {
        return Some(format!("{INCLUDE_FILE} is new, so restart slurmctld: systemctl restart slurmctld"));
    }
    if !target.census.has_answered() {
        return Some("slurmctld does not answer. It reads the new file when it starts.".to_owned());
    }
    let how = if target.sandboxed {
        "scontrol shutdown slurmctld (the sandbox starts it again)"
    } else {
        "systemctl restart slurmctld"
    };
    let version = plan.version;
    (target.census.needs_restart(version, old, new))
        .then(|| format!("The nodes have changed, and `scontrol reconfigure` would kill Slurm {version}. Restart it instead; jobs carry on: {how}"))
}

/// A pool's nodes that have no VM share a switch, and so do the nodes of no pool.
fn topology_file(plan: &Plan<'_>, census: &Census<'_>) -> String {
    let status = control::ask::<Status>(&plan.policy.state_dir, &Request::Status)
        .map(|status| status.nodes)
        .unwrap_or_default();
    let blocks: BTreeMap<String, String> =
        status.into_iter().filter_map(|node| Some((node.name, node.block?))).collect();
    let mut nodes: Vec<(String, String)> =
        census.foreign().map(|name| (name.clone(), String::new())).collect();
    for (at, pool) in plan.policy.pools.iter().enumerate() {
        for name in hostlist::expand(&plan.nodes_of([at].into_iter())).unwrap_or_default() {
            let path = format!("{}/{}", pool.name, blocks.get(&name).map_or("", String::as_str));
            nodes.push((name, path));
        }
    }
    topology::tree(&nodes)
}
