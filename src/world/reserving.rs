//! Reservations that a call makes or deletes, beside those of the cloud file.

use super::{
    Kind, Name, Operation, OperationId, Refusal, RequestId, ReservationEntry, Scope, Verb, World, Zone,
};
use crate::time::Time;

impl<P: Clone + Default> World<P> {
    pub(crate) fn create_reservation(
        &mut self,
        now: Time,
        entry: &ReservationEntry,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        let (zone, name) = (self.zone(&entry.zone), self.name(&entry.name));
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            if world.live_reservation(now, zone, name).is_some() {
                return Err(Refusal::Exists(Kind::Reservation, name));
            }
            world.add_reservation(now, entry);
            Ok(world.reservation_operation(now, zone, name, Verb::Insert))
        })
    }

    pub(crate) fn delete_reservation(
        &mut self,
        now: Time,
        zone: Zone,
        name: Name,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, Scope::Zone(zone), request_id, |world| {
            let index =
                world.live_reservation(now, zone, name).ok_or(Refusal::NotFound(Kind::Reservation, name))?;
            let reservation = &mut world.reservations[index];
            if reservation.specific && reservation.in_use() > 0 {
                return Err(Refusal::InUse(Kind::Reservation, name));
            }
            reservation.ends = Some(now);
            Ok(world.reservation_operation(now, zone, name, Verb::Delete))
        })
    }

    fn live_reservation(&self, now: Time, zone: Zone, name: Name) -> Option<usize> {
        let mut all = self.reservations.iter();
        all.position(|each| (each.zone, each.owner, each.name) == (zone, None, name) && !each.has_ended(now))
    }

    fn reservation_operation(&mut self, now: Time, zone: Zone, name: Name, verb: Verb) -> OperationId {
        let ends = self.shortly(now);
        self.operate(Operation::new(now, Scope::Zone(zone), verb, Some((Kind::Reservation, name))), ends)
    }
}
