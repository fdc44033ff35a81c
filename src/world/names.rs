//! Interned names. A handle means something only in the world that made it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::World;
use crate::machines::{self, Family, Machine};
use crate::time::Time;

/// The name of a VM, group, request, template, policy, reservation, project or region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Zone(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MachineType(u32);

impl Name {
    /// Handles count up from zero, so a driver can keep its own facts in a `Vec`.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Zone {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl MachineType {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub(super) struct ZoneFacts {
    name: Name,
    pub region: Name,
    pub unreachable_until: Time,
}

pub(super) struct MachineFacts {
    name: Name,
    pub hardware: Option<Machine>,
    pub family: Option<Family>,
}

#[derive(Default)]
pub(super) struct Names {
    texts: Vec<Arc<str>>,
    handles: FxHashMap<Arc<str>, Name>,
    zones: Vec<ZoneFacts>,
    machine_types: Vec<MachineFacts>,
}

impl Names {
    pub fn zone(&self, zone: Zone) -> &ZoneFacts {
        &self.zones[zone.index()]
    }

    pub fn zone_mut(&mut self, zone: Zone) -> &mut ZoneFacts {
        &mut self.zones[zone.index()]
    }

    pub fn machine(&self, machine_type: MachineType) -> &MachineFacts {
        &self.machine_types[machine_type.index()]
    }

    pub fn machine_type_name(&self, machine_type: MachineType) -> &str {
        &self.texts[self.machine(machine_type).name.index()]
    }
}

impl<P> World<P> {
    pub fn name(&mut self, text: &str) -> Name {
        self.find_name(text).unwrap_or_else(|| {
            let (name, text) = (Name(self.names.texts.len() as u32), Arc::<str>::from(text));
            self.names.texts.push(text.clone());
            self.names.handles.insert(text, name);
            name
        })
    }

    pub fn find_name(&self, text: &str) -> Option<Name> {
        self.names.handles.get(text).copied()
    }

    pub fn text(&self, name: Name) -> &str {
        &self.names.texts[name.index()]
    }

    pub fn zone(&mut self, text: &str) -> Zone {
        let name = self.name(text);
        let index = self.names.zones.iter().position(|zone| zone.name == name).unwrap_or_else(|| {
            let region = self.name(machines::region_of(text));
            self.names.zones.push(ZoneFacts { name, region, unreachable_until: Time::from_millis(i64::MIN) });
            self.names.zones.len() - 1
        });
        Zone(index as u32)
    }

    /// Every zone that has been named so far.
    pub fn zones(&self) -> impl Iterator<Item = Zone> + use<P> {
        (0..self.names.zones.len() as u32).map(Zone)
    }

    pub fn zone_name(&self, zone: Zone) -> &str {
        self.text(self.names.zone(zone).name)
    }

    pub fn region(&self, zone: Zone) -> Name {
        self.names.zone(zone).region
    }

    /// A type that is not built in uses no quota until [`World::define_machine_type`] describes it.
    pub fn machine_type(&mut self, text: &str) -> MachineType {
        let name = self.name(text);
        let types = &mut self.names.machine_types;
        let index = types.iter().position(|facts| facts.name == name).unwrap_or_else(|| {
            types.push(MachineFacts {
                name,
                hardware: machines::machine(text),
                family: machines::family(text),
            });
            types.len() - 1
        });
        MachineType(index as u32)
    }

    /// Describes a machine type before its first VM is made. A known type keeps its hardware.
    pub fn define_machine_type(&mut self, text: &str, hardware: Machine) -> MachineType {
        let machine_type = self.machine_type(text);
        self.names.machine_types[machine_type.index()].hardware.get_or_insert(hardware);
        machine_type
    }

    pub fn machine_type_name(&self, machine_type: MachineType) -> &str {
        self.names.machine_type_name(machine_type)
    }

    pub fn hardware(&self, machine_type: MachineType) -> Option<Machine> {
        self.names.machine(machine_type).hardware
    }
}
