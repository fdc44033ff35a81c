//! Creating VMs. Stock and quota are checked up front, and a VM holds them from then on.

use super::flex::Waiter;
use super::random::Purpose;
use super::refusal::require;
use super::supply::Claim;
use super::timers::Timer;
use super::{
    BulkStatus, Cause, Happened, Kind, Name, Operation, OperationId, Provisioning, Refusal, RequestId, Scope,
    Spec, Status, Topology, Verb, Vm, VmId, World, Zone,
};
use crate::machines::Capacity;
use crate::time::{Span, Time};

pub const MAX_BULK_COUNT: usize = 5000;
const MAX_CREATIONS_IN_FLIGHT: u32 = 8000;
const MIN_FLEX_WAIT: Span = Span::from_secs(90);
const MAX_FLEX_WAIT: Span = Span::from_hours(2);
/// VMs without placement are scattered over this many blocks of a zone.
const OPEN_BLOCKS: u64 = 4;

/// What the VMs of one request share.
#[derive(Clone, Debug)]
pub struct Order<P = ()> {
    pub zone: Zone,
    pub spec: Spec,
    pub payload: P,
}

impl<P: Clone + Default> World<P> {
    /// Makes as many of `names` as fit, first ones first, or none if that is under `min_count`.
    pub fn bulk_insert(
        &mut self,
        now: Time,
        order: &Order<P>,
        names: &[Name],
        min_count: u32,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        let scope = Scope::Zone(order.zone);
        self.mutate(now, scope, request_id, |world| {
            require((1..=MAX_BULK_COUNT).contains(&names.len()), "count", "Must be between 1 and 5000.")?;
            if world.limits.bulk_operations.is_some_and(|limit| world.operations.bulk_in_flight >= limit) {
                return Err(Refusal::TooManyOperations);
            }
            let count = names.len() as u32;
            require((1..=count).contains(&min_count), "minCount", "Must be between 1 and count.")?;
            let (target, shortfall) = world.admit(now, order, names, min_count)?;
            let min_count_missed = target == 0;
            let explained =
                min_count_missed && !world.random.chance(Purpose::Errors, world.faults.cause_missing);
            let parent = world.operations.add(Operation {
                bulk: Some(BulkStatus { target, min_count_missed, shortfall, ..Default::default() }),
                error: shortfall.filter(|_| explained),
                ..Operation::new(now, scope, Verb::BulkInsert, None)
            });
            let mut ends = now;
            for (index, &name) in (0..).zip(names) {
                let error = shortfall.filter(|_| index >= target);
                ends = ends.max(world.create(now, order, name, Some(parent), error).1);
            }
            world.timers.set(ends, Timer::Finish(parent));
            Ok(parent)
        })
    }

    /// Makes one VM. With a `wait`, a flex-start VM is PENDING until it is granted or the wait ends.
    pub fn insert(
        &mut self,
        now: Time,
        order: &Order<P>,
        name: Name,
        wait: Span,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        let scope = Scope::Zone(order.zone);
        self.mutate(now, scope, request_id, |world| {
            if wait == Span::ZERO {
                let (_, error) = world.admit(now, order, &[name], 1)?;
                return Ok(world.create(now, order, name, None, error).0);
            }
            const WAIT: &str = "params.requestValidForDuration";
            require(
                order.spec.provisioning == Provisioning::FlexStart,
                WAIT,
                "Only FLEX_START VMs can wait.",
            )?;
            let allowed = (MIN_FLEX_WAIT..=MAX_FLEX_WAIT).contains(&wait);
            require(allowed, WAIT, "Must be 0, or between 90 and 7200 seconds.")?;
            world.check_order(now, order.zone, &order.spec, &[name], false)?;
            let id = world.add_vm(now, order, name);
            let operation = Operation::new(now, scope, Verb::Insert, Some((Kind::Vm, name)));
            let operation = world.operations.add(Operation { target_id: Some(id.0), ..operation });
            if world.faults.early_inserts {
                let ends = world.shortly(now);
                world.timers.set(ends, Timer::Finish(operation));
            } else {
                world.vms[id].waiting_insert = Some(operation);
            }
            world.announce(now, id);
            world.enqueue(now, Waiter::Vm(id));
            world.timers.set(now + wait, Timer::WaitExpired(id));
            Ok(operation)
        })
    }

    pub(super) fn check_order(
        &self,
        now: Time,
        zone: Zone,
        spec: &Spec,
        names: &[Name],
        in_group: bool,
    ) -> Result<(), Refusal> {
        self.check_spec(zone, spec)?;
        if let Some(&taken) = names.iter().find(|&&name| self.get(zone, name).is_some()) {
            return Err(Refusal::Exists(Kind::Vm, taken));
        }
        if names.len() > 1 && !names.is_sorted_by(|a, b| a < b) {
            let mut sorted = names.to_vec();
            sorted.sort_unstable();
            require(sorted.is_sorted_by(|a, b| a < b), "instances", "Instance names must be unique.")?;
        }
        self.check_placement(now, zone, spec, names.len() as u32, in_group)
    }

    /// How many of `names` will be made, and why not all.
    fn admit(
        &mut self,
        now: Time,
        order: &Order<P>,
        names: &[Name],
        min_count: u32,
    ) -> Result<(u32, Option<Refusal>), Refusal> {
        self.check_order(now, order.zone, &order.spec, names, false)?;
        let (count, room) = (names.len() as u32, self.room(now, order.zone, &order.spec)?);
        if self.vms.provisioning + count > MAX_CREATIONS_IN_FLIGHT {
            Err(Refusal::TooManyOperations)
        } else if room.count >= min_count {
            Ok((room.count.min(count), (room.count < count).then_some(room.then)))
        } else if self.random.chance(Purpose::Errors, self.faults.immediate_errors) {
            Err(room.then)
        } else {
            Ok((0, Some(room.then)))
        }
    }

    /// Starts one VM's insert operation, and says when it ends.
    fn create(
        &mut self,
        now: Time,
        order: &Order<P>,
        name: Name,
        parent: Option<OperationId>,
        error: Option<Refusal>,
    ) -> (OperationId, Time) {
        let insert = Operation::new(now, Scope::Zone(order.zone), Verb::Insert, Some((Kind::Vm, name)));
        if error.is_none() {
            let id = self.add_vm(now, order, name);
            let operation = self.operations.add(Operation { parent, target_id: Some(id.0), ..insert });
            let ends = self.provision(now, id, Some(operation));
            self.announce(now, id);
            return (operation, ends);
        }
        let ends = now + self.random.delay(Purpose::Provision, self.timing.provision);
        if self.random.chance(Purpose::Listing, self.faults.doomed_listed) {
            let id = self.add_vm(now, order, name);
            self.vms[id].status = Status::Provisioning;
            self.vms[id].leaving = Some((ends, Cause::NeverCreated));
            self.timers.set(ends, Timer::Gone(id));
            self.announce(now, id);
        }
        (self.operate(Operation { parent, error, ..insert }, ends), ends)
    }

    /// Adds a PENDING VM that holds nothing but its name and its place in a placement policy.
    pub(super) fn add_vm(&mut self, now: Time, order: &Order<P>, name: Name) -> VmId {
        let id = VmId(self.next_id());
        let [listed_from, address_listed_from] =
            [self.faults.listing_omits, self.faults.listing_omits_address].map(|odds| {
                if self.random.chance(Purpose::Listing, odds) { now + self.faults.listing_lag } else { now }
            });
        let topology = self.join_placement(order.zone, &order.spec, id);
        self.vms.add(Vm {
            id,
            name,
            zone: order.zone,
            spec: order.spec,
            payload: order.payload.clone(),
            status: Status::Pending,
            capacity: order.spec.paid_capacity(),
            reservation: None,
            group: None,
            address: None,
            topology,
            created: now,
            started: None,
            stopped: None,
            expires: None,
            maintenance: None,
            powered: false,
            powered_on_at: now,
            booted: false,
            boot_fails: false,
            boots: 0,
            billing: false,
            noticed: false,
            recalled: false,
            claim: None,
            waiting_insert: None,
            leaving: None,
            listed_from,
            address_listed_from,
        });
        id
    }

    pub(super) fn announce(&mut self, now: Time, id: VmId) {
        self.emit(now, Happened::Created(self.vms[id].reference()));
    }

    /// Gives a PENDING or stopped VM its capacity and address, and says when it will run.
    pub(super) fn provision(&mut self, now: Time, id: VmId, operation: Option<OperationId>) -> Time {
        let Vm { zone, spec, .. } = self.vms[id];
        let claim = self.claim(now, zone, &spec);
        let address = self.vms[id].address.unwrap_or_else(|| self.vms.take_address());
        // Google shows where a VM is only for placed, reserved and tightly coupled machines.
        let coupled = !self.live_migrates(spec.machine_type);
        let vm = &mut self.vms[id];
        (vm.status, vm.claim, vm.address) = (Status::Provisioning, Some(claim), Some(address));
        if let Claim::Reserved { reservation, cell } = claim {
            let reservation = &self.reservations[reservation];
            (vm.capacity, vm.reservation) = (Capacity::Reservation, Some(reservation.name));
            vm.expires = reservation.ends.filter(|_| reservation.is_bound());
            let block = reservation.cells[cell].block_id;
            vm.topology = Some(Topology { block, sub_block: cell as u32, host: id.0 });
        } else if coupled && vm.topology.is_none() {
            vm.topology = Some(Topology { block: u64::MAX - id.0 % OPEN_BLOCKS, sub_block: 0, host: id.0 });
        }
        self.vms.provisioning += 1;
        let runs = now + self.random.delay(Purpose::Provision, self.timing.provision);
        self.timers.set(runs, Timer::Provisioned(id, operation));
        runs
    }
}
