//! Holds each job's `ebbtide-prolog` until there is nothing more for it to wait for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;

use super::{Message, Sender};
use crate::engine::{Job, JobId, NodeId, NodeView, Power};
use crate::slurm::JobRow;
use crate::time::{Span, Time};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// How long prologs are held while Slurm cannot be read.
const HOLD_UNREAD: Span = Span::from_secs(15);

/// How long they are held while `slurm-conf` reconfigures Slurm.
const HOLD_FOR_RECONFIGURATION: Span = Span::from_secs(4);

/// Slurm offers the kill of a requeued job to a booting node every second, for ten seconds. It would end the next run.
const KILL_OFFERED_FOR: Span = Span::from_secs(12);
const KILL_TAKEN_WITHIN: Span = Span::from_secs(2);

/// Dropping `release` ends the prolog.
pub(super) struct Waiter {
    pub job: u32,
    /// It is the first component of a heterogeneous job.
    pub leads: bool,
    pub hostlist: String,
    pub release: oneshot::Sender<()>,
}

struct Waiting {
    job: u32,
    nodes: Vec<NodeId>,
    since: Time,
    /// When a reading first showed that none of the job's nodes was still coming.
    up_since: Option<Time>,
    release: oneshot::Sender<()>,
}

#[derive(Default)]
pub(super) struct Prologs {
    waiting: Vec<Waiting>,
    /// The latest reading, by node.
    views: Vec<NodeView>,
    /// Every reading since then has failed.
    unread_since: Option<Time>,
    /// No reading lets a job go before this.
    held_until: Time,
    /// Slurm fails a job whose prolog outlasts `PrologEpilogTimeout`.
    pub timeout: Option<Span>,
    pub hurried: bool,
}

pub(super) async fn listen(listener: UnixListener, service: Sender) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(hold(stream, service.clone()))),
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn hold(mut stream: UnixStream, service: Sender) -> Option<()> {
    let mut line = String::new();
    BufReader::with_capacity(256, (&mut stream).take(MAX_LINE_BYTES)).read_line(&mut line).await.ok()?;
    let (job, hostlist) = line.trim_end().split_once(' ')?;
    let (release, released) = oneshot::channel();
    let (job, chooses) = (job.trim_end_matches('?'), job.ends_with('?'));
    let (job, leads) = (job.trim_end_matches('+').parse().ok()?, job.ends_with('+'));
    service.send(Message::Prolog(Waiter { job, leads, hostlist: hostlist.to_owned(), release })).ok()?;
    let (clear, cleared) = oneshot::channel();
    if chooses {
        service.send(Message::Choice(job, clear)).ok()?;
    }
    let released = async {
        let _ = released.await;
        chooses && cleared.await.is_ok()
    };
    tokio::select! {
        // `scancel` kills the prolog, and so does a slurmctld that stops.
        _ = stream.read_u8() => service.send(Message::PrologKilled(job)).ok(),
        is_cleared = released => {
            // Without this byte, the prolog of a job that chooses its capacity asks our successor.
            if is_cleared {
                let _ = stream.write_u8(b'\n').await;
            }
            // The prolog answers with a byte as it exits. Without one, it was killed first.
            let _ = stream.shutdown().await;
            stream.read_u8().await.err().and_then(|_| service.send(Message::PrologKilled(job)).ok())
        }
    }
}

/// Whether a launch could still be followed by the kill of the job's last run, if its nodes came up at `up`.
fn may_meet_old_kill(job: &JobRow, up: Time, now: Time) -> bool {
    job.was_requeued && now < up + KILL_TAKEN_WITHIN && job.start > Some(now - KILL_OFFERED_FOR)
}

impl Waiting {
    fn may_stay(&self, timeout: Option<Span>, now: Time) -> bool {
        timeout.is_none_or(|timeout| now < self.since + timeout) && !self.release.is_closed()
    }
}

impl Prologs {
    fn view(&self, node: NodeId) -> NodeView {
        self.views.get(node.0 as usize).copied().unwrap_or_default()
    }

    /// Returns whether the job has to wait.
    pub fn admit(&mut self, waiter: Waiter, nodes: Vec<NodeId>) -> bool {
        let up = |node: &NodeId| self.view(*node).power == Power::On && !self.view(*node).stopping;
        let waits = waiter.leads || !nodes.iter().all(up);
        if waits {
            self.waiting.push(Waiting {
                job: waiter.job,
                nodes,
                since: Time::now(),
                up_since: None,
                release: waiter.release,
            });
        }
        waits
    }

    /// Lets go of the jobs whose nodes are up, and of those that wait for them no longer.
    ///
    /// A heterogeneous job's first component waits for the nodes of all. Slurm would otherwise count its time and
    /// expect its script, which it launches only with the last component.
    pub fn review(&mut self, as_of: Time, views: Vec<NodeView>, configuring: &[JobRow], parts: &[Arc<Job>]) {
        (self.views, self.unread_since) = (views, None);
        let jobs: BTreeMap<u32, &JobRow> = configuring.iter().map(|job| (job.id, job)).collect();
        let components: Vec<_> = parts.iter().filter(|part| part.leader.is_some()).collect();
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain_mut(|waiter| {
            let coming =
                |node: &NodeId| matches!(self.view(*node).power, Power::Requested | Power::PoweringUp);
            let led = components.iter().filter(|part| part.leader == Some(JobId(waiter.job)));
            let mut nodes = waiter.nodes.iter().chain(led.flat_map(|part| &part.nodes));
            waiter.up_since = (!nodes.any(coming)).then(|| waiter.up_since.unwrap_or(as_of));
            let waits = jobs
                .get(&waiter.job)
                .is_some_and(|job| waiter.up_since.is_none_or(|up| may_meet_old_kill(job, up, as_of)));
            (as_of <= waiter.since.max(self.held_until) || waits) && waiter.may_stay(self.timeout, as_of)
        });
        self.waiting = waiting;
    }

    /// A requeued job stays pending for as long as its prolog runs.
    pub fn release(&mut self, jobs: &[u32]) {
        self.waiting.retain(|waiter| !jobs.contains(&waiter.job));
    }

    /// A reading has failed. That may be a restart which has lost an address, so no job is let go for it at once.
    /// If it lasts, nobody can tell when to let go.
    pub fn review_unread(&mut self, now: Time) {
        let is_brief = now < *self.unread_since.get_or_insert(now) + HOLD_UNREAD;
        self.waiting.retain(|waiter| is_brief && waiter.may_stay(self.timeout, now));
    }

    pub fn hold(&mut self, now: Time) {
        self.held_until = now + HOLD_FOR_RECONFIGURATION;
    }

    pub fn release_all(&mut self) {
        self.waiting.clear();
    }

    /// Whether a job is held although its nodes are up, so that only a reading can let it go.
    pub fn holds_a_ready_job(&self) -> bool {
        self.waiting.iter().any(|waiter| waiter.up_since.is_some())
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.waiting.iter().flat_map(|waiter| &waiter.nodes).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_keeps_a_prolog_whose_nodes_are_up() {
        let (mut prologs, since) = (Prologs::default(), Time::from_secs(1_800_000_000));
        let (release, _released) = oneshot::channel();
        prologs.waiting.push(Waiting { job: 1, nodes: vec![NodeId(0)], since, up_since: None, release });
        prologs.hold(since);
        for (seconds, held) in [(4, 1), (5, 0)] {
            prologs.review(since + Span::from_secs(seconds), Vec::new(), &[], &[]);
            assert_eq!(prologs.nodes().count(), held);
        }
    }

    #[test]
    fn a_prolog_outlasts_a_failed_reading_but_not_an_outage_or_its_timeout() {
        for (timeout, held_for) in [(None, 14), (Some(Span::from_secs(5)), 4)] {
            let mut prologs = Prologs { timeout, ..Prologs::default() };
            let (release, _released) = oneshot::channel();
            let since = Time::from_secs(1_800_000_000);
            prologs.waiting.push(Waiting { job: 1, nodes: vec![NodeId(0)], since, up_since: None, release });
            for (seconds, held) in [(0, 1), (held_for, 1), (held_for + 1, 0)] {
                prologs.review_unread(since + Span::from_secs(seconds));
                assert_eq!(prologs.nodes().count(), held);
            }
        }
    }
}
