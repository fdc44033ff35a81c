//! Holds each job's private directory to the `tmpdisk` that Slurm gave the job, by a project quota.
//!
//! A node that cannot set quotas still runs jobs, and says that `tmpdisk` is not enforced.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fault::{At, Cause, Result, warn_of};
use super::node::Node;
use super::{files, process};
use crate::policy::metadata::Config;
use crate::slurm::hostlist;

/// Projects from here on are ours, clear of those that a site numbers by hand.
const FIRST_PROJECT: u32 = 1 << 30;
/// What a job gets at least if it asks for no `tmpdisk`, since it has a `TMPDIR` all the same.
const LEAST_UNASKED_BYTES: u64 = 1 << 30;
const LEAST_FILES: u64 = 1000;
const TOOL_TIMEOUT: Duration = Duration::from_secs(20);

/// What the boot found out about the file system that holds the jobs' directories.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quotas {
    mount_point: PathBuf,
    /// Room that neither a dataset nor `tmpdisk` takes.
    spare_bytes: u64,
}

/// What a job has on this node.
#[derive(Debug, PartialEq, Eq)]
struct Allocation {
    cpus: u64,
    tmpdisk_bytes: Option<u64>,
}

impl Node {
    /// Finds out, once a boot, whether quotas can be set.
    pub(super) fn prepare_quotas(&self, config: &Config) -> Result<()> {
        let Some(offered_gib) = config.settings.tmpdisk_gib else { return Ok(()) };
        let found = Quotas::probe(&self.home(config), offered_gib << 30).map_err(|fault| fault.message);
        if let Err(why) = &found {
            tracing::warn!("tmpdisk is not enforced: {why}");
            self.tell_console(&format!("tmpdisk is not enforced: {why}"));
        }
        self.journal.update(|state| state.quotas = Some(found))
    }

    /// Why a job could take more than its `tmpdisk`, if the node offers any.
    pub fn tmpdisk_warning(&self) -> Option<String> {
        self.journal.read().quotas?.err()
    }

    /// `directory` is new and empty. A failure here must not fail the job.
    pub(super) fn limit_job(&self, config: &Config, node: &str, job: u32, directory: &Path) {
        let (Some(Ok(quotas)), Some(offered_gib)) = (self.journal.read().quotas, config.settings.tmpdisk_gib)
        else {
            return;
        };
        // If Slurm does not say, the job may have been given all that the node offers.
        let bytes = match warn_of(self.allocation(node, job)) {
            Some(Allocation { tmpdisk_bytes: None, cpus }) => quotas.unasked_share(cpus, cpu_count()),
            allocation => {
                allocation.and_then(|found| found.tmpdisk_bytes).unwrap_or(u64::MAX).min(offered_gib << 30)
            }
        };
        let (project, path) = (project_of(job).to_string(), directory.to_string_lossy());
        warn_of(quotas.set_limit(job, bytes).and_then(|()| run("chattr", &["-p", &project, "+P", &path])));
    }

    /// Frees the job's entry in the quota file.
    pub(super) fn unlimit_job(&self, job: u32) {
        if let Some(Ok(quotas)) = self.journal.read().quotas {
            warn_of(quotas.set_limit(job, 0));
        }
    }

    /// Slurm's prolog has no variable for a job's generic resources.
    fn allocation(&self, node: &str, job: u32) -> Result<Allocation> {
        let shown = self.slurm("scontrol", &["--details", "show", "job", &job.to_string()])?;
        parse_allocation(&shown, job, node).ok_or_else(|| {
            Cause::Other.because(format!("Slurm does not show what job {job} has on {node:?}"))
        })
    }
}

impl Quotas {
    fn probe(home: &Path, offered_bytes: u64) -> Result<Quotas> {
        let shown = run(
            "findmnt",
            &[
                "--noheadings",
                "--first-only",
                "--direction=backward",
                "--output=OPTIONS,TARGET",
                "--target",
                &home.to_string_lossy(),
            ],
        )?;
        let (options, mount_point) = shown.trim().split_once(' ').unwrap_or_default();
        let mount_point = PathBuf::from(mount_point.trim());
        if !options.split(',').any(|option| option == "prjquota") {
            let cure = "the agent's own disks have it if the kernel has the module quota_v2";
            return Err(Cause::LocalSsd
                .because(format!("{} is not mounted with prjquota; {cure}", mount_point.display())));
        }
        let quotas =
            Quotas { mount_point, spare_bytes: files::free_bytes(home)?.saturating_sub(offered_bytes) };
        // No job has the id 0.
        quotas.set_limit(0, 0).map(|()| quotas)
    }

    /// The spare room is shared out by CPUs, so these jobs cannot fill it under each other either.
    fn unasked_share(&self, cpus: u64, node_cpus: u64) -> u64 {
        (self.spare_bytes / node_cpus.max(cpus).max(1) * cpus).max(LEAST_UNASKED_BYTES)
    }

    /// The job gets the same share of the inodes as of the bytes. Zero is no limit.
    fn set_limit(&self, job: u32, bytes: u64) -> Result<()> {
        let size = rustix::fs::statvfs(&self.mount_point).at(&self.mount_point)?;
        let bytes_per_file = (size.f_blocks * size.f_frsize / size.f_files.max(1)).max(1);
        let files = if bytes == 0 { 0 } else { (bytes / bytes_per_file).max(LEAST_FILES) };
        let [project, kib, files] =
            [project_of(job).into(), bytes.div_ceil(1024), files].map(|n| n.to_string());
        run("setquota", &["-P", &project, "0", &kib, "0", &files, &self.mount_point.to_string_lossy()])
            .map(drop)
    }
}

fn project_of(job: u32) -> u32 {
    FIRST_PROJECT + job % FIRST_PROJECT
}

/// All of the machine's, whatever this process is confined to.
fn cpu_count() -> u64 {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    text.lines().filter(|line| line.starts_with("processor")).count() as u64
}

fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    // A prolog's PATH lacks these.
    command.args(arguments).env("PATH", std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
    let why = match process::run(command, TOOL_TIMEOUT) {
        Ok(finished) if finished.status.success() => return Ok(finished.output),
        Ok(finished) => finished.complaint(),
        Err(error) => format!("{error}; install the packages quota and e2fsprogs in the image"),
    };
    Err(Cause::LocalSsd.because(format!("{program} failed: {why}")))
}

/// Reads a line like `Nodes=n[0-1] CPU_IDs=0-1,4 Mem=7852 GRES=gpu:1(IDX:0),tmpdisk(CNT:5368709120)`.
fn parse_allocation(shown: &str, job: u32, node: &str) -> Option<Allocation> {
    // The id of an array or of a heterogeneous job shows all of its parts.
    let heading = format!("JobId={job} ");
    let lines = shown.lines().skip_while(|line| !line.starts_with(&heading));
    let line = lines.filter_map(|line| line.trim_start().strip_prefix("Nodes=")).find(|line| {
        let nodes = line.split(' ').next().unwrap_or_default();
        hostlist::expand(nodes).is_ok_and(|names| names.iter().any(|name| name == node))
    })?;
    let field = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
    let span = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(u64::from(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    let tmpdisk =
        field("GRES=")?.split(',').find_map(|gres| gres.strip_prefix("tmpdisk")?.strip_prefix(['(', ':']));
    let count = |text: &str| text.rsplit("CNT:").next()?.split(['(', ')']).next()?.parse().ok();
    let tmpdisk_bytes = match tmpdisk {
        Some(text) => Some(count(text)?).filter(|bytes| *bytes > 0),
        None => None,
    };
    Some(Allocation { cpus: field("CPU_IDs=")?.split(',').map(span).sum::<Option<u64>>()?, tmpdisk_bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_what_slurm_gave_it_on_this_node() {
        let shown = "JobId=8 ArrayJobId=7 ArrayTaskId=0 JobName=a\n     Nodes=n1 CPU_IDs=6 Mem=1 GRES=tmpdisk(CNT:1)\n\n\
            JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=a\n   NumNodes=4 NumCPUs=4\n   JOB_GRES=tmpdisk:10737418240\n     \
            Nodes=n[0-1] CPU_IDs=0-1,4 Mem=7852 GRES=gpu:2(IDX:0,2),tmpdisk(CNT:5368709120)\n     \
            Nodes=n2 CPU_IDs=0-7 Mem=7852 GRES=\n     Nodes=n3 CPU_IDs=0 Mem=1 GRES=tmpdisk:4096\n";
        let on = |node| parse_allocation(shown, 7, node).map(|found| (found.cpus, found.tmpdisk_bytes));
        assert_eq!(
            [on("n1"), on("n2"), on("n3"), on("n4")],
            [Some((3, Some(5 << 30))), Some((8, None)), Some((1, Some(4096))), None]
        );
    }

    #[test]
    fn a_job_that_asks_for_none_shares_the_spare_room_by_its_cpus() {
        let quotas = Quotas { mount_point: "/".into(), spare_bytes: 64 << 30 };
        assert_eq!(
            [(8, 32), (1, 192)].map(|(cpus, all)| quotas.unasked_share(cpus, all)),
            [16 << 30, 1 << 30]
        );
    }
}
