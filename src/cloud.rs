//! What the engine and the drivers of a cloud, real or modelled, say to each other about it.

use std::sync::Arc;

use crate::time::Time;

/// A VM's status, reduced to what decisions depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmStatus {
    /// In the flex-start queue.
    Queued,
    Starting,
    Running,
    /// Stopping, stopped or suspended: it runs nothing, but still exists.
    Stopped,
}

/// Host maintenance that has been announced for a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Maintenance {
    /// The earliest that it may begin.
    pub starts: Time,
    pub ends: Time,
    /// It may be started early.
    pub can_reschedule: bool,
    pub ongoing: bool,
}

/// Why a create gave fewer VMs than it asked for. Each class gets its own response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureClass {
    Stockout,
    Quota,
    /// The reservation is full, or has not begun.
    ReservationFull,
    /// The zone has no reservation of that name.
    ReservationMissing,
    /// A mistake that only a person can mend: permissions, the template, the subnet, a bad field.
    Config,
    /// A VM that is not ours has the name.
    NameTaken,
    /// A queued request ran out of time.
    Timeout,
    /// A queued request was withdrawn.
    Cancelled,
    /// The API could not be used, and the request certainly had no effect.
    Unavailable,
    /// The request may have had an effect, or may have one yet.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub class: FailureClass,
    /// The cloud's own words, on one line.
    pub message: Arc<str>,
}

impl Failure {
    pub fn new(class: FailureClass, message: impl Into<Arc<str>>) -> Failure {
        Failure { class, message: message.into() }
    }
}

/// What is known of one reservation, or of the block that a rung names, in one zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReservationState {
    /// Not read yet, or we may not read it. That is not the same as full.
    Unknown,
    /// The zone has none of that name.
    Missing,
    /// It has not begun, or it has ended.
    Inactive,
    Ready {
        total: u32,
        free: u32,
        ends_at: Option<Time>,
    },
}
