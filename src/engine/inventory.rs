//! Facts from the cloud. A listing can lag, so a VM is taken for gone only when a read by name says so.

use super::Engine;
use super::action::Action;
use super::event::{OpenAttempt, Power, VmFact};
use super::fleet::{NodeId, ZoneId};
use super::node::Phase;
use super::record::Note;
use crate::cloud::VmStatus;
use crate::time::Time;

impl Engine {
    pub(super) fn take_inventory(&mut self, vms: &[VmFact], open: &[OpenAttempt]) {
        self.has_inventory = true;
        for attempt in open {
            self.adopt_attempt(attempt);
        }
        for fact in vms {
            self.sight(*fact, self.now);
        }
        // Slurm's address for a node says which of two VMs is in use, so it must stay as it is for now.
        let duplicates = &self.duplicates;
        self.out.addresses.retain(|(id, _)| !duplicates.keys().any(|(node, _)| node == id));
        self.recalled.clear();
        self.schedule_sweep();
    }

    pub(super) fn take_listing(&mut self, as_of: Time, vms: &[VmFact], unreachable: &[ZoneId]) {
        self.listings += 1;
        for fact in vms {
            self.sight(*fact, as_of);
        }
        self.reopen_doubts(as_of);
        for index in 0..self.nodes.len() {
            let id = NodeId(index as u32);
            let node = &mut self.nodes[id];
            let Some(vm) = &node.vm else {
                if node.view.power == Power::On {
                    node.vmless_since = node.vmless_since.filter(|_| unreachable.is_empty());
                    self.touch(id);
                }
                continue;
            };
            let missing = vm.listed != self.listings && vm.known_since <= as_of && node.attempt.is_none();
            if missing && !matches!(vm.phase, Phase::Deleting(_)) && !unreachable.contains(&vm.fact.zone) {
                self.out.others.push(Action::Inspect(vm.fact.target()));
            } else if vm.orphan_since.is_some() {
                self.touch(id);
            }
        }
    }

    /// A listing begun at `as_of` showed this VM.
    pub(super) fn sight(&mut self, fact: VmFact, as_of: Time) {
        let id = fact.node;
        let node = &mut self.nodes[id];
        let expected = node.attempt.is_some_and(|serial| self.attempts[&serial].open.zone == fact.zone);
        match &mut node.vm {
            Some(vm) if vm.fact.id == fact.id => {
                vm.listed = self.listings;
                self.update(fact);
            }
            _ if fact.id == node.last_vm || as_of < node.listing_floor => {}
            // A name is unique in its zone, so one of the two is out of date; an inspection will tell.
            Some(vm) if vm.fact.zone == fact.zone => {}
            Some(_) => self.add_duplicate(fact),
            // The attempt's end will tell what became of the rest.
            None if expected && fact.status != VmStatus::Running => {}
            None if expected => self.attach(fact, true),
            // Its own VM is on the way, in another zone.
            None if node.attempt.is_some() => {}
            None if self.duplicates.contains_key(&(id, fact.zone)) => {}
            None => {
                self.attach(fact, false);
                let zone = self.fleet.zone_name(fact.zone);
                self.note(id, Note::Adopted, format!("found its {} VM in {zone}", fact.capacity));
            }
        }
    }

    pub(super) fn take_inspection(&mut self, id: NodeId, inspected: u64, found: Option<VmFact>) {
        let Some(vm) = self.nodes[id].vm.as_ref().filter(|vm| vm.fact.id == inspected) else { return };
        match found {
            _ if matches!(vm.phase, Phase::Deleting(_)) => {}
            Some(fact) if fact.id == inspected => self.update(fact),
            _ => {
                self.notice_loss(id);
                self.detach(id);
            }
        }
    }
}
