//! What the world tells its driver. Each billed stretch of a VM ends in exactly one [`Bill`].

use super::{Name, OperationId, RequestState, VmRef, Zone};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub at: Time,
    pub what: Happened,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happened {
    /// The VM exists, as PENDING or PROVISIONING.
    Created(VmRef),
    /// The guest is powered on and billing begins: once after creation, and again after maintenance.
    Running(VmRef),
    /// The guest is powered on again after a reset. Billing never stopped.
    Reset(VmRef),
    /// The guest has finished booting.
    Booted(VmRef),
    PreemptionNotice(VmRef),
    /// The guest is dead. A delete causes this as soon as it is accepted.
    PoweredOff {
        vm: VmRef,
        cause: Cause,
    },
    /// The VM still exists, but is no longer billed.
    Stopped {
        vm: VmRef,
        cause: Cause,
        bill: Bill,
    },
    /// The VM no longer exists. There is no bill if it never ran or had already stopped.
    Gone {
        vm: VmRef,
        cause: Cause,
        bill: Option<Bill>,
    },
    /// The VM's maintenance window was announced, moved, begun, ended or cancelled.
    Maintenance(VmRef),
    /// Not sent for the per-VM operations of a bulk insert, nor for preemption records.
    OperationDone(OperationId),
    RequestSettled {
        zone: Zone,
        group: Name,
        request: Name,
        state: RequestState,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Deleted,
    Reset,
    Preempted,
    /// Its run duration ran out.
    Expired,
    ReservationEnded,
    Maintenance,
    Died,
    /// It was listed, but its creation failed or its wait for capacity ran out.
    NeverCreated,
}

/// One stretch in RUNNING, shutdown included. The [`VmRef`] beside it says what was bought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bill {
    pub running_since: Time,
    /// When the shutdown began; equal to `end` if there was none.
    pub stopping_since: Time,
    pub end: Time,
}
