//! Runs a batch as a Slurm job array. Each task is this same command, told its share through the environment.

use std::env;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use indicatif::ProgressBar;

use super::store::Store;

/// Holds `BATCH:TASKS:DIRECTORY`.
const VARIABLE: &str = "EBBTIDE_SWEEP_TASK";
/// The command comes as arguments, so none of its words is read by a shell.
const SCRIPT: &str = "#!/bin/sh\nexport RAYON_NUM_THREADS=\"${SLURM_CPUS_ON_NODE:-1}\"\nexec \"$@\"\n";
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
/// How long Slurm may stay unreachable.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Task {
    pub batch: u64,
    pub index: usize,
    pub count: usize,
    pub dir: PathBuf,
}

impl Task {
    pub fn from_env() -> Option<Task> {
        let text = env::var(VARIABLE).ok()?;
        let mut parts = text.splitn(3, ':');
        Some(Task {
            batch: parts.next()?.parse().ok()?,
            count: parts.next()?.parse().ok().filter(|count| *count > 0)?,
            dir: parts.next()?.into(),
            index: env::var("SLURM_ARRAY_TASK_ID").ok()?.parse().ok()?,
        })
    }
}

fn output(command: &mut Command) -> anyhow::Result<String> {
    let name = command.get_program().display().to_string();
    let output =
        command.output().with_context(|| format!("cannot run {name}; --slurm needs it on the PATH"))?;
    ensure!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn is_queued(name: &str) -> anyhow::Result<bool> {
    let arguments =
        ["--me", "--all", "--noheader", "--states=PD,CF,R,S,CG,RQ", "--format=%i", "--name", name];
    let mut squeue = Command::new("squeue");
    // A filter such as SQUEUE_PARTITION would hide the array, which would then be submitted again.
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        squeue.env_remove(name);
    }
    Ok(!output(squeue.args(arguments))?.is_empty())
}

fn submit(name: &str, batch: u64, tasks: usize, store: &Store) -> anyhow::Result<String> {
    store.create("task.sh")?.write_all(SCRIPT.as_bytes())?;
    let dir = std::path::absolute(&store.dir)?;
    let mut sbatch = Command::new("sbatch");
    sbatch.args(["--parsable", "--export=ALL", "--job-name", name]).arg(format!("--array=0-{}", tasks - 1));
    sbatch.arg(format!("--output={}/%A_%a.log", dir.display().to_string().replace('%', "%%")));
    sbatch.arg(dir.join("task.sh")).arg(env::current_exe()?).args(env::args_os().skip(1));
    output(sbatch.env(VARIABLE, format!("{batch}:{tasks}:{}", dir.display())))
}

/// Returns when nothing is `missing`. An array that an interrupted command left behind is waited for first.
pub(super) fn run(
    batch: u64,
    tasks: usize,
    store: &mut Store,
    missing: &dyn Fn(&Store) -> usize,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let name = format!("ebbtide-sweep-{batch:016x}");
    let wait = |store: &mut Store| {
        let (started, mut answered) = (Instant::now(), Instant::now());
        loop {
            let (queued, before) = (is_queued(&name), missing(store));
            store.refresh()?;
            bar.inc((before - missing(store)) as u64);
            match queued {
                Ok(false) => return Ok(()),
                Ok(true) => answered = Instant::now(),
                Err(error) if answered.elapsed() > STALL_TIMEOUT => return Err(error),
                Err(_) => {}
            }
            sleep((started.elapsed() / 10).clamp(PAUSES.0, PAUSES.1));
        }
    };
    if is_queued(&name)? {
        bar.suspend(|| eprintln!("Waiting for the job array {name}, which is already in the queue"));
        wait(store)?;
    }
    if missing(store) > 0 {
        let id = submit(&name, batch, tasks, store)?;
        bar.suspend(|| eprintln!("Submitted job array {id}, of {tasks} tasks; `scancel {id}` stops it"));
        wait(store)?;
    }
    match missing(store) {
        0 => Ok(()),
        left => bail!(
            "the job array ended with {left} simulations not done; its logs are in {}, which the nodes must \
             share, as they must this program and its inputs. The same command carries on",
            store.dir.display()
        ),
    }
}
