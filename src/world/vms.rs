//! The VMs that exist, and reading them. A zone has one VM of a name, and no two VMs share an address.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::Ipv4Addr;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

use super::supply::Claim;
use super::{Cause, MachineType, Maintenance, Name, OperationId, Spec, World, Zone};
use crate::machines::Capacity;
use crate::time::Time;

/// Never reused, and larger for a younger VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VmId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// In the flex-start queue.
    Pending,
    Provisioning,
    Running,
    /// Being deleted.
    Stopping,
    /// Stopped for host maintenance.
    Repairing,
    /// Stopped. It holds its name and address until it is deleted.
    Terminated,
}

/// Where a VM is. Each zone is one cluster, and sub-blocks are numbered within their block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    pub block: u64,
    pub sub_block: u32,
    pub host: u64,
}

/// The facts about a VM that a change carries, as the VM may be gone by the time it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmRef {
    pub id: VmId,
    pub name: Name,
    pub zone: Zone,
    pub machine_type: MachineType,
    pub capacity: Capacity,
    pub reservation: Option<Name>,
    /// Always present once the VM has run.
    pub address: Option<Ipv4Addr>,
}

#[derive(Clone, Debug)]
pub struct Vm<P> {
    pub id: VmId,
    pub name: Name,
    pub zone: Zone,
    pub spec: Spec,
    pub payload: P,
    pub status: Status,
    pub capacity: Capacity,
    /// The reservation that it consumes or consumed.
    pub reservation: Option<Name>,
    pub group: Option<Name>,
    pub address: Option<Ipv4Addr>,
    pub topology: Option<Topology>,
    pub created: Time,
    /// When it last became RUNNING. A reset leaves this alone.
    pub started: Option<Time>,
    /// When it last began to stop.
    pub stopped: Option<Time>,
    /// The end of its run duration, or of the reservation that it is bound to.
    pub expires: Option<Time>,
    pub maintenance: Option<Maintenance>,
    /// Whether the guest has power, and since when.
    pub powered: bool,
    pub powered_on_at: Time,
    pub booted: bool,
    /// The present boot will never finish.
    pub boot_fails: bool,
    pub(super) boots: u32,
    pub(super) billing: bool,
    pub(super) noticed: bool,
    /// Its resize request is still queued, and will take it back.
    pub(super) recalled: bool,
    pub(super) claim: Option<Claim>,
    /// The insert operation, while the VM is PENDING.
    pub(super) waiting_insert: Option<OperationId>,
    pub(super) leaving: Option<(Time, Cause)>,
    pub(super) listed_from: Time,
    pub(super) address_listed_from: Time,
}

impl<P> Vm<P> {
    pub fn reference(&self) -> VmRef {
        let Vm { id, name, zone, capacity, reservation, address, .. } = *self;
        VmRef { id, name, zone, machine_type: self.spec.machine_type, capacity, reservation, address }
    }
}

/// A VM as a listing shows it.
pub struct Listed<'a, P> {
    pub vm: &'a Vm<P>,
    /// Missing while the listing lags.
    pub address: Option<Ipv4Addr>,
}

#[derive(Default)]
pub(super) struct Vms<P> {
    by_id: FxHashMap<VmId, Vm<P>>,
    by_name: FxHashMap<(Zone, Name), VmId>,
    free_addresses: BinaryHeap<Reverse<Ipv4Addr>>,
    addresses_made: u32,
    /// Creations in flight.
    pub provisioning: u32,
}

impl<P> Vms<P> {
    pub fn add(&mut self, vm: Vm<P>) {
        self.by_name.insert((vm.zone, vm.name), vm.id);
        self.by_id.insert(vm.id, vm);
    }

    pub fn remove(&mut self, id: VmId) -> Option<Vm<P>> {
        let vm = self.by_id.remove(&id)?;
        self.by_name.remove(&(vm.zone, vm.name));
        self.free_addresses.extend(vm.address.map(Reverse));
        Some(vm)
    }

    /// The lowest free address, from 127.1.0.1 up, skipping those that end in 0 or 255.
    pub fn take_address(&mut self) -> Ipv4Addr {
        self.free_addresses.pop().map(|free| free.0).unwrap_or_else(|| {
            let index = self.addresses_made;
            self.addresses_made += 1;
            Ipv4Addr::from(u32::from(Ipv4Addr::new(127, 1, 0, 1)) + index / 254 * 256 + index % 254)
        })
    }
}

impl<P> Index<VmId> for Vms<P> {
    type Output = Vm<P>;

    fn index(&self, id: VmId) -> &Vm<P> {
        &self.by_id[&id]
    }
}

impl<P> IndexMut<VmId> for Vms<P> {
    fn index_mut(&mut self, id: VmId) -> &mut Vm<P> {
        self.by_id.get_mut(&id).expect("callers check that the VM exists")
    }
}

impl<P> World<P> {
    pub fn vm(&self, id: VmId) -> Option<&Vm<P>> {
        self.vms.by_id.get(&id)
    }

    /// Reading by name never lags.
    pub fn get(&self, zone: Zone, name: Name) -> Option<&Vm<P>> {
        self.vm(*self.vms.by_name.get(&(zone, name))?)
    }

    pub fn vm_count(&self) -> usize {
        self.vms.by_id.len()
    }

    /// The truth: every VM, oldest first.
    pub fn vms(&self) -> Vec<&Vm<P>> {
        let mut vms: Vec<_> = self.vms.by_id.values().collect();
        vms.sort_unstable_by_key(|vm| vm.id);
        vms
    }
}

impl<P: Clone + Default> World<P> {
    /// What a listing shows, oldest first: nothing of an unreachable zone, and not every young VM.
    pub fn list(&self, now: Time) -> impl Iterator<Item = Listed<'_, P>> {
        let shown =
            self.vms().into_iter().filter(move |vm| now >= vm.listed_from && self.reachable(now, vm.zone));
        shown.map(move |vm| Listed { vm, address: vm.address.filter(|_| now >= vm.address_listed_from) })
    }
}
