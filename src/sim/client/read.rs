//! Reading the cloud: listings, which may lag, and the inventory, single VMs and reservations, which do not.

use std::net::Ipv4Addr;

use super::{Answer, Client, Label};
use crate::cloud::{Maintenance, ReservationState, VmStatus};
use crate::engine::{Fleet, OpenAttempt, ReservationId, VmFact, VmTarget, ZoneId};
use crate::machines::Capacity;
use crate::time::Time;
use crate::world::{self, Refusal, Status, Vm, Zone};

impl Client {
    fn zone_id(&self, zone: Zone) -> Option<ZoneId> {
        self.zones.iter().position(|known| *known == zone).map(|index| ZoneId(index as u16))
    }

    /// `None` for a VM that is not ours.
    pub(super) fn fact(&self, vm: &Vm<Label>, address: Option<Ipv4Addr>) -> Option<VmFact> {
        Some(VmFact {
            node: self.node_named(vm.name).filter(|_| vm.payload.ours)?,
            zone: self.zone_id(vm.zone)?,
            id: vm.id.0,
            status: match vm.status {
                Status::Pending => VmStatus::Queued,
                Status::Provisioning => VmStatus::Starting,
                Status::Running => VmStatus::Running,
                Status::Stopping | Status::Repairing | Status::Terminated => VmStatus::Stopped,
            },
            address,
            capacity: if vm.payload.reservation.is_some() { Capacity::Reservation } else { vm.capacity },
            reservation: vm.payload.reservation,
            placement: vm.payload.placement,
            created_at: vm.created,
            started_at: vm.started,
            expires_at: vm.expires,
            template: vm.payload.template,
            machine_type: None,
            maintenance: vm.maintenance.filter(|_| vm.spec.stops_for_maintenance).map(|window| {
                let world::Maintenance { starts, ends, can_reschedule, ongoing, .. } = window;
                Maintenance { starts, ends, can_reschedule, ongoing }
            }),
        })
    }

    /// Returns whether the listing was had.
    pub(in crate::sim) fn list(&mut self, now: Time) -> bool {
        if self.world.api_call(now).is_err() {
            return false;
        }
        let listed = self.world.list(now).filter(|listed| listed.vm.status != Status::Pending);
        let vms = listed.filter_map(|listed| self.fact(listed.vm, listed.address)).collect();
        let cut_off = self.zones.iter().filter(|zone| !self.world.reachable(now, **zone));
        let unreachable = cut_off.filter_map(|zone| self.zone_id(*zone)).collect();
        self.answers.push(Answer::Listing { as_of: now, vms, unreachable });
        true
    }

    /// Our VMs and our queued requests, unless some zone cannot be read.
    pub(in crate::sim) fn inventory(&mut self, now: Time) -> Option<(Vec<VmFact>, Vec<OpenAttempt>)> {
        self.world.api_call(now).ok()?;
        self.zones.iter().all(|zone| self.world.reachable(now, *zone)).then_some(())?;
        let started = self.world.vms().into_iter().filter(|vm| vm.status != Status::Pending);
        Some((started.filter_map(|vm| self.fact(vm, vm.address)).collect(), self.queued()))
    }

    /// Our requests in the flex-start queue.
    pub fn queued(&self) -> Vec<OpenAttempt> {
        let attempt = |label: Label, zone, names: &[_], sent_at| {
            let nodes = names.iter().filter_map(|name| self.node_named(*name)).collect();
            let zone = self.zone_id(zone).filter(|_| label.ours)?;
            Some(OpenAttempt { serial: label.serial, nodes, zone, capacity: Capacity::FlexStart, sent_at })
        };
        let singles = self.world.vms().into_iter().filter(|vm| vm.status == Status::Pending);
        let mut queued: Vec<_> =
            singles.filter_map(|vm| attempt(vm.payload, vm.zone, &[vm.name], vm.created)).collect();
        for group in self.world.groups() {
            let open = group.open_requests();
            queued.extend(
                open.filter_map(|request| attempt(group.payload, group.zone, &request.vms, request.created)),
            );
        }
        queued
    }

    pub(super) fn inspect(&mut self, now: Time, target: VmTarget) -> Result<(), Refusal> {
        let zone = self.zone(target.zone);
        self.reach(now, zone)?;
        let found = self.world.get(zone, self.name_of(target.node)).and_then(|vm| self.fact(vm, vm.address));
        self.answers.push(Answer::Inspected { node: target.node, vm: target.id, found });
        Ok(())
    }

    /// Returns whether the reading was had.
    pub(in crate::sim) fn read_reservation(&mut self, now: Time, fleet: &Fleet, id: ReservationId) -> bool {
        let (reference, zone) = fleet.reservation(id);
        let (target, zone) = (self.target_of(reference), self.zone(zone));
        if self.reach(now, zone).is_err() {
            return false;
        }
        let state = match self.world.reservation(now, zone, target.owner, target.name) {
            _ if !self.may_read_reservations => ReservationState::Unknown,
            Ok(reservation) if now < reservation.begins => ReservationState::Inactive,
            Ok(reservation) => ReservationState::Ready {
                total: reservation.count(),
                free: reservation.free(Some(target)),
                ends_at: reservation.ends,
            },
            Err(Refusal::Forbidden(..)) => ReservationState::Unknown,
            Err(_) => ReservationState::Missing,
        };
        self.answers.push(Answer::Reservation { as_of: now, id, state });
        true
    }
}
