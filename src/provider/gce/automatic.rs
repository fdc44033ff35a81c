//! Reservations that are consumed automatically. A VM cannot name one: it asks for any, and Google makes it on
//! demand if none has room. So the free slots are counted just before a create, and each VM is checked after it.

use super::errors::{ApiError, Kind};
use super::reservations::Reading;
use super::{Attempt, Client, Create, Vm};
use crate::machines::Capacity;
use crate::policy::ReservationRef;
use crate::provider::{Failure, FailureClass, StockState};

pub(super) const MATCH_IT: &str =
    "give the template the reservation's minimum CPU platform, GPUs and Local SSD";

pub(super) struct Slots {
    reference: ReservationRef,
    pub free: usize,
}

/// Whether a VM that was meant for a reservation runs outside one.
pub(super) fn is_unreserved(vm: &Vm) -> bool {
    vm.capacity == Capacity::OnDemand
}

fn free_in(reading: &Reading) -> usize {
    if let StockState::Ready { free, .. } = reading.state { free as usize } else { 0 }
}

impl Slots {
    /// The refusal that Google would give, could the request name the reservation.
    pub fn count(request: &Create, reference: &ReservationRef, reading: &Reading) -> Result<Slots, ApiError> {
        let (zone, wanted) = (&request.attempt.zone, &request.rung().machine_type);
        if let Some(held) =
            reading.machine_type.as_ref().filter(|held| crate::names::bare_name(held) != wanted)
        {
            let message =
                format!("reservation {reference} in {zone} holds {held}, but the pool asks for {wanted}");
            return Err(ApiError::new(Kind::Invalid, message));
        }
        let slots = Slots { reference: reference.clone(), free: free_in(reading) };
        if slots.free < request.least() { Err(slots.shortage(zone)) } else { Ok(slots) }
    }

    pub fn shortage(&self, zone: &str) -> ApiError {
        let Slots { reference, free } = self;
        ApiError::new(
            Kind::ReservationFull,
            format!("reservation {reference} in {zone} had room for {free} more"),
        )
    }
}

impl Client {
    /// Why some of an attempt's VMs run on demand. `before` is unknown for a request that an earlier run sent.
    pub(super) async fn explain_unreserved(
        &self,
        attempt: &Attempt,
        vms: &[Vm],
        before: Option<Slots>,
    ) -> Failure {
        let (count, zone) = (vms.iter().filter(|vm| is_unreserved(vm)).count(), &attempt.zone);
        if let Some(Slots { reference, free }) = before.filter(|_| count == vms.len())
            && self.read_reservation(&reference, zone).await.is_ok_and(|after| free_in(&after) >= free)
        {
            let message = format!(
                "reservation {reference} in {zone} has room, but Google made the VMs on demand; {MATCH_IT}"
            );
            return Failure::new(FailureClass::Config, message);
        }
        let message = format!("others took the slots first, so Google made {count} of the VMs on demand");
        Failure::new(FailureClass::ReservationFull, message)
    }
}
