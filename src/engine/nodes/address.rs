//! Nodes' addresses in Slurm: an instance's own, or else a placeholder. Readings are compared with them.

use std::net::Ipv4Addr;

use super::observe::BOOT_TIME_ERROR;
use crate::engine::Engine;
use crate::engine::event::{NodeAddress, Power};
use crate::engine::fleet::NodeId;

impl Engine {
    pub(in crate::engine) fn address_of(&self, id: NodeId) -> Option<Ipv4Addr> {
        self.instance(id)?.footprint.address
    }

    /// Whether Slurm, which has `found` for the node, reaches its instance, as far as we can tell.
    pub fn is_reached_at(&self, id: NodeId, found: NodeAddress) -> bool {
        match self.address_of(id) {
            Some(address) => found == NodeAddress::Ip(address) || self.may_be_reached_elsewhere(id, found),
            None => found != NodeAddress::Placeholder,
        }
    }

    /// Whether `found` may be the address of another instance, on which the node really runs.
    fn may_be_reached_elsewhere(&self, id: NodeId, found: NodeAddress) -> bool {
        let node = &self.nodes[id];
        let started_at = self.instance(id).and_then(|instance| instance.fact.started_at);
        let is_too_new =
            node.booted_at().zip(started_at).is_some_and(|(boot, start)| boot + BOOT_TIME_ERROR < start);
        let is_doubtful = node.view.power == Power::On && (matches!(found, NodeAddress::Ip(_)) || is_too_new);
        self.is_contested(id) || (is_doubtful && self.has_unread_provider())
    }

    /// Slurm has `found` for the node. A restart, a reconfiguration or an edit may have changed what we set.
    pub(in crate::engine) fn correct_address(&mut self, id: NodeId, found: NodeAddress) {
        let (node, wanted) = (&self.nodes[id], self.address_of(id));
        // A node may be running on an instance that we have not seen, or whose address we have not.
        let unseen = node.view.power == Power::On
            || node.view.started_job
            || node.stage.live_instance().is_some()
            || self.has_unread_provider();
        // Another node's slurmd would answer for this one, so Slurm would never miss the instance, and send jobs there.
        let reused =
            matches!(found, NodeAddress::Ip(address) if self.instances.by_address.contains_key(&address));
        let wrong = match wanted {
            Some(address) => found != NodeAddress::Ip(address) && !self.may_be_reached_elsewhere(id, found),
            None => found != NodeAddress::Placeholder && (!unseen || reused),
        };
        if wrong && node.view.power != Power::Unknown {
            self.out.addresses.push((id, wanted));
        }
    }
}
