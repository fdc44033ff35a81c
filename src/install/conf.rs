//! Makes Slurm's files for a policy, and installs them without harm to a running job.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, anyhow, bail};
use serde::Serialize;

use super::transition::{
    check_partitions, close_partitions, kept_advice, known_vms, pause_launches, waiting_leader_note,
};
use crate::control::{self, Request};
use crate::names::split_node;
use crate::policy::Policy;
use crate::policy::locate::GPU_DEVICES;
use crate::slurm::conf::{GRES_FILE, HEADER, INCLUDE_FILE, Plan, Site, pool_line};
use crate::slurm::declared::{Declared, NodeLine};
use crate::slurm::guard::Guard;
use crate::slurm::topology::{CONF_FILE, Form, MOVES_NODES_FROM, READS_YAML_FROM, YAML_FILE, has_our_entry};
use crate::slurm::{Census, Client, Conflict, Release, Version, Vms, hostlist};
use crate::store::write_atomically;

pub const CGROUP_FILE: &str = "cgroup.conf";
const CGROUP_TEXT: &str = "# Slurm's cgroup plugins need this file. ebbtide wrote it once, and leaves it to you.\n\
    CgroupPlugin=autodetect\n";

pub struct Order {
    pub apply: bool,
    pub dry_run: bool,
    pub topology: bool,
    /// In place of the installed one.
    pub slurm_version: Option<Release>,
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
    /// Slurm must not read the files yet, by a restart or otherwise.
    #[serde(skip)]
    postponed: bool,
    pub notes: Vec<String>,
}

impl Outcome {
    pub fn may_reconfigure(&self) -> bool {
        !self.restart_needed && !self.postponed
    }
}

/// The Slurm installation that the files are for.
struct Target<'a> {
    slurm: Client,
    main: PathBuf,
    census: Census<'a>,
    release: Release,
    sandboxed: bool,
}

impl<'a> Target<'a> {
    /// The GPUs' path, less the number.
    fn devices(&self) -> String {
        let path = if self.sandboxed { self.path(GPU_DEVICES) } else { "/dev/nvidia".into() };
        path.to_string_lossy().into_owned()
    }

    /// Keeps new jobs off the nodes, and then reads Slurm again.
    async fn guard(&mut self, policy: &'a Policy, nodes: &[String]) -> anyhow::Result<Guard> {
        if nodes.is_empty() {
            self.census.trust_only(nodes);
            return Ok(Guard::default());
        }
        let failed = "cannot keep jobs off the nodes that change, so nothing was written; apply again";
        let settings = self.slurm.settings().await.context(failed)?;
        let guard =
            self.slurm.guard_until_restart(&policy.cluster, &settings, nodes).await.context(failed)?;
        let surveyed = async {
            let survey = self.slurm.survey_for_census().await?;
            self.slurm.check_guard(&guard).await.map(|()| survey)
        };
        match surveyed.await {
            Ok(survey) => self.census = Census::new(policy, Some(&survey)),
            Err(error) => {
                let _ = self.slurm.lift(guard).await;
                return Err(error).context(failed);
            }
        }
        self.census.trust_only(nodes);
        Ok(guard)
    }

    async fn write(&self, outcome: &Outcome) -> anyhow::Result<()> {
        let mut replaced = Vec::new();
        for (name, new) in outcome.files.iter().filter(|(name, _)| outcome.changed.contains(&self.path(name)))
        {
            let (path, old) = (self.path(name), self.text(name)?);
            write_atomically(&path, new)
                .with_context(|| format!("cannot write {}; try sudo", path.display()))?;
            replaced.extend((*name != CGROUP_FILE).then_some((path, old)));
        }
        // Every Slurm command parses the file, so a bad value in `node_conf` or `conf` shows at once.
        if self.census.has_answered()
            && let Err(error) = self.slurm.nodes().await
        {
            replaced.iter().try_for_each(|(path, old)| write_atomically(path, old))?;
            bail!(
                "Slurm cannot read the new configuration, so the old one is back; check `node_conf` and `conf`: {error}"
            );
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.main.with_file_name(name)
    }

    fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    fn reads_yaml(&self) -> bool {
        self.release.0 >= READS_YAML_FROM && self.path(YAML_FILE).exists()
    }

    /// Once written, the tree is kept up to date unasked. Only `is_asked` adds it to a file of the site's.
    fn topology_form(&self, is_asked: bool) -> anyhow::Result<Option<Form>> {
        Ok(if self.reads_yaml() && (is_asked || has_our_entry(&self.text(YAML_FILE)?)) {
            Some(Form::Yaml)
        } else {
            (is_asked || self.text(CONF_FILE)?.starts_with(HEADER)).then_some(Form::Conf)
        })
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
        let release @ Release(version, _) = match self.slurm_version {
            Some(release) => release,
            None => {
                slurm.release().await.context("cannot tell Slurm's version; give it with --slurm-version")?
            }
        };
        if self.apply && !main.exists() {
            bail!("{} does not exist; set SLURM_CONF, or `slurm.conf` in the policy", main.display());
        }
        let site = Site::load(&main)?;
        let can_ask = (self.apply || self.topology) && main.exists() && !lacks_include_file(&site, &main);
        let survey = if can_ask { slurm.survey_for_census().await.ok() } else { None };
        let mut target =
            Target { census: Census::new(policy, survey.as_ref()), slurm, main, release, sandboxed };
        let mut old = Declared::default();
        if self.apply {
            old = Declared::parse(&target.text(INCLUDE_FILE)?, &target.text(GRES_FILE)?);
            let is_ours = |name: &str| {
                split_node(&policy.cluster, name).is_some_and(|(pool, _)| policy.pool(pool).is_some())
            };
            old.adopt(&site, is_ours, &target.devices());
        }
        if target.census.has_answered() {
            check_partitions(&target.slurm, policy, &old).await?;
        }
        // Whatever would be refused is found before anything is changed.
        let (preview, _) = self.draft(policy, version, &site, &target, &old).await?;
        if !self.apply || self.dry_run {
            return Ok(preview);
        }
        // The service goes first: it must know a node before Slurm asks for it, and may refuse the policy.
        let reloaded = match control::ask::<String>(&policy.state_dir, &Request::Reload) {
            Ok(version) => Some(format!("The service has version {version} of the policy.")),
            Err(error) if error.is::<control::NotRunning>() => None,
            Err(error) => return Err(error.context("the service refused the policy, so nothing was written")),
        };
        let (_, exposed) = self.draft(policy, version, &site, &target, &old).await?;
        let guard = target.guard(policy, &exposed).await?;
        let written = async {
            if target.census.has_answered() {
                close_partitions(&target.slurm, policy, &old).await?;
            }
            let (outcome, _) = self.draft(policy, version, &site, &target, &old).await?;
            target.write(&outcome).await.map(|()| outcome)
        };
        let mut outcome = match written.await {
            Ok(outcome) => outcome,
            Err(error) => return Err(target.slurm.lift(guard).await.map_or_else(Into::into, |()| error)),
        };
        outcome.notes.splice(..0, reloaded);
        if target.census.has_answered() && release >= MOVES_NODES_FROM {
            let failed = "the file is written, but nodes still have a place in the old topology; apply again before slurmctld restarts";
            target.slurm.forget_stale_moves().await.context(failed)?;
        }
        if outcome.may_reconfigure() {
            let pause = pause_launches(&target.slurm, policy, version, &target.census.ours()).await;
            let reconfigured = target.slurm.reconfigure().await;
            let _ = target.slurm.lift(pause).await;
            reconfigured.context("the file is written, but Slurm was not reconfigured")?;
            outcome.reconfigured = true;
            // Slurm itself drops a reservation whose nodes have all gone, and the service lifts any that is left.
            let _ = target.slurm.lift(guard).await;
        }
        Ok(outcome)
    }

    /// The files as they can safely be now, and the nodes that must take no job until Slurm has them.
    async fn draft(
        &self,
        policy: &Policy,
        version: Version,
        site: &Site,
        target: &Target<'_>,
        old: &Declared,
    ) -> anyhow::Result<(Outcome, Vec<String>)> {
        let wanted: Vec<NodeLine> =
            policy.pools.iter().map(|pool| pool_line(pool, site, &target.devices())).collect();
        let vms = if old.nodes.is_empty() { Vms::default() } else { known_vms(policy) };
        let next = target.census.transition(old, &wanted, &vms)?;
        let hook_dir = policy.slurm.hook_dir.clone().unwrap_or(env::current_exe()?.with_file_name(""));
        let topology = target.topology_form(self.topology)?;
        let (sizes, kept) = (next.sizes.clone(), next.kept.clone());
        let plan = Plan { policy, version, hook_dir: &hook_dir, site, sizes, kept, topology };
        let mut outcome = generate(&plan, target)?;
        if !next.surplus.is_empty() {
            let list = hostlist::compress(&next.surplus);
            outcome.notes.push(format!("Still declared, so that their jobs can finish: {list}. They take no new ones. Apply again when they are off."));
        }
        if !next.naming_jobs.is_empty() {
            let jobs = Vec::from_iter(next.naming_jobs.iter().map(u32::to_string)).join(", ");
            outcome.notes.push(format!(
                "Slurm would fail the jobs that name some of them: {jobs}. One that asked for them with --nodelist \
                 waits until you run `scontrol update jobid=JOB reqnodelist=` or cancel it."
            ));
        }
        let line_of = |node: &str| {
            let (pool, _) = split_node(&policy.cluster, node)?;
            wanted.get(policy.pools.iter().position(|known| known.name == pool)?)
        };
        for advice in kept_advice(&next, target.census.has_answered(), line_of) {
            outcome.notes.push(advice.to_string());
            outcome.advice.push(advice);
        }
        if self.apply {
            for (name, new) in &outcome.files {
                let (path, old) = (target.path(name), target.text(name)?);
                if old != *new && !old.is_empty() && !old.starts_with(HEADER) && *name != YAML_FILE {
                    bail!("{} is the site's own; move it away to have it generated", path.display());
                }
                outcome.changed.extend((old != *new).then_some(path));
            }
            let is_live = site.includes_ours && target.census.has_answered();
            let wait = if is_live { waiting_leader_note(&target.slurm).await? } else { None };
            let restart = restart_note(&plan, target, &outcome.files[INCLUDE_FILE]).await?;
            (outcome.postponed, outcome.restart_needed) =
                (wait.is_some(), wait.is_none() && restart.is_some());
            outcome.notes.extend(cgroup_note(site, &outcome));
            outcome.notes.extend(wait.or(restart));
            outcome.notes.extend(backup_note(site));
        }
        Ok((outcome, next.exposed))
    }
}

fn generate(plan: &Plan<'_>, target: &Target<'_>) -> anyhow::Result<Outcome> {
    let (mut files, mut advice) = (BTreeMap::from([(INCLUDE_FILE, plan.include_file())]), plan.conflicts());
    let gres = plan.gres_file(&target.devices());
    let is_gres_included = plan.site.includes_our_gres;
    if gres.is_some() && !is_gres_included {
        let cause = "gres.conf does not include the file that --apply writes";
        let cure = match plan.site.has_own_gres {
            true => "For GPUs with a type, apply again once this line replaces its own for the pools' nodes",
            false => "Add this line to it",
        };
        advice.push(Conflict::warning(cause, format!("{cure}: Include {GRES_FILE}")));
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
    if let Some(form) = plan.topology {
        let tree = super::topology::tree(plan, &target.census, target.release);
        let text = match form {
            Form::Conf => tree.conf_file(),
            Form::Yaml => tree.yaml_file(&target.text(YAML_FILE)?).map_err(|cause| {
                anyhow!("cannot add the pools' topology to {}: {cause}", target.path(YAML_FILE).display())
            })?,
        };
        files.insert(form.file(), text);
    }
    if plan.topology == Some(Form::Conf) && target.reads_yaml() {
        let cause = format!("Slurm reads {YAML_FILE}, and ignores the {CONF_FILE} that --apply writes");
        advice.push(Conflict::warning(
            cause,
            "Run `ebbtide slurm-conf --topology --apply` to move the tree there.",
        ));
    }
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

/// What the admin must do, if reconfiguring Slurm is not enough, or not safe yet.
async fn restart_note(plan: &Plan<'_>, target: &Target<'_>, new: &str) -> anyhow::Result<Option<String>> {
    let endangered = hostlist::compress(target.census.endangered(&Declared::parse(new, "")));
    let caution = (!endangered.is_empty()).then(|| {
        format!(
            "The running slurmctld has other CPUs for {endangered} than {INCLUDE_FILE} gives, so a restart or a \
             reconfiguration would kill the jobs there. Drain those nodes, and restart it once their jobs have ended."
        )
    });
    if !plan.site.includes_ours {
        let main = target.main.display();
        let step = format!("End {main} with this line, then restart slurmctld: Include {INCLUDE_FILE}");
        return Ok(Some(caution.map_or(step.clone(), |caution| format!("{caution} {step}"))));
    }
    if lacks_include_file(plan.site, &target.main) {
        return Ok(Some(format!("{INCLUDE_FILE} is new, so restart slurmctld: systemctl restart slurmctld")));
    }
    if !target.census.has_answered() {
        return Ok(Some("slurmctld does not answer. It reads the new file when it starts.".to_owned()));
    }
    let how = if target.sandboxed {
        "scontrol shutdown slurmctld (the sandbox starts it again)"
    } else {
        "systemctl restart slurmctld"
    };
    let version = plan.version;
    let is_needed = target.census.needs_restart(version, &target.text(INCLUDE_FILE)?, new)
        || (version < Version(23, 11) && target.slurm.awaits_restart(&plan.policy.cluster).await?);
    let why = if is_needed {
        format!(
            "The nodes have changed, and `scontrol reconfigure` would kill Slurm {version}. No node that changes has a \
             job, and none takes one until slurmctld restarts."
        )
    } else if version < Version(23, 11) && target.census.lacks_change_of(plan.site) {
        let why = format!(
            "The site's own nodes have changed, and `scontrol reconfigure` would kill Slurm {version}."
        );
        return Ok(
            caution.or(Some(format!("{why} Restart slurmctld when that is safe for their jobs: {how}")))
        );
    } else if version < Version(23, 11) && target.slurm.lacks_weighted_tres(new).await? {
        format!(
            "The running slurmctld does not track the GPUs that are billed, and `scontrol reconfigure` would kill Slurm {version}."
        )
    } else if version < Version(23, 11) && target.census.has_suspended_job {
        format!(
            "A job is suspended, and after `scontrol reconfigure` Slurm {version} would never power its nodes down."
        )
    } else {
        return Ok(caution);
    };
    Ok(caution.or(Some(format!("{why} Restart slurmctld now; jobs carry on: {how}"))))
}
