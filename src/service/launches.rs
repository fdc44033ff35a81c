//! Finds the batch jobs whose launch slurmctld dropped as it stopped.
//!
//! A stopping slurmctld kills each prolog, and then launches that job if its nodes are up, although it no longer
//! sends anything. The job would hold its nodes, with no process, until its time limit.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::mpsc;

use super::{Message, Sender};
use crate::slurm::{Client, Error, JobRow};
use crate::time::{Span, Time};

/// Also the time between the two answers of a node, in which a job that has just ended leaves the queue.
const CHECK_EVERY: Duration = Duration::from_secs(3);
/// How long slurmctld and the node have to answer.
const GIVE_UP_AFTER: Span = Span::from_mins(30);
/// A stopping slurmctld launches jobs in vain for no longer than this.
const STOP_TAKES: Span = Span::from_secs(2);

/// What suggests that a launch was dropped.
pub(super) enum Sign {
    PrologKilled(u32),
    /// slurmctld has started, or read its configuration again. It may have killed a prolog that had yet to call us.
    Reloaded,
}

#[derive(Clone, Copy)]
struct Suspect {
    since: Time,
    /// Its node has said once that it does not run the script.
    was_missed: bool,
}

/// It has a task of its own, since a node may take long to answer.
pub(super) struct Handle(mpsc::UnboundedSender<(Client, Sign, Time)>);

impl Handle {
    pub fn start(service: Sender) -> Handle {
        let (sender, inbox) = mpsc::unbounded_channel();
        tokio::spawn(watch(inbox, service));
        Handle(sender)
    }

    pub fn check(&self, client: Client, sign: Sign) {
        let _ = self.0.send((client, sign, Time::now()));
    }
}

#[derive(Default)]
struct Inquiry {
    suspects: BTreeMap<u32, Suspect>,
    /// When we heard of a reload, until its suspects have been found.
    reload: Option<Time>,
}

async fn watch(mut inbox: mpsc::UnboundedReceiver<(Client, Sign, Time)>, service: Sender) {
    let mut inquiry = Inquiry::default();
    while let Some((client, sign, at)) = inbox.recv().await {
        inquiry.add(sign, at);
        while !inquiry.suspects.is_empty() || inquiry.reload.is_some() {
            tokio::time::sleep(CHECK_EVERY).await;
            while let Ok((_, sign, at)) = inbox.try_recv() {
                inquiry.add(sign, at);
            }
            let oldest = Time::now() - GIVE_UP_AFTER;
            inquiry.suspects.retain(|_, suspect| suspect.since > oldest);
            inquiry.reload.take_if(|at| *at <= oldest);
            if let Err(error) = inquiry.review(&client, &service).await {
                tracing::debug!(%error, "jobs whose launches may have been dropped will be checked again");
            }
        }
    }
}

impl Inquiry {
    fn add(&mut self, sign: Sign, at: Time) {
        match sign {
            Sign::PrologKilled(job) => {
                _ = self.suspects.insert(job, Suspect { since: at, was_missed: false })
            }
            Sign::Reloaded => self.reload = Some(at),
        }
    }

    /// Reports each suspect that was never launched, and keeps only those that are still in doubt.
    async fn review(&mut self, client: &Client, service: &Sender) -> Result<(), Error> {
        let queue = client.queue().await?;
        let loaded_at = client.settings().await?.loaded_at().parse().ok().map(Time::from_secs);
        // A later job was launched by the controller that runs now.
        let runs: Vec<&JobRow> =
            queue.iter().filter(|job| job.state == "RUNNING" && job.start <= loaded_at).collect();
        if let Some(since) = self.reload.take() {
            for job in last_launches(&runs) {
                self.suspects.entry(job).or_insert(Suspect { since, was_missed: false });
            }
        }
        let mut in_doubt = BTreeMap::new();
        for job in runs {
            let Some(&suspect) = self.suspects.get(&job.id) else { continue };
            let Some(script) = launched_script(job, &queue).filter(|_| job.start <= Some(suspect.since))
            else {
                continue;
            };
            match client.lacks_script(script.id).await? {
                Some(false) => {}
                Some(true) if suspect.was_missed => {
                    drop(service.send(Message::LaunchDropped(script.clone())))
                }
                answer => _ = in_doubt.insert(job.id, Suspect { was_missed: answer.is_some(), ..suspect }),
            }
        }
        self.suspects = in_doubt;
        Ok(())
    }
}

/// The jobs that started last. After a crash a script may be missing because it has ended, so a job that must not run
/// twice is left out. So is one whose node may still be running its `Prolog`.
fn last_launches(runs: &[&JobRow]) -> Vec<u32> {
    let since = runs.iter().filter_map(|job| job.start).max().map(|last| last - STOP_TAKES);
    let is_suspect = |job: &&&JobRow| job.start >= since && job.requeueable && job.reason != "Prolog";
    runs.iter().filter(is_suspect).map(|job| job.id).collect()
}

/// The job that has `job`'s script, if Slurm takes that script to be running.
fn launched_script<'a>(job: &'a JobRow, queue: &'a [JobRow]) -> Option<&'a JobRow> {
    let whole = job.leader.unwrap_or(job.id);
    let components = || queue.iter().filter(move |other| other.leader.unwrap_or(other.id) == whole);
    let is_launched = components().all(|other| other.state == "RUNNING");
    is_launched.then(|| components().find(|other| other.id == whole && other.batch))?
}
