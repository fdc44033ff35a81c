//! Follows the jobs that we have had requeued, and replaces the two minutes that Slurm makes them wait.

use std::collections::BTreeMap;

use crate::slurm::{Client, Error, JobRow};
use crate::time::{Span, Time};

pub(super) const DROPPED_LAUNCH: &str =
    "slurmctld stopped as it launched the job, whose script never started";
/// After this long, Slurm's own wait for a requeued job is over anyway.
const FOLLOW_FOR: Span = Span::from_mins(2);
/// A launch in the same second as the kill would be taken for the old one.
const SHORTEST_WAIT: Span = Span::from_secs(1);
/// A job that started so recently may have been launched after its VM was lost.
const RECENT_START: Span = Span::from_mins(2);
/// Slurm tries an unanswered launch for ten seconds, and looks at a deferred one every ten. It drops either if the job
/// is pending then, and would otherwise hold it against the job's next attempt.
const LAUNCH_DROPPED_AFTER: Span = Span::from_secs(12);

struct Requeue {
    start_at: Time,
    followed_until: Time,
}

/// By job, or by the leader of a heterogeneous one.
#[derive(Default)]
pub(super) struct Requeues(BTreeMap<u32, Requeue>);

impl Requeues {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, job: u32, not_before: Option<Time>) {
        let now = Time::now();
        let start_at = not_before.unwrap_or(now).max(now + SHORTEST_WAIT);
        self.0.insert(job, Requeue { start_at, followed_until: now + FOLLOW_FOR });
    }

    /// For a batch job whose node we have downed. With `requeue_on_resume_failure`, it may be one that forbids a requeue.
    pub async fn add_evicted(&mut self, client: &Client, job: &JobRow, not_before: Option<Time>) {
        // When a heterogeneous job's first component loses a node, Slurm may requeue that component alone.
        // It refuses this command for the components that it has requeued, and carries it out for the others.
        if job.leader == Some(job.id) {
            let _ = client.requeue_job(job.id).await;
        }
        let now = Time::now();
        let may_be_launching = !job.is_configuring() && job.start > Some(now - RECENT_START);
        let safe_at = may_be_launching.then_some(now + LAUNCH_DROPPED_AFTER);
        self.add(job.leader.unwrap_or(job.id), not_before.max(safe_at));
    }

    /// Requeues a job that was never launched, even if it forbids that.
    pub async fn relaunch(&mut self, client: &Client, job: &JobRow) -> Result<(), Error> {
        let forbidding = Vec::from_iter((!job.requeueable).then_some(job.id));
        let _ = client.annotate(&[job.id], DROPPED_LAUNCH).await;
        client.allow_requeue(&forbidding, true).await?;
        let requeued = client.requeue_job(job.id).await.map(|()| self.add(job.id, None));
        client.allow_requeue(&forbidding, false).await.and(requeued)
    }

    /// Slurm imposes its wait when a requeued job has finished completing, so ours is set after that.
    pub async fn shorten_waits(&mut self, client: &Client) -> Result<(), Error> {
        let now = Time::now();
        self.0.retain(|_, requeue| requeue.followed_until > now);
        if self.0.is_empty() {
            return Ok(());
        }
        let jobs = client.jobs_among(&self.0.keys().copied().collect::<Vec<_>>()).await?;
        let mut ready: BTreeMap<Time, Vec<u32>> = BTreeMap::new();
        self.0.retain(|id, requeue| {
            // Each component of a heterogeneous job has a wait of its own.
            let components = || jobs.iter().filter(|job| job.id == *id || job.leader == Some(*id));
            let is_completing = components().any(|job| job.state == "COMPLETING");
            let pending = components().filter(|job| job.state == "PENDING" && !is_completing);
            ready.entry(requeue.start_at.max(now).to_second()).or_default().extend(pending.map(|job| job.id));
            is_completing
        });
        for (start, ids) in ready {
            client.start_jobs_at(&ids, start).await?;
        }
        Ok(())
    }
}
