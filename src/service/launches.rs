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

struct Suspect {
    prolog_killed_at: Time,
    /// Its node has said once that it does not run the script.
    was_missed: bool,
}

/// Takes the jobs whose prologs were killed. It has a task of its own, since a node may take long to answer.
pub(super) struct Handle(mpsc::UnboundedSender<(Client, u32, Time)>);

impl Handle {
    pub fn start(service: Sender) -> Handle {
        let (sender, inbox) = mpsc::unbounded_channel();
        tokio::spawn(watch(inbox, service));
        Handle(sender)
    }

    pub fn check(&self, client: Client, job: u32) {
        let _ = self.0.send((client, job, Time::now()));
    }
}

async fn watch(mut inbox: mpsc::UnboundedReceiver<(Client, u32, Time)>, service: Sender) {
    let suspect = |job, at| (job, Suspect { prolog_killed_at: at, was_missed: false });
    while let Some((client, job, at)) = inbox.recv().await {
        let mut suspects = BTreeMap::from([suspect(job, at)]);
        while !suspects.is_empty() {
            tokio::time::sleep(CHECK_EVERY).await;
            suspects
                .extend(std::iter::from_fn(|| inbox.try_recv().ok()).map(|(_, job, at)| suspect(job, at)));
            suspects.retain(|_, suspect| Time::now() < suspect.prolog_killed_at + GIVE_UP_AFTER);
            if let Err(error) = review(&client, &mut suspects, &service).await {
                tracing::debug!(%error, "jobs whose prologs were killed will be checked again");
            }
        }
    }
}

/// Reports each suspect that was never launched, and keeps only those that are still in doubt.
async fn review(
    client: &Client,
    suspects: &mut BTreeMap<u32, Suspect>,
    service: &Sender,
) -> Result<(), Error> {
    let queue = client.queue().await?;
    let runs: Vec<&JobRow> =
        queue.iter().filter(|job| job.state == "RUNNING" && suspects.contains_key(&job.id)).collect();
    let loaded_at = match runs.first() {
        Some(_) => client.settings().await?.loaded_at().parse().ok().map(Time::from_secs),
        None => None,
    };
    let mut in_doubt = BTreeMap::new();
    for job in runs {
        let Suspect { prolog_killed_at, was_missed } = suspects[&job.id];
        // A later job was launched by the controller that runs now.
        let is_old = job.start <= loaded_at.min(Some(prolog_killed_at));
        let Some(script) = launched_script(job, &queue).filter(|_| is_old) else { continue };
        match client.lacks_script(script.id).await? {
            Some(false) => {}
            Some(true) if was_missed => drop(service.send(Message::LaunchDropped(script.clone()))),
            answer => {
                in_doubt.insert(job.id, Suspect { prolog_killed_at, was_missed: answer.is_some() });
            }
        }
    }
    *suspects = in_doubt;
    Ok(())
}

/// The job that has `job`'s script, if Slurm takes that script to be running.
fn launched_script<'a>(job: &'a JobRow, queue: &'a [JobRow]) -> Option<&'a JobRow> {
    let whole = job.leader.unwrap_or(job.id);
    let components = || queue.iter().filter(move |other| other.leader.unwrap_or(other.id) == whole);
    let is_launched = components().all(|other| other.state == "RUNNING");
    is_launched.then(|| components().find(|other| other.id == whole && other.batch))?
}
