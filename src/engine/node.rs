//! What the engine knows of one node and its VM.

use std::mem::Discriminant;
use std::sync::Arc;

use super::absence::Away;
use super::action::{Command, VmTarget};
use super::demand::DemandId;
use super::event::{Job, NodeView, Terms, VmFact};
use super::faulty::Condition;
use super::fleet::{JobId, NodeId, NoteId, PoolId, Serial, index_by};
use super::maintenance::Urge;
use super::record::StopReason;
use super::upkeep::Errand;
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Static,
    Dynamic,
    /// Beyond the pool's size: it finishes its jobs and is not started again.
    Surplus,
}

/// The fields that every reading touches come first, so that they share a cache line.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Node {
    pub view: NodeView,
    pub role: Role,
    /// Up, healthy and wanted by nobody, so a job's start or end needs no review.
    pub steady: bool,
    pub pool: PoolId,
    /// Readings begun before this do not show what we have asked or heard since.
    pub view_floor: Time,
    pub idle_since: Time,
    pub wake_at: Time,
    pub dirty: bool,
    pub awaits_reading: bool,
    /// A job has been waiting for it since it was last resumed.
    pub claimed: bool,
    /// Kept out of use while its pool cannot supply it.
    pub blocked: bool,
    /// To be started although no job asks for it.
    pub summoned: bool,
    /// One of the pool's `min_idle`.
    pub spare: bool,
    /// Its VM has gone, and Slurm does not know yet.
    pub lost: Option<Loss>,
    /// VMs lost while booting, since it was last resumed.
    pub replacements: u8,
    /// The listing after which it was first seen up without a VM.
    pub vmless_since: Option<u32>,
    pub unresponsive_since: Time,
    /// Since when it has been free of jobs, with a power-down asked for.
    pub stoppable_since: Time,
    /// It has been suspended again to clear that flag, which is tried once.
    pub mended: bool,
    /// When Slurm's resume timer last started.
    pub resumed_at: Time,
    /// When a renewal was sent that Slurm has shown no sign of. One that failed looks like one that is over.
    pub unproven_renewal: Option<Time>,
    /// Slurm refuses a VM that started before this. `NEVER` while a renewal is under way.
    pub oldest_boot: Time,
    /// The reading that last gave its details.
    pub detailed_at: Time,
    pub rest_until: Time,
    /// Listings begun before this may still show a VM that has gone.
    pub listing_floor: Time,
    pub last_vm: u64,
    /// The widest job that waits for it, and the strictest terms of all that do.
    pub job: Option<Arc<Job>>,
    pub terms: Option<Terms>,
    /// The last job of several nodes that had to wait for one of them.
    pub company: Option<Arc<Job>>,
    pub demand: Option<DemandId>,
    pub attempt: Option<Serial>,
    pub vm: Option<Vm>,
    /// A `Command::Fail` that is due.
    pub failing: Option<Command>,
    pub asked: Option<(Discriminant<Command>, Time)>,
    /// Someone else's drain, to be put back if a suspension clears it.
    pub kept_drain: Option<NoteId>,
    pub restored_at: Time,
    pub held_until: Option<Time>,
    pub errand: Option<Errand>,
    /// The job last seen on it, and when that job's limit ends.
    pub last_job: Option<(Time, JobId)>,
    /// As Slurm last gave it.
    pub booted_at: Time,
    /// When it failed its health check. `LONG_AGO` once an operator has asked for its repair.
    pub sick_since: Time,
}
index_by!(NodeId, Node);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    Preempted,
    Expired,
    Vanished,
    /// It had stopped before we knew of it, so it may not be the one that the node runs on.
    Unwitnessed,
}

#[derive(Debug)]
pub(super) struct Vm {
    pub fact: VmFact,
    pub phase: Phase,
    pub registered: bool,
    /// It has been seen stopped since its node was last failed or came up.
    pub seen_stopped: bool,
    /// The renewal that was sent to keep it from registering once it had stopped.
    pub barred_at: Time,
    /// It serves only the job that it was made for.
    pub single_use: bool,
    pub used: bool,
    /// Whether it counts towards its pool's home zone.
    pub anchors: bool,
    /// Why it should go once Slurm lets go of the node.
    pub stop: Option<StopReason>,
    pub condition: Condition,
    /// The pool's threads or cores have changed since it was made, which no listing shows.
    pub reshaped: bool,
    /// Since when, and which listing, it has served no node.
    pub orphan_since: Option<(Time, u32)>,
    pub known_since: Time,
    /// The last listing that showed it.
    pub listed: u32,
    /// It is in host maintenance, or on its way in or out.
    pub away: Option<Away>,
    /// When it last left for maintenance, and when Slurm showed that it had booted again.
    pub last_absence: Option<(Time, Time)>,
    pub urge: Option<Urge>,
    /// The cloud did not start its maintenance when asked.
    pub refused: bool,
    /// Its host has been reported as faulty.
    pub reported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Starting,
    Booting {
        since: Time,
    },
    /// Slurm's timer was restarted so that this boot cannot register; a reset follows.
    Outdated,
    Ready,
    Stopped,
    Deleting(Deletion),
}

/// A delete that is in flight or, after a failure, due again at `retry_at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Deletion {
    pub retry_at: Option<Time>,
    pub failures: u32,
}

impl Node {
    pub fn new(pool: PoolId, role: Role) -> Node {
        Node {
            view: NodeView::default(),
            role,
            steady: false,
            pool,
            view_floor: Time::EPOCH,
            idle_since: Time::EPOCH,
            wake_at: Time::NEVER,
            dirty: false,
            awaits_reading: false,
            claimed: false,
            blocked: false,
            summoned: false,
            spare: false,
            lost: None,
            replacements: 0,
            vmless_since: None,
            unresponsive_since: Time::EPOCH,
            stoppable_since: Time::EPOCH,
            mended: false,
            resumed_at: Time::LONG_AGO,
            unproven_renewal: None,
            oldest_boot: Time::LONG_AGO,
            detailed_at: Time::LONG_AGO,
            rest_until: Time::LONG_AGO,
            listing_floor: Time::LONG_AGO,
            last_vm: 0,
            job: None,
            terms: None,
            company: None,
            demand: None,
            attempt: None,
            vm: None,
            failing: None,
            asked: None,
            kept_drain: None,
            restored_at: Time::LONG_AGO,
            held_until: None,
            errand: None,
            last_job: None,
            booted_at: Time::LONG_AGO,
            sick_since: Time::LONG_AGO,
        }
    }

    /// It is started for whatever job may come.
    pub fn is_standing(&self) -> bool {
        self.role == Role::Static || self.spare
    }

    /// It should be serving, and nobody but us keeps it from that.
    pub fn is_owed_a_vm(&self) -> bool {
        let left_alone = self.kept_drain.is_some() || self.held_until.is_some();
        self.role == Role::Static
            && self.view.power != super::Power::Unknown
            && !left_alone
            && !self.is_serving()
    }

    pub fn has_suspended_vm(&self) -> bool {
        self.vm.as_ref().is_some_and(|vm| vm.stop == Some(StopReason::Suspended))
    }

    pub fn job_id(&self) -> Option<JobId> {
        self.job.as_ref().map(|job| job.id)
    }

    /// Its VM, unless that has stopped or is being deleted.
    pub fn live_vm(&self) -> Option<&Vm> {
        self.vm.as_ref().filter(|vm| !matches!(vm.phase, Phase::Stopped | Phase::Deleting(_)))
    }
}

impl Vm {
    /// Whether a slurmd may yet start on it. Host maintenance stops a VM and starts it again.
    pub fn may_boot(&self) -> bool {
        match self.phase {
            Phase::Stopped => true,
            Phase::Deleting(deletion) if deletion.failures > 0 => true,
            _ => !self.registered,
        }
    }
}

impl VmFact {
    pub(super) fn target(&self) -> VmTarget {
        VmTarget { node: self.node, zone: self.zone, id: self.id, capacity: self.capacity }
    }
}
