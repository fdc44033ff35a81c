//! Reservations: finding one, who may consume it, and its slots by block and sub-block.

use super::refusal::require;
use super::supply::{Claim, Room};
use super::timers::Timer;
use super::{
    Affinity, Cause, EventError, Kind, MachineType, Name, Provisioning, Refusal, ReservationEntry,
    ReservationTarget, Spec, Vm, World, Zone,
};
use crate::time::Time;

/// The slots of one sub-block, or of a block or reservation that is not divided further.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub block: Option<Name>,
    pub sub_block: Option<Name>,
    pub count: u32,
    pub in_use: u32,
    /// The block's number in a VM's topology.
    pub block_id: u64,
}

impl Cell {
    fn is_in(&self, target: Option<ReservationTarget>) -> bool {
        target.is_none_or(|target| {
            (target.block.is_none() || target.block == self.block)
                && (target.sub_block.is_none() || target.sub_block == self.sub_block)
        })
    }
}

#[derive(Clone, Debug)]
pub struct Reservation {
    pub id: u64,
    pub name: Name,
    pub owner: Option<Name>,
    pub zone: Zone,
    pub machine_type: MachineType,
    pub min_cpu_platform: Option<Name>,
    pub specific: bool,
    pub dense: bool,
    pub calendar: bool,
    pub readable: bool,
    /// It was ordered ahead, so a future reservation describes it.
    pub future: bool,
    /// The future reservation's name, if that is another.
    pub future_name: Option<Name>,
    /// Slots whose hosts are under repair.
    pub degraded: u32,
    pub placement: Option<Name>,
    pub begins: Time,
    pub ends: Option<Time>,
    pub cells: Vec<Cell>,
}

impl Reservation {
    pub fn count(&self) -> u32 {
        self.cells.iter().map(|cell| cell.count).sum()
    }

    /// The slots that can be used now.
    pub fn assured(&self) -> u32 {
        self.count().saturating_sub(self.degraded)
    }

    pub fn in_use(&self) -> u32 {
        self.cells.iter().map(|cell| cell.in_use).sum()
    }

    pub fn has_ended(&self, now: Time) -> bool {
        self.ends.is_some_and(|ends| now >= ends)
    }

    /// Its VMs must be [`Provisioning::ReservationBound`].
    pub fn is_bound(&self) -> bool {
        self.dense || self.calendar
    }

    /// Free slots, in the whole reservation or in the part that a target names.
    pub fn free(&self, target: Option<ReservationTarget>) -> u32 {
        let cells = self.cells.iter().filter(|cell| cell.is_in(target));
        let free: u32 = cells.map(|cell| cell.count.saturating_sub(cell.in_use)).sum();
        free.min(self.assured().saturating_sub(self.in_use()))
    }

    pub(super) fn is_open_to(&self, now: Time, zone: Zone, spec: &Spec) -> bool {
        (spec.affinity, spec.provisioning) == (Affinity::Any, Provisioning::Standard)
            && (self.zone, self.machine_type, self.placement) == (zone, spec.machine_type, spec.placement)
            && self.min_cpu_platform == spec.min_cpu_platform
            && !(self.specific || self.is_bound() || now < self.begins || self.has_ended(now))
    }

    fn is_named(&self, zone: Zone, owner: Option<Name>, name: Name) -> bool {
        (self.zone, self.owner, self.name) == (zone, owner, name)
    }

    fn spread(&mut self, count: u32) {
        let cells = self.cells.len() as u32;
        for (index, cell) in (0..).zip(&mut self.cells) {
            cell.count = count / cells + u32::from(index < count % cells);
        }
    }
}

impl<P: Clone + Default> World<P> {
    /// The truth: every reservation, including unreadable, future and ended ones.
    pub fn reservations(&self) -> &[Reservation] {
        &self.reservations
    }

    /// What reading one through the API gives. Before `begins` it exists but is not ready.
    pub fn reservation(
        &self,
        now: Time,
        zone: Zone,
        owner: Option<Name>,
        name: Name,
    ) -> Result<&Reservation, Refusal> {
        match self.find_reservation(now, zone, owner, name) {
            Some(reservation) if reservation.readable => Ok(reservation),
            Some(_) => Err(Refusal::Forbidden(Kind::Reservation, name)),
            None => Err(Refusal::NotFound(Kind::Reservation, name)),
        }
    }

    fn find_reservation(
        &self,
        now: Time,
        zone: Zone,
        owner: Option<Name>,
        name: Name,
    ) -> Option<&Reservation> {
        self.reservations.iter().find(|each| each.is_named(zone, owner, name) && !each.has_ended(now))
    }

    /// The entry's times count from `start`.
    pub fn add_reservation(&mut self, start: Time, entry: &ReservationEntry) {
        let id = self.next_id();
        let whole = Cell { block: None, sub_block: None, count: 0, in_use: 0, block_id: id };
        let mut cells = Vec::new();
        for block in &entry.blocks {
            let cell = Cell { block: Some(self.name(&block.name)), block_id: self.next_id(), ..whole };
            cells.extend(
                block.sub_blocks.iter().map(|name| Cell { sub_block: Some(self.name(name)), ..cell }),
            );
            cells.extend(block.sub_blocks.is_empty().then_some(cell));
        }
        cells.extend(entry.blocks.is_empty().then_some(whole));
        let mut reservation = Reservation {
            id,
            name: self.name(&entry.name),
            owner: entry.project.as_deref().map(|project| self.name(project)),
            zone: self.zone(&entry.zone),
            machine_type: self.machine_type(&entry.machine_type),
            min_cpu_platform: entry.min_cpu_platform.as_deref().map(|platform| self.name(platform)),
            specific: entry.specific,
            dense: entry.dense,
            calendar: entry.calendar,
            readable: entry.readable,
            future: entry.begins.is_some() || entry.calendar || entry.future_name.is_some(),
            future_name: entry.future_name.as_deref().map(|name| self.name(name)),
            degraded: entry.degraded,
            placement: entry.placement.as_deref().map(|policy| self.name(policy)),
            begins: start + entry.begins.unwrap_or_default(),
            ends: entry.ends.map(|ends| start + ends),
            cells,
        };
        reservation.spread(entry.count);
        if let Some(policy) = reservation.placement {
            self.add_original_policy(start, self.region(reservation.zone), policy);
        }
        if let Some(ends) = reservation.ends {
            self.timers.set(ends, Timer::ReservationEnds(self.reservations.len()));
        }
        self.reservations.push(reservation);
    }

    pub(super) fn reservation_named(&mut self, text: &str) -> Result<&mut Reservation, EventError> {
        let name = self.find_name(text);
        let reservation = self.reservations.iter_mut().find(|each| Some(each.name) == name);
        reservation.ok_or_else(|| EventError::NoSuchReservation(text.into()))
    }

    pub(super) fn resize_reservation(&mut self, text: &str, count: u32) -> Result<(), EventError> {
        let reservation = self.reservation_named(text)?;
        reservation.spread(count);
        let id = reservation.id;
        let index = self.reservations.iter().position(|each| each.id == id).expect("it was just found");
        self.shed(index, count);
        Ok(())
    }

    /// VMs that took the reservation automatically run on at the on-demand price, oldest first, until `keep` are left.
    fn shed(&mut self, index: usize, keep: u32) {
        let seat = |vm: &Vm<P>| match vm.claim {
            Some(Claim::Reserved { reservation, cell })
                if reservation == index && vm.spec.affinity == Affinity::Any =>
            {
                Some((vm.id, cell))
            }
            _ => None,
        };
        let excess = self.reservations[index].in_use().saturating_sub(keep) as usize;
        for (id, cell) in self.vms().into_iter().filter_map(seat).take(excess).collect::<Vec<_>>() {
            self.reservations[index].cells[cell].in_use -= 1;
            let vm = &mut self.vms[id];
            (vm.claim, vm.capacity, vm.reservation) = (Some(Claim::Paid), vm.spec.paid_capacity(), None);
            let (zone, spec) = (vm.zone, vm.spec);
            self.count_paid(zone, &spec, 1);
        }
    }

    /// Refuses to name a reservation that is consumed automatically. Only the API applies this rule: the simulator
    /// names any reservation, which buys what the real client buys once it has counted the free slots.
    pub fn check_nameable(&self, now: Time, zone: Zone, spec: &Spec) -> Result<(), Refusal> {
        let Affinity::Specific(target) = spec.affinity else { return Ok(()) };
        let found = self.find_reservation(now, zone, target.owner, target.name);
        require(
            found.is_none_or(|reservation| reservation.specific || reservation.is_bound()),
            "reservationAffinity",
            "The reservation is consumed automatically and cannot be targeted by name.",
        )
    }

    /// Bound VMs get their termination action. Others run on.
    pub(super) fn end_reservation(&mut self, now: Time, index: usize) {
        let inside =
            |claim| matches!(claim, Some(Claim::Reserved { reservation, .. }) if reservation == index);
        let bound =
            self.vms().into_iter().filter(|vm| vm.spec.provisioning == Provisioning::ReservationBound);
        for id in bound.filter(|vm| inside(vm.claim)).map(|vm| vm.id).collect::<Vec<_>>() {
            self.terminate(now, id, Cause::ReservationEnded);
        }
        self.shed(index, 0);
    }

    pub(super) fn reserved_room(
        &self,
        now: Time,
        zone: Zone,
        spec: &Spec,
        target: ReservationTarget,
    ) -> Result<Room, Refusal> {
        let reservation = self
            .find_reservation(now, zone, target.owner, target.name)
            .filter(|reservation| reservation.cells.iter().any(|cell| cell.is_in(Some(target))))
            .ok_or(Refusal::ReservationMissing(target.name))?;
        require(
            reservation.is_bound() == (spec.provisioning == Provisioning::ReservationBound),
            "scheduling.provisioningModel",
            "RESERVATION_BOUND is required for dense and calendar reservations, and allowed for no others.",
        )?;
        let any_placement = reservation.dense && reservation.placement.is_none();
        if reservation.machine_type != spec.machine_type
            || !(any_placement || reservation.placement == spec.placement)
        {
            return Err(Refusal::ReservationMismatch(target.name));
        }
        Ok(if now < reservation.begins {
            Room { count: 0, then: Refusal::ReservationEarly(target.name) }
        } else if reservation.degraded > 0 {
            Room { count: reservation.free(Some(target)), then: Refusal::ReservationDegraded(target.name) }
        } else {
            Room { count: reservation.free(Some(target)), then: Refusal::ReservationFull(target.name) }
        })
    }

    pub(super) fn claim_reserved(&mut self, now: Time, zone: Zone, spec: &Spec) -> Option<Claim> {
        let target = match spec.affinity {
            Affinity::Specific(target) => Some(target),
            Affinity::Any => None,
            Affinity::None => return None,
        };
        let reservation = self.reservations.iter().position(|each| match target {
            Some(target) => each.is_named(zone, target.owner, target.name) && !each.has_ended(now),
            None => each.is_open_to(now, zone, spec) && each.free(None) > 0,
        })?;
        let cells = &mut self.reservations[reservation].cells;
        let cell = cells.iter().position(|cell| cell.is_in(target) && cell.in_use < cell.count)?;
        cells[cell].in_use += 1;
        Some(Claim::Reserved { reservation, cell })
    }
}
