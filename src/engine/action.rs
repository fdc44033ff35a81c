//! What drivers are told to do. An action is complete: it leaves no choice to the driver.

use std::net::Ipv4Addr;
use std::sync::Arc;

use super::event::OpenRequest;
use super::fleet::{DrainReasonId, JobId, LocationId, NodeId, PoolId, RequestId, StockId};
use super::record::Record;
use crate::provider::{CapacityClass, ProviderId, Verb};
use crate::time::{Span, Time};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Comes before the actions that it explains.
    Record(Record),
    /// Commands are carried out in order. One that fails is simply asked for again.
    Slurm(Command, Vec<(NodeId, Premise)>),
    /// `None` gives the node its placeholder, so that no two nodes share an address.
    SetAddresses(Vec<(NodeId, Option<Ipv4Addr>)>),
    /// All the Slurm reservations that we should hold now.
    SlurmReservations(Vec<SlurmReservation>),
    /// Read Slurm after the commands above, with details for these nodes.
    ReadSlurm {
        details: Vec<NodeId>,
    },
    /// Read the running jobs, and how the `watched` ones have ended. Answered by `Event::Jobs`, or else asked again.
    ReadJobs {
        watched: Vec<JobId>,
    },
    Job(JobId, JobOrder),
    /// Always answered by `Event::Created`.
    Create(Create),
    /// Find out how a request ended, without sending it again. Answered by `Event::Created`.
    Resolve(OpenRequest),
    /// Cancel a queued request. Its `Event::Created` still comes, and may bring a grant.
    Withdraw(RequestId),
    /// Each is answered by `Event::Deleted`.
    Delete(Vec<InstanceTarget>),
    /// Answered by `Event::Inspected`. If the read fails, the next listing prompts another.
    Inspect(InstanceTarget),
    /// Gets no answer: listings and readings show what came of it.
    Act(InstanceTarget, Verb),
    /// Save the end of this instance's console, before any delete of the same step is sent.
    ReadConsole(InstanceTarget),
    /// Remove what requests and placements have left behind: those numbered below `before` and not in `keep`.
    /// Answered by `Event::Collected`.
    CollectGarbage {
        provider: ProviderId,
        before: RequestId,
        keep: Vec<RequestId>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Slurm requeues a job that waits for a node to power up, if that node is drained.
    Drain(Arc<str>),
    /// Put back someone else's drain, which a suspension cleared.
    RestoreDrain(DrainReasonId),
    /// Clear our own drain, or a DOWN state, on a node that is up.
    Resume,
    /// Clear a drain or a DOWN state on a node that is off, which `Resume` would mark as not responding.
    Reopen,
    /// Start a node that is off, or restart Slurm's timer for one that is powering up.
    PowerUp,
    /// Suspend once idle; a job that slipped in finishes.
    PowerDown,
    /// Take no new job, and suspend once idle.
    Retire(Arc<str>),
    /// Down, which requeues or ends its jobs, but leave it up.
    Down(Arc<str>),
    /// Down and suspend at once. Its jobs are requeued, to start at once or at `not_before`.
    /// With `rescue`, a batch job that has not started is requeued even if it forbids that.
    /// It is `unwanted` if nothing is wrong, and only the node's job has gone: Slurm has no gentler way to end a power-up.
    /// It is `for_job` if only the premise's job cannot be served, so that other jobs may keep the node.
    Fail { reason: Arc<str>, not_before: Option<Time>, rescue: bool, unwanted: bool, for_job: bool },
}

/// What must still be true of a node when a command lands. Slurm has no compare-and-set, so the driver keeps
/// new jobs off the node, reads its jobs again, and leaves it out of the command if the premise has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Premise {
    /// The command harms no job, or only jobs that have lost their VM.
    Always,
    NoJob,
    /// No job has started on it, and if any waits for it, this one does.
    Waiting(Option<JobId>),
}

impl Premise {
    /// `jobs` gives each job that the node holds, and whether that job is still waiting for its nodes.
    pub fn holds(self, jobs: &[(JobId, bool)]) -> bool {
        match self {
            Premise::Always => true,
            Premise::NoJob => jobs.is_empty(),
            Premise::Waiting(meant) => {
                let is_there = |meant| jobs.is_empty() || jobs.iter().any(|(job, _)| *job == meant);
                jobs.iter().all(|(_, waits)| *waits) && meant.is_none_or(is_there)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobOrder {
    Warn(Arc<str>),
    Signal(&'static str),
    /// To start again at once.
    Requeue,
    /// Take it off its nodes, unless it has begun. That requeues any batch job, and ends an interactive one.
    Move {
        reason: Arc<str>,
        not_before: Option<Time>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Create {
    pub request: OpenRequest,
    pub pool: PoolId,
    /// Index into the pool's rungs.
    pub rung: usize,
    pub stock: Option<StockId>,
    pub min_count: u32,
    pub placement: Option<RequestId>,
    /// For a class that has them: the instances' lifetime, and how long the request may queue.
    pub run_for: Option<Span>,
    pub queue_for: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstanceTarget {
    pub node: NodeId,
    pub location: LocationId,
    pub id: u64,
    pub class: &'static CapacityClass,
}

/// No job may be placed on these nodes if it could still be running at `from`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlurmReservation {
    pub purpose: ReservationPurpose,
    pub from: Time,
    pub until: Time,
    pub nodes: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReservationPurpose {
    Expiry,
    Maintenance,
    /// The site's window of this number.
    Site(u32),
    /// These nodes are rebooting, or the policy can no longer give them an instance.
    Withdrawn,
}
