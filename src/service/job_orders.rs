//! Warns, signals and requeues running jobs, for the task that talks to Slurm.

use std::collections::BTreeMap;

use crate::engine::JobOrder;
use crate::slurm::{Client, Error};
use crate::time::{Span, Time};

/// A job that fails so soon after our signal is taken to have died of it.
const SIGNAL_WATCH: Span = Span::from_mins(30);

#[derive(Default)]
pub(super) struct JobOrders {
    pub queue: Vec<(u32, JobOrder)>,
    /// Signalled jobs, and until when they are watched.
    signalled: BTreeMap<u32, Time>,
}

impl JobOrders {
    /// Returns the jobs that were requeued. An order that fails holds up no other.
    pub async fn carry_out(&mut self, client: &Client) -> Vec<u32> {
        let dead = self.casualties(client).await.unwrap_or_default();
        self.queue.extend(dead.into_iter().map(|job| (job, JobOrder::Requeue)));
        let mut requeued = Vec::new();
        for (job, order) in std::mem::take(&mut self.queue) {
            let result = match &order {
                JobOrder::Warn(text) => client.warn_job(job, text).await,
                JobOrder::Signal(name) => client.signal_job(job, name).await,
                JobOrder::Requeue => client.requeue_job(job).await,
            };
            match (order, result) {
                (_, Err(error)) => tracing::warn!(job, %error, "a command about a job failed"),
                (JobOrder::Signal(_), Ok(())) => drop(self.signalled.insert(job, Time::now() + SIGNAL_WATCH)),
                (JobOrder::Requeue, Ok(())) => {
                    self.signalled.remove(&job);
                    requeued.push(job);
                }
                (JobOrder::Warn(_), Ok(())) => {}
            }
        }
        requeued
    }

    /// A signal that is not trapped kills a job, and Slurm calls that a failure of the job's own.
    async fn casualties(&mut self, client: &Client) -> Result<Vec<u32>, Error> {
        let now = Time::now();
        self.signalled.retain(|_, until| *until > now);
        if self.signalled.is_empty() {
            return Ok(Vec::new());
        }
        let jobs = client.recent_jobs_among(&self.signalled.keys().copied().collect::<Vec<_>>()).await?;
        let alive = ["RUNNING", "SUSPENDED", "COMPLETING"];
        self.signalled
            .retain(|id, _| jobs.iter().any(|job| job.id == *id && alive.contains(&job.state.as_str())));
        Ok(jobs.iter().filter(|job| job.state == "FAILED" && job.requeueable).map(|job| job.id).collect())
    }
}
