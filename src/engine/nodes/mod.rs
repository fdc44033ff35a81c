//! A node: what Slurm shows of it, and the [`Stage`] that we have brought it to.
//!
//! Slurm's power state says what the node should be doing, so it picks the file that reconciles the node.

mod address;
mod booting;
mod commands;
mod drains;
mod idle;
mod in_maintenance;
mod observe;
mod off;
mod provisioning;
mod ready;
mod reboot;
mod renewal;
mod spares;
mod stage;
mod stragglers;
mod stranded;

pub(super) use commands::{ASK_AGAIN_AFTER, Fresh};
pub(super) use in_maintenance::{MaintenanceProgress, Step as MaintenanceStep};
pub(super) use observe::{BOOT_TIME_ERROR, FRESH_FOR};
pub(super) use ready::STUCK_REASON;
pub(super) use spares::readiness;
pub(super) use stage::{Loss, Stage, Stop};
pub use stragglers::BOOTS_REMEMBERED;
pub(super) use stragglers::BootTimes;

use super::Engine;
use super::capacity::DemandId;
use super::disruption::{Disruption, Repair};
use super::event::{Detail, DrainOwner, LineFit, NodeView, Power};
use super::fleet::{JobId, LocationId, NodeId, PoolId, RequestId, index_by};
use super::jobs::{Claim, JobClaim};
use super::timers::Alarm;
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
    pub pool: PoolId,
    pub schedule: Schedule,
    pub seen: Seen,
    pub stage: Stage,
    /// What waits for it, while it is powering up.
    pub claim: Option<Claim>,
    pub demand: Option<DemandId>,
    pub request: Option<RequestId>,
    /// Where an earlier run had an instance or a request for it.
    pub recorded_at: Option<LocationId>,
    pub resume: renewal::Resume,
    pub commands: commands::Commands,
    pub kept_drain: Option<drains::KeptDrain>,
    pub held_until: Option<Time>,
    /// It stays drained until then, once it is off.
    pub rest_until: Option<Time>,
    pub disruption: Option<Disruption>,
    /// Set by its latest failed health check.
    pub repair: Option<Repair>,
    /// It is kept out of use while its pool cannot supply it.
    pub blocked: bool,
    /// It is one of the pool's `min_idle`, or serves a warm-up.
    pub spare: bool,
    pub warm: Option<super::WarmCause>,
}
index_by!(NodeId, Node);

/// When a node is next reconciled.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// The node is up and healthy and nothing is planned for it, so a job's start or end does not make it dirty.
    pub steady: bool,
    pub dirty: bool,
    pub awaits_reading: bool,
    pub alarm: Alarm,
}

/// When things were seen of a node.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Seen {
    /// A reading begun before this does not show our latest command, or a resumption that a hook has told of.
    pub view_floor: Time,
    /// When Slurm last ran a hook for it. An earlier reading informs, but is not fresh.
    pub hook_at: Time,
    pub idle_since: Time,
    pub unresponsive_since: Time,
    pub rebooting_since: Time,
    pub drained_since: Time,
    /// Since when it has been free of jobs, with a power-down asked for.
    pub stoppable_since: Time,
    /// Its latest details, and when the reading that gave them began.
    pub detail: Option<(Time, Detail)>,
    /// A boot time that Slurm took before the clock was set back. It stays wrong when the clock has caught up.
    pub future_boot: Option<Time>,
    /// When an instance with its name last went, or a request for it ended. An earlier listing is out of date.
    pub name_changed_at: Option<Time>,
}

impl Node {
    pub fn new(pool: PoolId, role: Role) -> Node {
        Node {
            view: NodeView::default(),
            role,
            pool,
            schedule: Schedule::default(),
            seen: Seen::default(),
            stage: Stage::NoInstance { loss: None, up_since: None },
            claim: None,
            demand: None,
            request: None,
            recorded_at: None,
            resume: Default::default(),
            commands: Default::default(),
            kept_drain: None,
            held_until: None,
            rest_until: None,
            disruption: None,
            repair: None,
            blocked: false,
            spare: false,
            warm: None,
        }
    }

    /// It is started for whatever job may come.
    pub fn is_standing(&self) -> bool {
        self.role == Role::Static || self.spare
    }

    /// An admin's drain or an operator's hold keeps it out of service.
    pub fn is_set_aside(&self) -> bool {
        self.kept_drain.is_some() || self.held_until.is_some()
    }

    /// Slurm may offer it, but the policy could not give it an instance that suits its line, or it is rebooting.
    pub fn is_withdrawn(&self) -> bool {
        match self.view.power {
            Power::Unknown => false,
            _ if self.role == Role::Surplus => true,
            // Slurm forgets that a rebooting node is unavailable when it next reads its configuration.
            Power::On if self.view.rebooting => true,
            Power::On if !self.view.stopping => false,
            _ => self.view.line == LineFit::TooLarge,
        }
    }

    /// It should be serving, and nobody but us keeps it from that.
    pub fn is_owed_an_instance(&self) -> bool {
        self.role == Role::Static
            && self.view.power != Power::Unknown
            && !self.is_set_aside()
            && !self.is_serving()
    }

    /// It is up on an instance that has registered, and open to jobs.
    pub fn is_serving(&self) -> bool {
        let view = self.view;
        let is_open = !(view.down || view.drain || view.stopping || view.unresponsive);
        matches!(self.stage, Stage::Ready { .. }) && view.power == Power::On && is_open
    }

    pub fn is_unhealthy(&self) -> bool {
        self.view.drain_owner == DrainOwner::Unhealthy && self.view.power == Power::On && !self.view.stopping
    }

    pub fn has_instance(&self) -> bool {
        self.stage.instance().is_some()
    }

    /// When the slurmd that last registered says that its machine booted.
    pub fn booted_at(&self) -> Option<Time> {
        self.seen.detail.and_then(|(_, detail)| detail.booted_at)
    }

    pub fn job_claim(&self) -> Option<JobClaim> {
        if let Some(Claim::Job(claim)) = self.claim { Some(claim) } else { None }
    }

    /// The job that waits for it, by the id under which Slurm lists that job on the node.
    pub fn waiting_job(&self) -> Option<JobId> {
        self.job_claim().map(|claim| claim.component)
    }

    pub fn constraints(&self) -> Option<super::JobConstraints> {
        self.job_claim()?.constraints
    }
}

impl Engine {
    pub(super) fn reconcile_node(&mut self, id: NodeId) {
        self.nodes[id].schedule.steady = false;
        self.reserve_if_withdrawn(id);
        self.expire_hold(id);
        self.retry_deletions(id);
        self.tell_job_of_change(id);
        let (view, pool) = (self.nodes[id].view, self.nodes[id].pool);
        if view.power != Power::On {
            self.abandon_maintenance(id);
        }
        self.end_finished_disruption(id);
        if self.pools[pool].disruptions.active {
            self.mark_disruptions_dirty(pool);
        }
        if self.is_contested(id) && !self.choose_instance(id) {
            return;
        }
        // A controller that has lost its latest state may call a node off or booting while a job runs on it.
        if (view.started_job || self.awaits_reboot(id)) && self.nodes[id].stage.live_instance().is_some() {
            return;
        }
        if view.power != Power::PoweringUp {
            self.leave_demand(id);
        }
        if view.power == Power::On {
            self.observe_registration(id);
        }
        if !matches!(view.power, Power::PoweringUp | Power::Requested) {
            self.end_claim(id);
        }
        self.restore_drain(id);
        match view.power {
            Power::Unknown | Power::Off | Power::PoweringDown => self.reconcile_off(id),
            Power::Requested => {}
            Power::PoweringUp => self.reconcile_powering_up(id),
            Power::On => self.reconcile_up(id),
        }
    }
}
