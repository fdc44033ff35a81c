//! A job's own view of the node: datasets as they were when it started, and a private directory.
//!
//! These run in Slurm's prolog and epilog, so a sound node calls neither the cloud nor its metadata server.
//! Without an agent they do nothing.

use std::fs;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};

use super::fault::{At, Cause, Result};
use super::files;
use super::node::Node;
use crate::policy::metadata::Config;

impl Node {
    fn job_dir(&self, config: &Config, job: u32) -> PathBuf {
        self.home(config).join(format!("jobs/{job}"))
    }

    /// Jobs share a fixed number of lock files, which would otherwise pile up.
    pub(super) fn lock_job(&self, job: u32) -> Result<fs::File> {
        self.journal.lock(&format!("job-{}.lock", job % 256))
    }

    pub(super) fn is_prepared(&self, config: &Config, job: u32) -> bool {
        let data = self.job_dir(config, job).join("data");
        data.is_dir() && config.datasets.iter().all(|set| data.join(&set.name).is_symlink())
    }

    /// Fails if a dataset is missing. Slurm then drains the node and requeues the job.
    pub fn prolog(&self, job: u32, user: u32) -> Result<()> {
        let Some(config) = self.journal.read().config else { return Ok(()) };
        let _lock = self.lock_job(job)?;
        self.prepare_job(&config, &std::env::var("SLURMD_NODENAME").unwrap_or_default(), job, user)
    }

    pub(super) fn prepare_job(&self, config: &Config, node: &str, job: u32, user: u32) -> Result<()> {
        let directory = self.job_dir(config, job);
        // A requeued job may have had no epilog.
        remove_job_dir(&directory)?;
        let missing = |name: &str| {
            Cause::MissingSource.because(format!("dataset {name} is not staged; run `ebbtide-agent refresh`"))
        };
        let pin = |name: &str| self.store(config, name)?.pin(&job.to_string())?.ok_or_else(|| missing(name));
        let trees = config.datasets.iter().map(|dataset| pin(&dataset.name)).collect::<Result<Vec<_>>>()?;
        files::make_dir(&directory, 0o755)?;
        if config.settings.tmpdisk_gib.is_some() {
            files::make_dir(&directory.join("tmp"), 0o700)?;
            self.limit_job(config, node, job, &directory.join("tmp"));
            lchown(directory.join("tmp"), Some(user), None).at(&directory)?;
        }
        // These come last, as tasks wait for them.
        files::make_dir(&directory.join("data"), 0o755)?;
        for (dataset, tree) in config.datasets.iter().zip(trees) {
            symlink(tree, directory.join("data").join(&dataset.name)).at(&directory)?;
        }
        Ok(())
    }

    /// The variables for a job's tasks. Runs as the job's user.
    pub fn job_environment(&self, job: u32) -> Vec<(&'static str, PathBuf)> {
        let Some(config) = self.journal.read().config else { return Vec::new() };
        let directory = self.job_dir(&config, job);
        self.await_prolog(&config, job);
        let wanted = [("EBBTIDE_DATA", "data"), ("EBBTIDE_TMPDISK", "tmp"), ("TMPDIR", "tmp")];
        wanted
            .map(|(name, part)| (name, directory.join(part)))
            .into_iter()
            .filter(|(_, path)| path.is_dir())
            .collect()
    }

    pub fn epilog(&self, job: u32) -> Result<()> {
        let Some(config) = self.journal.read().config else { return Ok(()) };
        // A dead disk fails both, and only the check has the node replaced.
        let cleared = self.clear_up(&config, job);
        self.check_after_job(&config, job)?;
        if self.journal.read().report.unhealthy.is_some() { Ok(()) } else { cleared }
    }

    fn clear_up(&self, config: &Config, job: u32) -> Result<()> {
        let _lock = self.lock_job(job)?;
        for dataset in &config.datasets {
            let store = self.store(config, &dataset.name)?;
            store.unpin(&job.to_string())?;
            store.collect()?;
        }
        remove_job_dir(&self.job_dir(config, job))?;
        self.unlimit_job(job);
        Ok(())
    }

    /// No job outlives a restart, and those that it killed had no epilog.
    pub(super) fn forget_jobs(&self, config: &Config) -> Result<()> {
        config.datasets.iter().try_for_each(|dataset| self.store(config, &dataset.name)?.unpin_all())?;
        files::children(&self.home(config).join("jobs"))?.iter().try_for_each(|job| remove_job_dir(job))
    }
}

fn remove_job_dir(directory: &Path) -> Result<()> {
    // Root needs no permission, and must never change one by a path that a user controls.
    if !rustix::process::geteuid().is_root() {
        unlock_directories(directory.join("tmp"))?;
    }
    files::remove(directory)
}

/// A job may leave directories that their owner cannot write, as Go's module cache does.
fn unlock_directories(top: PathBuf) -> Result<()> {
    let is_directory = |path: &PathBuf| fs::symlink_metadata(path).is_ok_and(|found| found.is_dir());
    let mut pending = Vec::from_iter(Some(top).filter(is_directory));
    while let Some(directory) = pending.pop() {
        files::set_mode(&directory, 0o700)?;
        pending.extend(files::children(&directory)?.into_iter().filter(is_directory));
    }
    Ok(())
}
