//! The facts that drivers report. Any of them may come late or twice, and a hook may not come at all.

use std::net::Ipv4Addr;
use std::sync::Arc;

use super::fleet::{JobId, MachineTypeId, NodeId, NoteId, PoolId, ReservationId, Serial, TemplateId, ZoneId};
use super::operator::Operation;
use crate::cloud::{Failure, Maintenance, ReservationState, VmStatus};
use crate::machines::Capacity;
use crate::policy::Policy;
use crate::time::{Span, Time};

#[derive(Debug)]
pub enum Event<'a> {
    /// Time has reached [`Engine::next_deadline`](super::Engine::next_deadline).
    Tick,
    /// Slurm ran the resume hook at `at`.
    Resume {
        at: Time,
        nodes: &'a [NodeId],
        jobs: &'a [Arc<Job>],
    },
    /// Slurm ran the suspend hook or the resume-fail hook at `at`.
    Suspend {
        at: Time,
        nodes: &'a [NodeId],
    },
    Slurm(Reading<'a>),
    /// The `ResumeTimeout` that Slurm really applies to a pool.
    ResumeTimeout {
        pool: PoolId,
        timeout: Span,
    },
    /// All that we own in the cloud, once, at start-up. Nothing is done before it and a reading of Slurm.
    Inventory {
        vms: &'a [VmFact],
        open: &'a [OpenAttempt],
    },
    /// Our VMs, as a listing begun at `as_of` gave them. It may lag behind the truth.
    Listing {
        as_of: Time,
        vms: &'a [VmFact],
        unreachable: &'a [ZoneId],
    },
    /// The VM `vm` was read by name; `None` means that it is gone.
    Inspected {
        node: NodeId,
        vm: u64,
        found: Option<VmFact>,
    },
    /// An attempt has ended, and exactly `vms` exist. `taken` nodes' names belong to foreign VMs.
    Created {
        attempt: Serial,
        vms: &'a [VmFact],
        failure: Option<Failure>,
        taken: &'a [NodeId],
    },
    /// The answer to a delete.
    Deleted {
        node: NodeId,
        zone: ZoneId,
        failure: Option<Failure>,
    },
    Reservation {
        as_of: Time,
        id: ReservationId,
        state: ReservationState,
    },
    /// Times from RUNNING to registration that earlier runs measured, oldest first.
    PastBoots {
        pool: PoolId,
        boots: &'a [Span],
    },
    /// The answer to a sweep: whether all that should go has gone.
    Swept {
        clean: bool,
    },
    Reload(Arc<Policy>),
    ResetBreaker(PoolId),
    /// Every job that is running on a node of ours, as a reading begun at `as_of` gave them.
    Jobs {
        as_of: Time,
        jobs: &'a [RunningJob],
    },
    Operate(Operation),
    /// A budget forbids the pool new VMs that cost money, or allows them again.
    Capped {
        pool: PoolId,
        reason: Option<Arc<str>>,
    },
}

/// Slurm's state, as a reading begun at `as_of` gave it.
#[derive(Debug)]
pub struct Reading<'a> {
    pub as_of: Time,
    /// A node that is left out has not changed.
    pub nodes: &'a [(NodeId, NodeView)],
    /// Jobs that wait for nodes to boot. If one job on a node is here, all such jobs on it are.
    pub jobs: &'a [Arc<Job>],
    /// For the nodes that [`Action::ReadSlurm`](super::Action::ReadSlurm) named, and for any others.
    pub details: &'a [(NodeId, Detail)],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Power {
    /// Slurm does not list the node.
    #[default]
    Unknown,
    Off,
    /// Off, but allocated or asked for: Slurm is about to resume it.
    Requested,
    PoweringUp,
    On,
    PoweringDown,
}

/// Who drained or downed a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mark {
    #[default]
    None,
    Ours,
    /// Slurm did, for a fault that a new VM mends.
    Slurm,
    /// Slurm did, because the VM is smaller than the node's line says.
    Mismatch,
    /// Slurm did, for a reboot that someone has asked for. It lifts the drain itself.
    Reboot,
    /// The agent did, because a health check failed.
    Unhealthy,
    Admin(NoteId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeView {
    pub power: Power,
    /// It holds a job in any state: waiting for a boot, running, suspended or completing.
    pub busy: bool,
    /// It holds a job that has started, although Slurm does not show the node as up.
    pub started_job: bool,
    pub down: bool,
    pub drain: bool,
    pub mark: Mark,
    pub unresponsive: bool,
    /// It will be suspended once it is idle.
    pub stopping: bool,
    /// A renewal was asked for, and Slurm has not restarted its timer yet.
    pub renewing: bool,
    pub rebooting: bool,
    /// Slurm's reason blames the VM for a job or a registration that failed. The reason outlives the drain.
    pub blamed: bool,
    /// It has no reason at all. Resuming a node wipes the reason, and suspending it does not.
    pub wiped: bool,
    pub line: LineFit,
    pub exemption: Exemption,
}

/// How the node's line in slurm.conf suits the VMs that the policy would make now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LineFit {
    #[default]
    Fits,
    /// A new VM would have GPUs that Slurm cannot use, and cannot be told of while the node is up.
    TooFewGpus,
    /// Slurm would refuse a new VM, and kill the job that waits for it.
    TooLarge,
}

/// How the site's `SuspendExc…` settings keep a node up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Exemption {
    #[default]
    None,
    /// By its name or its partition: it does not idle out.
    Listed,
    /// By its state: it is not replaced for being down or drained either.
    State,
}

/// A node's `NodeAddr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NodeAddress {
    #[default]
    Placeholder,
    Ip(Ipv4Addr),
    /// A name, which the controller would have to look up.
    Name,
}

/// What is too dear to read for every node on every poll.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    pub last_busy: Option<Time>,
    /// By the slurmd that last registered.
    pub booted_at: Option<Time>,
    pub address: NodeAddress,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub id: JobId,
    pub nodes: Vec<NodeId>,
    /// The resume file does not give these; a reading does.
    pub terms: Option<Terms>,
}

#[derive(Clone, Debug)]
pub struct RunningJob {
    pub id: JobId,
    pub nodes: Vec<NodeId>,
    pub started_at: Time,
    pub limit_ends: Option<Time>,
    pub requeueable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Its partition gives each job fresh VMs.
    pub exclusive: bool,
    pub requeueable: bool,
    pub limit: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmFact {
    pub node: NodeId,
    pub zone: ZoneId,
    /// The cloud's id, which tells a VM from an earlier one of the same name.
    pub id: u64,
    pub status: VmStatus,
    pub address: Option<Ipv4Addr>,
    pub capacity: Capacity,
    pub reservation: Option<ReservationId>,
    pub placement: Option<Serial>,
    pub created_at: Time,
    pub started_at: Option<Time>,
    pub expires_at: Option<Time>,
    /// `None` for a VM that we did not make.
    pub template: Option<TemplateId>,
    /// `None` until a reading of the VM gives it.
    pub machine_type: Option<MachineTypeId>,
    pub maintenance: Option<Maintenance>,
}

/// An attempt of an earlier run whose end is not known, from the journal or from the cloud.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenAttempt {
    pub serial: Serial,
    pub nodes: Vec<NodeId>,
    pub zone: ZoneId,
    pub capacity: Capacity,
    pub sent_at: Time,
}
