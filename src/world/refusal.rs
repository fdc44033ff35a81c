//! Why a call or its operation failed. The emulator turns each into Google's wording.

use super::{MachineType, Name, Zone};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Vm,
    Template,
    Group,
    Request,
    Policy,
    Reservation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// An outage, an unreachable zone or a transient server error. Nothing was done.
    Unavailable,
    TooManyOperations,
    Exists(Kind, Name),
    NotFound(Kind, Name),
    NotReady(Kind, Name),
    InUse(Kind, Name),
    Forbidden(Kind, Name),
    /// The request can never work.
    Invalid {
        field: &'static str,
        why: &'static str,
    },
    Stockout(Zone, MachineType),
    Quota {
        metric: Name,
        region: Name,
        limit: u32,
    },
    ReservationFull(Name),
    /// The slots that are left are on hosts under repair.
    ReservationDegraded(Name),
    /// A future reservation that has not been delivered yet.
    ReservationEarly(Name),
    ReservationMissing(Name),
    /// The reservation is for another machine type or placement.
    ReservationMismatch(Name),
    /// A flex-start VM was not granted within its wait.
    WaitExpired(Zone, MachineType),
    /// A flex-start VM was deleted while it waited.
    Cancelled,
    /// An error that a test has ordered, in the test's own words.
    Scripted {
        status: u16,
        code: Name,
        message: Name,
        detail: Option<Name>,
    },
}

pub(super) fn require(holds: bool, field: &'static str, why: &'static str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid { field, why }) }
}
