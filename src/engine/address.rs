//! Nodes' addresses in Slurm: a VM's own, or else a placeholder. Readings are compared with them.

use std::net::Ipv4Addr;

use super::Engine;
use super::action::Action;
use super::event::{NodeAddress, Power};
use super::fleet::NodeId;

impl Engine {
    pub(super) fn give_address(&mut self, id: NodeId, address: Ipv4Addr) {
        self.take_address(id, false);
        // The cloud hands an address on only when its holder has gone, though we may not have heard.
        if let Some(holder) = self.address_holders.get(&address).copied() {
            self.take_address(holder, true);
            let target = self.vm_mut(holder).fact.target();
            self.out.others.push(Action::Inspect(target));
        }
        self.address_holders.insert(address, id);
        self.vm_mut(id).fact.address = Some(address);
        if !self.has_duplicate(id) {
            self.out.addresses.push((id, Some(address)));
        }
    }

    pub(super) fn take_address(&mut self, id: NodeId, tell_slurm: bool) {
        if let Some(address) = self.vm_mut(id).fact.address.take() {
            self.address_holders.remove(&address);
            if tell_slurm {
                self.out.addresses.push((id, None));
            }
        }
    }

    /// Whether Slurm, which has `found` for the node, reaches its VM, as far as we can tell.
    pub fn is_reached_at(&self, id: NodeId, found: NodeAddress) -> bool {
        match self.nodes[id].vm.as_ref().and_then(|vm| vm.fact.address) {
            Some(address) => found == NodeAddress::Ip(address) || self.has_duplicate(id),
            None => found != NodeAddress::Placeholder,
        }
    }

    /// Slurm has `found` for the node. A restart, a reconfiguration or an edit may have changed what we set.
    pub(super) fn correct_address(&mut self, id: NodeId, found: NodeAddress) {
        let node = &self.nodes[id];
        let wanted = node.vm.as_ref().and_then(|vm| vm.fact.address);
        // A node may be running on a VM that we have not seen, or whose address we have not.
        let unseen = node.view.power == Power::On || node.view.started_job || node.live_vm().is_some();
        // Another node's slurmd would answer for this one, so Slurm would never miss its VM, and would send jobs there.
        let reused = matches!(found, NodeAddress::Ip(address) if self.address_holders.contains_key(&address));
        let wrong = match wanted {
            Some(address) => found != NodeAddress::Ip(address),
            None => found != NodeAddress::Placeholder && (!unseen || reused),
        };
        if wrong && node.view.power != Power::Unknown && !self.has_duplicate(id) {
            self.out.addresses.push((id, wanted));
        }
    }
}
