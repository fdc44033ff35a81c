//! Reading reservations. A shared one is found only under its owner's project.

use serde_json::{Value, json};

use super::call::{Call, url};
use super::errors::{Problem, Reply};
use super::listing::Row;
use super::vm_view::{block_id, sub_block_id};
use super::wire::{Object, PROJECT_NUMBER, Wanted, timestamp};
use crate::world::{Cell, Kind, Refusal, Reservation, Scope, Zone};

fn mode(reservation: &Reservation) -> &'static str {
    if reservation.calendar { "CALENDAR" } else { "DEFAULT" }
}

impl Call<'_> {
    fn in_project(&self) -> impl Iterator<Item = &Reservation> {
        let owned =
            |each: &&Reservation| each.owner.is_none_or(|owner| self.world.text(owner) == self.project);
        self.world.reservations().iter().filter(owned).filter(|each| !each.has_ended(self.now))
    }

    fn find_reservation(&self, zone: Zone, name: &str) -> Result<&Reservation, Problem> {
        self.readable(self.in_project().find(|each| each.zone == zone && self.world.text(each.name) == name))
    }

    fn readable<'a>(&self, found: Option<&'a Reservation>) -> Result<&'a Reservation, Problem> {
        match found {
            Some(found) if found.readable => Ok(found),
            Some(found) => Err(self.refuse(Refusal::Forbidden(Kind::Reservation, found.name))),
            None => Err(self.not_found()),
        }
    }

    pub fn reservation_path(&self, reservation: &Reservation) -> String {
        let owner = reservation.owner.map_or(self.project, |owner| self.world.text(owner));
        let (zone, name) = (self.world.zone_name(reservation.zone), self.world.text(reservation.name));
        format!("projects/{owner}/zones/{zone}/reservations/{name}")
    }

    pub fn get_reservation(&self, zone: Zone, name: &str) -> Reply {
        Ok(self.reservation_view(self.find_reservation(zone, name)?, None))
    }

    pub fn list_reservations(&self) -> Reply {
        let readable = self.in_project().filter(|each| each.readable);
        let rows = readable.map(|item| Row { id: item.id, scope: Scope::Zone(item.zone), item });
        self.list("reservation", rows, |reservation, wanted| self.reservation_view(reservation, wanted))
    }

    fn shared_fields<'a>(&self, kind: &str, reservation: &Reservation, wanted: Wanted<'a>) -> Object<'a> {
        let mut view = Object::new(wanted);
        view.resource(
            kind,
            reservation.id,
            self.world.text(reservation.name),
            reservation.begins.min(self.now),
        )
        .put("zone", || self.zone_link(reservation.zone))
        .put("specificReservationRequired", || reservation.specific || reservation.is_bound())
        .put("deploymentType", || reservation.dense.then_some("DENSE"))
        .put("shareSettings", || match reservation.owner {
            Some(_) => {
                let number = PROJECT_NUMBER.to_string();
                json!({"shareType": "SPECIFIC_PROJECTS", "projectMap": {&number: {"projectId": number}}})
            }
            None => json!({"shareType": "LOCAL"}),
        });
        view
    }

    fn reservation_view(&self, reservation: &Reservation, wanted: Wanted) -> Value {
        let (ready, scope) = (self.now >= reservation.begins, Scope::Zone(reservation.zone));
        let policy = reservation.placement.map(|policy| self.link(scope, Kind::Policy, policy));
        self.shared_fields("reservation", reservation, wanted)
            .put("selfLink", || url(&self.reservation_path(reservation)))
            // Google's troubleshooting guide names DEGRADED, though its API description does not.
            .put("status", || match (ready, reservation.degraded) {
                (false, _) => "CREATING",
                (true, 0) => "READY",
                (true, _) => "DEGRADED",
            })
            .put("reservationMode", || self.beta.then_some(mode(reservation)))
            .put("deleteAtTime", || reservation.ends.map(timestamp))
            .put("resourcePolicies", || policy.map(|link| json!({"policy": link})))
            .put("specificReservation", || {
                json!({
                    "count": reservation.count().to_string(),
                    "inUseCount": reservation.in_use().to_string(),
                    "assuredCount": if ready { reservation.assured() } else { 0 }.to_string(),
                    "instanceProperties": Object::new(None)
                        .put("machineType", || self.world.machine_type_name(reservation.machine_type))
                        .put("minCpuPlatform", || reservation.min_cpu_platform.map(|name| self.world.text(name)))
                        .done(),
                })
            })
            .done()
    }

    pub fn get_future_reservation(&self, zone: Zone, name: &str) -> Reply {
        let is_named = |each: &&Reservation| self.world.text(each.future_name.unwrap_or(each.name)) == name;
        let reservation =
            self.readable(self.in_project().filter(|each| each.future && each.zone == zone).find(is_named))?;
        let count = reservation.count().to_string();
        let status = if self.now >= reservation.begins {
            let made = [url(&self.reservation_path(reservation))];
            json!({"procurementStatus": "FULFILLED", "fulfilledCount": count, "autoCreatedReservations": made})
        } else {
            json!({"procurementStatus": "APPROVED"})
        };
        let machine_type = self.world.machine_type_name(reservation.machine_type);
        let mut window = Object::new(None);
        window
            .put("startTime", || timestamp(reservation.begins))
            .put("endTime", || reservation.ends.map(timestamp));
        Ok(self
            .shared_fields("futureReservation", reservation, None)
            .put("selfLink", || url(self.path))
            .put("name", || name)
            .put("reservationName", || self.world.text(reservation.name))
            .put("reservationMode", || mode(reservation))
            .put("timeWindow", || window.done())
            .put(
                "specificSkuProperties",
                || json!({"totalCount": count, "instanceProperties": {"machineType": machine_type}}),
            )
            .put("status", || status)
            .done())
    }

    pub fn get_block(&self, zone: Zone, name: &str, block: &str, sub_block: Option<&str>) -> Reply {
        let reservation = self.find_reservation(zone, name)?;
        let text = |name: Option<_>| name.map(|name| self.world.text(name));
        let inside = |cell: &Cell| {
            text(cell.block) == Some(block) && (sub_block.is_none() || text(cell.sub_block) == sub_block)
        };
        let cells: Vec<_> = (0..).zip(&reservation.cells).filter(|(_, cell)| inside(cell)).collect();
        let &(index, first) = cells.first().ok_or_else(|| self.not_found())?;
        let topology = Object::new(None)
            .put("cluster", || self.cluster_id(zone))
            .put("block", || block_id(first.block_id))
            .put("subBlock", || sub_block.map(|_| sub_block_id(first.block_id, index)))
            .done();
        let kind = if sub_block.is_some() { "reservationSubBlock" } else { "reservationBlock" };
        let resource = Object::new(None)
            .resource(kind, first.block_id, sub_block.unwrap_or(block), reservation.begins.min(self.now))
            .put("zone", || self.zone_link(zone))
            .put("selfLink", || url(self.path))
            .put("status", || if self.now >= reservation.begins { "READY" } else { "CREATING" })
            .put("count", || cells.iter().map(|(_, cell)| cell.count).sum::<u32>())
            .put("inUseCount", || cells.iter().map(|(_, cell)| cell.in_use).sum::<u32>())
            .put("physicalTopology", || topology)
            .done();
        Ok(json!({"resource": resource}))
    }
}
