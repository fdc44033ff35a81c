//! The job steps that run on this node, read from `/proc`. Unlike asking Slurm, this needs no controller.

use std::collections::HashMap;
use std::fs;

use rustix::process::{Signal, geteuid};

/// These catch every signal, only to pass it on to the tasks.
const RELAYS: [&str; 2] = ["srun", "slurmstepd"];

struct Process {
    name: String,
    parent: u32,
    /// The signals that it catches, or blocks so as to wait for them. Bit 0 is signal 1.
    handled: u64,
    /// For a `slurmstepd`, its job's id and its step's.
    step: Option<(String, String)>,
}

pub struct Steps(HashMap<u32, Process>);

impl Steps {
    pub fn read() -> Steps {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Steps(pids.filter_map(|pid| Some((pid, Process::read(pid)?))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(|process| process.step.is_none())
    }

    /// The job's script runs here, and none of the job's processes here is prepared for the signal.
    pub fn is_unprepared(&self, job: &str, signal: Signal) -> bool {
        let is_script = |(id, step): &(String, String)| id == job && step == "batch";
        let handles = |process: &&Process| {
            process.handled >> (signal.as_raw() - 1) & 1 == 1 && !RELAYS.contains(&process.name.as_str())
        };
        self.0.values().any(|process| process.step.as_ref().is_some_and(is_script))
            && self.0.values().filter(handles).all(|process| self.job_of(process) != Some(job))
    }

    fn job_of<'a>(&'a self, process: &'a Process) -> Option<&'a str> {
        let ancestors = std::iter::successors(Some(process), |process| self.0.get(&process.parent));
        // A pid that was reused during the reading could close a loop.
        ancestors.take(self.0.len()).find_map(|process| Some(process.step.as_ref()?.0.as_str()))
    }
}

impl Process {
    fn read(pid: u32) -> Option<Process> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        let mask = |key| u64::from_str_radix(field(key)?, 16).ok();
        let name = field("Name:")?.to_owned();
        // Any user can give a process that name.
        let is_slurms = name == "slurmstepd" && field("Uid:")?.parse() == Ok(geteuid().as_raw());
        let step = is_slurms.then(|| step_of(pid)).flatten();
        Some(Process {
            name,
            parent: field("PPid:")?.parse().ok()?,
            handled: mask("SigCgt:")? | mask("SigBlk:")?,
            step,
        })
    }
}

/// From a title like `slurmstepd: [12.batch]`.
fn step_of(pid: u32) -> Option<(String, String)> {
    let title = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    let (job, rest) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some((job.into(), rest.split([']', ' ', '+']).next()?.into()))
}
