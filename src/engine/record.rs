//! Each decision with its reason. Frequent ones hold no text until someone reads them.

use std::sync::Arc;

use super::fleet::{Fleet, JobId, NodeId, PoolId, ReservationId, Serial, ZoneId};
use crate::machines::Capacity;
use crate::time::{Span, Time};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub pool: PoolId,
    pub nodes: Vec<NodeId>,
    pub jobs: Vec<JobId>,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq)]
pub enum What {
    Attempt(Try),
    Registered { boot: Span },
    PowerDown(StopReason),
    Delete(StopReason),
    Deleted,
    Note(Note, Arc<str>),
}

/// A step on the ladder: a request, its end, or a rung passed over.
#[derive(Clone, Debug, PartialEq)]
pub struct Try {
    /// `None` if no request was sent.
    pub serial: Option<Serial>,
    pub rung: usize,
    pub capacity: Capacity,
    pub reservation: Option<ReservationId>,
    pub zone: ZoneId,
    pub outcome: Outcome,
    pub remark: Remark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Pending,
    Created,
    Stockout,
    Quota,
    ReservationFull,
    Timeout,
    Cancelled,
    ConfigError,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Remark {
    None,
    Text(Arc<str>),
    QueuedUntil(Time),
    TooFew {
        free: u32,
        needed: u32,
    },
    CoolingUntil(Time),
    /// USD per VM-hour above the pool's first choice.
    Dearer(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Idle(Span),
    SingleUse,
    Surplus,
    Expiring,
    SlotWanted,
    Faulty,
    Failed,
    Suspended,
    NotSuspended,
    Stale,
    Stopped,
    Unwanted,
    Duplicate,
    Straggler,
    TooShortLived,
    Preemptible,
    Maintenance,
    Rollout,
    Age,
    Unhealthy,
    /// With how long it served no node.
    Orphan(Span),
}

/// The kinds of rarer records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Note {
    Started,
    Adopted,
    Skipped,
    Waiting,
    Renewed,
    Reset,
    Withdrawn,
    Failed,
    Lost,
    Faulty,
    Orphan,
    DeleteFailed,
    Drained,
    Resumed,
    DrainRestored,
    Blocked,
    Unblocked,
    BreakerOpen,
    BreakerClosed,
    MaintenanceAnnounced,
    MaintenanceStarted,
    MaintenanceBegun,
    MaintenanceOver,
    JobAtRisk,
    Signalled,
    Requeued,
    Evicted,
    Rollout,
    RolloutHalted,
    Unhealthy,
    HealthAlarm,
    HostReported,
    Held,
    Released,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Created => "created",
            Self::Stockout => "stockout",
            Self::Quota => "quota",
            Self::ReservationFull => "reservation_full",
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
            Self::ConfigError => "config_error",
        }
    }

    pub(super) fn phrase(self) -> &'static str {
        match self {
            Self::Pending => "requested",
            Self::Created => "created",
            Self::Stockout => "out of stock",
            Self::Quota => "over quota",
            Self::ReservationFull => "no room",
            Self::Timeout => "timed out",
            Self::Cancelled => "withdrawn",
            Self::ConfigError => "configuration error",
        }
    }
}

impl Try {
    /// What was asked of whom, such as `reservation h4d-res in us-central1-a`.
    pub fn source(&self, fleet: &Fleet) -> String {
        let name = self.reservation.map(|id| format!(" {}", fleet.reservation(id).0)).unwrap_or_default();
        format!("{}{name} in {}", self.capacity, fleet.zone_name(self.zone))
    }

    pub fn result(&self) -> String {
        let phrase = self.outcome.phrase();
        match &self.remark {
            Remark::None => phrase.to_owned(),
            Remark::Text(text) => format!("{phrase}: {text}"),
            Remark::QueuedUntil(until) => format!("queued; will give up at {}", until.to_second()),
            Remark::TooFew { free, needed } => format!("{phrase}: {free} free, {needed} needed"),
            Remark::CoolingUntil(until) => {
                format!("{phrase} just now; not asked before {}", until.to_second())
            }
            Remark::Dearer(extra) => {
                format!("{phrase}, at {extra:+.2} USD per VM-hour against the first choice")
            }
        }
    }
}

impl StopReason {
    pub fn text(self) -> String {
        match self {
            Self::Idle(span) => return format!("idle for {}", span.rough()),
            Self::Orphan(span) => return format!("orphan; it was paid for and unused for {}", span.rough()),
            Self::SingleUse => "this VM serves one job only",
            Self::Surplus => "the pool has shrunk",
            Self::Expiring => "its run duration is nearly over",
            Self::SlotWanted => "a waiting job needs its slot in the reservation",
            Self::Faulty => "Slurm drained it for a fault",
            Self::Failed => "its node was failed",
            Self::Suspended => "Slurm suspended its node",
            Self::NotSuspended => super::powered_on::STUCK_REASON,
            Self::Stale => "it is older than Slurm's latest resume request",
            Self::Stopped => "it has stopped",
            Self::Unwanted => "its node no longer needs it",
            Self::Straggler => {
                "it is booting far slower than the pool's p95, while the rest of its job waits"
            }
            Self::TooShortLived => "it would expire under a job that has joined its node",
            Self::Preemptible => "it is a Spot VM, and a job that cannot be requeued has joined its node",
            Self::Maintenance => "it is idle, and maintenance has been announced for its host",
            Self::Rollout => "a rollout replaces it",
            Self::Age => "it has reached the pool's max_age",
            Self::Unhealthy => "it failed its health check",
            Self::Duplicate => "its node has another VM",
        }
        .to_owned()
    }
}

impl What {
    /// The `kind` that `ebbtide events` shows.
    pub fn kind(&self) -> &'static str {
        match self {
            What::Attempt(_) => "attempt",
            What::Registered { .. } => "registered",
            What::PowerDown(_) => "power_down",
            What::Delete(_) => "delete",
            What::Deleted => "deleted",
            What::Note(note, _) => match note {
                Note::Started => "started",
                Note::Adopted => "adopted",
                Note::Skipped => "skipped",
                Note::Waiting => "waiting",
                Note::Renewed => "renewed",
                Note::Reset => "reset",
                Note::Withdrawn => "withdrawn",
                Note::Failed => "failed",
                Note::Lost => "lost",
                Note::Faulty => "faulty",
                Note::Orphan => "orphan",
                Note::DeleteFailed => "delete_failed",
                Note::Drained => "drained",
                Note::Resumed => "resumed",
                Note::DrainRestored => "drain_restored",
                Note::Blocked => "blocked",
                Note::Unblocked => "unblocked",
                Note::BreakerOpen => "breaker_open",
                Note::BreakerClosed => "breaker_closed",
                Note::MaintenanceAnnounced => "maintenance_announced",
                Note::MaintenanceStarted => "maintenance_started",
                Note::MaintenanceBegun => "maintenance_begun",
                Note::MaintenanceOver => "maintenance_over",
                Note::JobAtRisk => "job_at_risk",
                Note::Signalled => "signalled",
                Note::Requeued => "requeued",
                Note::Evicted => "evicted",
                Note::Rollout => "rollout",
                Note::RolloutHalted => "rollout_halted",
                Note::Unhealthy => "unhealthy",
                Note::HealthAlarm => "health_alarm",
                Note::HostReported => "host_reported",
                Note::Held => "held",
                Note::Released => "released",
            },
        }
    }

    /// Whether an admin should hear of it.
    pub fn is_trouble(&self) -> bool {
        use Note::{
            Blocked, BreakerOpen, DeleteFailed, Evicted, Failed, Faulty, HealthAlarm, Lost, Orphan,
            RolloutHalted, Unhealthy,
        };
        matches!(
            self,
            What::Note(
                Failed
                    | Faulty
                    | Lost
                    | Orphan
                    | DeleteFailed
                    | Blocked
                    | BreakerOpen
                    | Evicted
                    | HealthAlarm
                    | RolloutHalted
                    | Unhealthy,
                _
            )
        )
    }

    pub fn reason(&self, fleet: &Fleet) -> String {
        match self {
            What::Attempt(step) => format!("{}: {}", step.source(fleet), step.result()),
            What::Registered { boot } => format!("slurmd answered {} after the VM started", boot.rough()),
            What::PowerDown(reason) | What::Delete(reason) => reason.text(),
            What::Deleted => "the VM is gone".to_owned(),
            What::Note(_, text) => text.to_string(),
        }
    }
}
