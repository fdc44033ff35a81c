//! Who holds stock, quota and reservation slots. Every claim is released exactly once.

use super::{Affinity, MachineType, Provisioning, Refusal, Spec, StockEntry, World, Zone};
use crate::machines::Capacity;
use crate::time::Time;

pub(super) struct Stock {
    zone: Zone,
    capacity: Option<Capacity>,
    machine_type: Option<MachineType>,
    count: u32,
    used: u32,
}

impl Stock {
    fn covers(&self, zone: Zone, spec: &Spec) -> bool {
        self.zone == zone
            && self.capacity.is_none_or(|capacity| capacity == spec.paid_capacity())
            && self.machine_type.is_none_or(|machine_type| machine_type == spec.machine_type)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Claim {
    Paid,
    Reserved { reservation: usize, cell: usize },
}

/// How many more VMs fit, and what stops the next one.
pub(super) struct Room {
    pub count: u32,
    pub then: Refusal,
}

impl<P: Clone + Default> World<P> {
    pub(super) fn set_stock(&mut self, entry: &StockEntry) {
        let (zone, capacity) = (self.zone(&entry.zone), entry.capacity);
        let machine_type = entry.machine_type.as_deref().map(|text| self.machine_type(text));
        self.stock.retain(|old| (old.zone, old.capacity, old.machine_type) != (zone, capacity, machine_type));
        self.stock.push(Stock { zone, capacity, machine_type, count: entry.count, used: 0 });
        self.recount();
    }

    /// Usage is kept only for listed ceilings, so a new one has to count the fleet.
    pub(super) fn recount(&mut self) {
        self.stock.iter_mut().for_each(|stock| stock.used = 0);
        self.quotas.iter_mut().for_each(|quota| quota.usage = 0);
        let paid = self.vms().into_iter().filter(|vm| matches!(vm.claim, Some(Claim::Paid)));
        for (zone, spec) in paid.map(|vm| (vm.zone, vm.spec)).collect::<Vec<_>>() {
            self.count_paid(zone, &spec, 1);
        }
    }

    pub(super) fn count_paid(&mut self, zone: Zone, spec: &Spec, sign: i32) {
        for stock in self.stock.iter_mut().filter(|stock| stock.covers(zone, spec)) {
            stock.used = stock.used.strict_add_signed(sign);
        }
        for index in 0..self.quotas.len() {
            let charge = self.charge(&self.quotas[index], zone, spec.machine_type, spec.paid_capacity());
            self.quotas[index].usage = self.quotas[index].usage.strict_add_signed(sign * charge as i32);
        }
    }

    /// An error is a fault of configuration; a shortage is a small [`Room`].
    pub(super) fn room(&self, now: Time, zone: Zone, spec: &Spec) -> Result<Room, Refusal> {
        if let Affinity::Specific(target) = spec.affinity {
            return self.reserved_room(now, zone, spec, target);
        }
        let mut room = self.paid_room(zone, spec);
        for reservation in
            self.reservations.iter().filter(|reservation| reservation.is_open_to(now, zone, spec))
        {
            room.count = room.count.saturating_add(reservation.free(None));
        }
        Ok(room)
    }

    fn paid_room(&self, zone: Zone, spec: &Spec) -> Room {
        let stockout = Refusal::Stockout(zone, spec.machine_type);
        let family = self.names.machine(spec.machine_type).family;
        let sold =
            spec.provisioning != Provisioning::Standard || family.is_none_or(|family| family.on_demand);
        let mut room = Room { count: if sold { u32::MAX } else { 0 }, then: stockout };
        for quota in &self.quotas {
            let charge = self.charge(quota, zone, spec.machine_type, spec.paid_capacity());
            if let Some(count) = quota.limit.saturating_sub(quota.usage).checked_div(charge)
                && count < room.count
            {
                let then = Refusal::Quota { metric: quota.metric, region: quota.region, limit: quota.limit };
                room = Room { count, then };
            }
        }
        for stock in self.stock.iter().filter(|stock| stock.covers(zone, spec)) {
            let count = stock.count.saturating_sub(stock.used);
            if count < room.count {
                room = Room { count, then: stockout };
            }
        }
        room
    }

    /// Takes what one VM needs. The caller has checked that there is room.
    pub(super) fn claim(&mut self, now: Time, zone: Zone, spec: &Spec) -> Claim {
        self.claim_reserved(now, zone, spec).unwrap_or_else(|| {
            self.count_paid(zone, spec, 1);
            Claim::Paid
        })
    }

    pub(super) fn release(&mut self, now: Time, zone: Zone, spec: &Spec, claim: Option<Claim>) {
        match claim {
            Some(Claim::Paid) => {
                self.count_paid(zone, spec, -1);
                self.grant_ripe(now);
            }
            Some(Claim::Reserved { reservation, cell }) => {
                self.reservations[reservation].cells[cell].in_use -= 1
            }
            None => {}
        }
    }
}
