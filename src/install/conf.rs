//! Makes Slurm's files for a policy, and installs them without harm to a running job.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, bail};
use serde::Serialize;

use crate::control::{self, Request, Status};
use crate::policy::Policy;
use crate::policy::locate::GPU_DEVICES;
use crate::slurm::conf::{self, GRES_FILE, HEADER, INCLUDE_FILE, Plan, Site};
use crate::slurm::{Census, Client, Version, hostlist};
use crate::store::write_atomically;

pub const TOPOLOGY_FILE: &str = "topology.conf";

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
    pub advice: Vec<String>,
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

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }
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
        let reading =
            if (self.apply || self.topology) && main.exists() { slurm.nodes().await.ok() } else { None };
        let target = Target { census: Census::new(policy, reading.as_deref()), slurm, main, sandboxed };
        let (sizes, kept) =
            target.census.safe_sizes(&if self.apply { target.text(INCLUDE_FILE) } else { String::new() })?;
        let hook_dir = policy.slurm.hook_dir.clone().unwrap_or(env::current_exe()?.with_file_name(""));
        let topology = self.topology || target.text(TOPOLOGY_FILE).starts_with(HEADER);
        let plan =
            Plan { policy, version, hook_dir: &hook_dir, site: &Site::read(&target.main), sizes, topology };
        let mut outcome = generate(&plan, &target);
        if !kept.is_empty() {
            let list = hostlist::compress(kept);
            outcome.notes.push(format!("Still declared, so that their jobs can finish: {list}. They take no new ones. Apply again when they are off."));
        }
        if self.apply {
            let restart = restart_note(&plan, &target, &outcome.files[INCLUDE_FILE]);
            self.install(policy, &target, &mut outcome).await?;
            (outcome.restart_needed, outcome.reconfigured) =
                (restart.is_some(), restart.is_none() && !self.dry_run);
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
        let changes = outcome.files.iter().map(|(name, new)| (target.path(name), target.text(name), new));
        let changes: Vec<_> = changes.filter(|(_, old, new)| old != *new).collect();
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
            changes.iter().try_for_each(|(path, old, _)| write_atomically(path, old))?;
            bail!(
                "Slurm cannot read the new configuration, so the old one is back; check `node_conf` and `conf`: {error}"
            );
        }
        Ok(())
    }
}

fn generate(plan: &Plan<'_>, target: &Target<'_>) -> Outcome {
    let (mut files, mut notes) = (BTreeMap::from([(INCLUDE_FILE, plan.include_file())]), Vec::new());
    if let Some(path) = plan.displaced_prolog().filter(|_| plan.policy.slurm.prompt_starts) {
        notes.push(format!("slurm.conf has its own PrologSlurmctld, so jobs start up to 30 s late. Set `slurm.site_prolog = {path:?}` to have both."));
    }
    notes.extend(plan.job_script_note());
    let devices = if target.sandboxed { target.path(GPU_DEVICES) } else { "/dev/nvidia".into() };
    files.extend(plan.gres_file(&devices.to_string_lossy()).map(|text| (GRES_FILE, text)));
    if files.contains_key(GRES_FILE) && !target.text("gres.conf").contains(GRES_FILE) {
        notes.push(format!(
            "gres.conf does not include the file that --apply writes. Add this line to it: Include {GRES_FILE}"
        ));
    }
    files.extend(plan.topology.then(|| (TOPOLOGY_FILE, topology_file(plan, &target.census))));
    Outcome { files, advice: notes.clone(), notes, ..Outcome::default() }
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
fn restart_note(plan: &Plan<'_>, target: &Target<'_>, new: &str) -> Option<String> {
    if !plan.site.includes_ours {
        let main = target.main.display();
        return Some(format!("End {main} with this line, then restart slurmctld: Include {INCLUDE_FILE}"));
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
    (target.census.needs_restart(version, &target.text(INCLUDE_FILE), new))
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
    conf::topology(&nodes)
}
