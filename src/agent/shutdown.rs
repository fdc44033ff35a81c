//! A node's last moments: the Spot preemption notice, and the power button that comes before every stop.
//!
//! Left alone, systemd sends each job TERM at the button, and Slurm records the job as failed. If the power goes
//! under a running job, Slurm requeues it. So a node that has jobs puts its shutdown off. Why the VM is stopping
//! does not matter, nor whether a notice came first: the service deletes only nodes that have no job.

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use super::fault::warn_of;
use super::journal::Priority;
use super::logind::DelayLock;
use super::metadata::Metadata;
use super::node::Node;
use super::steps::Steps;

const TICK: Duration = Duration::from_secs(1);
const LOCK_RETRY_PAUSE: Duration = Duration::from_secs(15);
/// The most that a silent controller may add to an idle node's shutdown.
const IDLE_QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);
const SIGNAL_TRIES: u32 = 3;
/// For so many ticks after the signal, a job that dies of it is requeued.
const CASUALTY_CHECKS: u32 = 15;

pub(super) enum Warning {
    Preemption,
    /// It waits until this is dropped.
    Shutdown(Box<dyn Send>),
}

/// A Pod's first process waits for the agent, so the agent's own life is what delays the end.
struct Life;

impl Drop for Life {
    fn drop(&mut self) {
        std::process::exit(0);
    }
}

/// In a Pod, TERM announces the end.
pub(super) fn report_termination(metadata: &Metadata, warnings: &Sender<Warning>) {
    if metadata.http.wait(async { signal(SignalKind::terminate()).ok()?.recv().await }).is_some() {
        let _ = warnings.send(Warning::Shutdown(Box::new(Life)));
    }
}

/// Keeps a delay lock, and hands it over when a shutdown begins.
pub(super) fn report_shutdowns(warnings: &Sender<Warning>) {
    let mut explained = false;
    loop {
        match DelayLock::take().and_then(DelayLock::await_shutdown) {
            Ok(lock) => drop(warnings.send(Warning::Shutdown(Box::new(lock)))),
            Err(error) if !explained => tracing::warn!(
                "cannot delay a shutdown, so a preemption would fail this node's jobs; \
                 it needs systemd-logind, systemd-inhibit and busctl: {error}"
            ),
            Err(_) => {}
        }
        explained = true;
        std::thread::sleep(LOCK_RETRY_PAUSE);
    }
}

struct Job {
    /// As `slurmstepd` has it.
    number: String,
    /// As commands take it, such as `12_3`.
    id: String,
}

/// The jobs that were signalled, and may yet die of it.
struct Signalled {
    signal: Signal,
    jobs: Vec<Job>,
    checks_left: u32,
}

impl Node {
    pub(super) fn heed(&self, metadata: &Metadata, name: &str, warnings: &Receiver<Warning>) {
        // A restarted agent does not signal twice.
        let mut warned = self.journal.read().report.preempted;
        let (mut signalled, mut lock) = (None, None);
        loop {
            let warning = warnings.recv_timeout(TICK).ok();
            let preempted = matches!(warning, Some(Warning::Preemption));
            if let Some(Warning::Shutdown(held)) = warning {
                tracing::info!("the node shuts down once it has no job");
                lock = Some(held);
            }
            // A job that dies of the signal is seen to before the lock goes.
            let busy = lock.is_some() && self.has_jobs(name);
            if (preempted || busy) && !std::mem::replace(&mut warned, true) {
                signalled = self.signal_jobs(name);
            }
            if preempted {
                warn_of(self.journal.update(|state| state.report.preempted = true));
                self.publish(metadata, Priority::Urgent);
            }
            signalled = signalled.and_then(|signalled| self.requeue_casualties(name, signalled));
            lock = lock.filter(|_| busy);
        }
    }

    /// Only the controller knows of a job that is still being launched, or is in its prolog or epilog.
    fn has_jobs(&self, name: &str) -> bool {
        !Steps::read().is_empty()
            || !self.queue(IDLE_QUERY_TIMEOUT, name, "RUNNING,COMPLETING", "--format=%A").is_empty()
    }

    /// The fields of each of the node's jobs in those states, or no job if Slurm does not answer.
    pub(super) fn queue(&self, limit: Duration, name: &str, states: &str, format: &str) -> Vec<Vec<String>> {
        let (states, nodes) = (format!("--states={states}"), format!("--nodelist={name}"));
        let listed = self.slurm_within(limit, "squeue", &["--noheader", "--all", &states, &nodes, format]);
        let listed = warn_of(listed).unwrap_or_default();
        // Slurm's warnings come in the same stream.
        let rows = listed.lines().filter(|line| line.starts_with(|c: char| c.is_ascii_digit()));
        rows.map(|line| line.split_whitespace().map(str::to_owned).collect()).collect()
    }

    /// Sends `preempt_signal`, except to the jobs that it could only kill.
    fn signal_jobs(&self, name: &str) -> Option<Signalled> {
        let word = self.journal.read().config?.settings.preempt_signal?;
        let (signal, steps) = (signal_named(&word)?, Steps::read());
        let running = self.queue(QUERY_TIMEOUT, name, "RUNNING", "--format=%A %i").into_iter();
        let running =
            running.filter_map(|row| row.try_into().ok()).map(|[number, id]: [_; 2]| Job { number, id });
        let (spared, jobs): (Vec<_>, Vec<_>) =
            running.partition(|job| steps.is_unprepared(&job.number, signal));
        let (option, nodes) = (format!("--signal={word}"), format!("--nodelist={name}"));
        let mut arguments = vec![option.as_str(), "--full", "--state=RUNNING", &nodes];
        if !spared.is_empty() {
            let ids = Vec::from_iter(spared.iter().map(|job| job.id.as_str())).join(", ");
            tracing::info!("no {word} for the jobs that do not handle it: {ids}");
            if jobs.is_empty() {
                return None;
            }
            arguments.extend(jobs.iter().map(|job| job.id.as_str()));
        }
        let sent = (0..SIGNAL_TRIES).any(|_| warn_of(self.slurm("scancel", &arguments)).is_some());
        tracing::info!(sent, "the VM is stopping: scancel {option}");
        Some(Signalled { signal, jobs, checks_left: CASUALTY_CHECKS })
    }

    /// Requeues the jobs that died of the signal, and returns what is still to be watched.
    fn requeue_casualties(&self, name: &str, mut signalled: Signalled) -> Option<Signalled> {
        signalled.checks_left =
            signalled.checks_left.checked_sub(1).filter(|_| !signalled.jobs.is_empty())?;
        for row in self.queue(QUERY_TIMEOUT, name, "FAILED", "--Format=JobID: ,exit_code: ,Requeue: ") {
            let [number, status, requeue] = &row[..] else { continue };
            if requeue == "1"
                && is_death_by(signalled.signal, status)
                && let Some(at) = signalled.jobs.iter().position(|job| job.number == *number)
                && warn_of(self.slurm("scontrol", &["requeue", &signalled.jobs[at].id])).is_some()
            {
                tracing::info!("job {} died of the signal, and is requeued", signalled.jobs.remove(at).id);
            }
        }
        Some(signalled)
    }
}

/// `squeue` gives a wait status, or `EXIT:SIGNAL`. A script whose command dies of signal N exits with 128 + N.
fn is_death_by(signal: Signal, status: &str) -> bool {
    let (number, code) = (signal.as_raw(), 128 + signal.as_raw());
    let dumped_core = number | 0x80;
    [number, dumped_core, code << 8].iter().any(|raw| status == raw.to_string())
        || [format!("0:{number}"), format!("{code}:0")].iter().any(|pair| status == pair)
}

fn signal_named(name: &str) -> Option<Signal> {
    Some(match name {
        "HUP" => Signal::HUP,
        "INT" => Signal::INT,
        "QUIT" => Signal::QUIT,
        "USR1" => Signal::USR1,
        "USR2" => Signal::USR2,
        "TERM" => Signal::TERM,
        "URG" => Signal::URG,
        "XCPU" => Signal::XCPU,
        _ => return None,
    })
}
