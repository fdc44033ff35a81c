//! Making and deleting a plain reservation. The service does neither, and `doctor --live --all` does both.

use super::call::Call;
use super::errors::{Problem, Reply};
use super::properties::known_machine_type;
use super::shapes::Shape::{self, Flag, Int64, Object, Text};
use super::wire::int64;
use crate::time::Time;
use crate::world::{ReservationEntry, Zone};

const MAX_COUNT: u32 = 1000;
const SKU: Shape =
    Object(&[&[("count", Int64), ("instanceProperties", Object(&[&[("machineType", Text)]]))]]);
#[rustfmt::skip]
const RESERVATION: Shape = Object(&[&[
    ("name", Text), ("description", Text), ("specificReservationRequired", Flag), ("specificReservation", SKU),
    ("deleteAtTime", Text),
]]);

impl Call<'_> {
    pub fn insert_reservation(&mut self, zone: Zone) -> Reply {
        let body = self.body(&RESERVATION)?;
        let (name, sku) = (self.new_name(&body)?, &body["specificReservation"]);
        let machine_type = sku["instanceProperties"]["machineType"].as_str().unwrap_or_default();
        known_machine_type(self.world, machine_type).ok_or_else(|| {
            let field = "resource.specificReservation.instanceProperties.machineType";
            Problem::invalid(field, machine_type, "Machine type with this name does not exist.")
        })?;
        let count = int64(&sku["count"]).and_then(|count| u32::try_from(count).ok());
        let count = count.filter(|count| (1..=MAX_COUNT).contains(count)).ok_or_else(|| {
            Problem::invalid(
                "resource.specificReservation.count",
                &sku["count"].to_string(),
                "Must be 1 to 1000.",
            )
        })?;
        let ends = body["deleteAtTime"].as_str().map(|text| {
            let ends = Time::parse(text).filter(|ends| *ends > self.now);
            ends.ok_or_else(|| {
                Problem::invalid("resource.deleteAtTime", text, "Must be a time in the future.")
            })
        });
        let entry = ReservationEntry {
            name: self.world.text(name).to_owned(),
            zone: self.world.zone_name(zone).to_owned(),
            machine_type: machine_type.to_owned(),
            count,
            specific: body["specificReservationRequired"] == true,
            ends: ends.transpose()?.map(|ends| ends - self.now),
            ..ReservationEntry::default()
        };
        self.mutate(|world, now, id| world.create_reservation(now, &entry, id))
    }

    pub fn delete_reservation(&mut self, zone: Zone, name: &str) -> Reply {
        let name = self.name("reservation", name)?;
        self.mutate(|world, now, id| world.delete_reservation(now, zone, name, id))
    }
}
