//! A second VM for one node, in another zone. The one that Slurm talks to stays.

use super::event::{NodeAddress, Power, VmFact};
use super::fleet::{NodeId, ZoneId};
use super::node::Phase;
use super::record::{Note, StopReason, What};
use super::vm::delete_pause;
use super::{Engine, Timer};
use crate::cloud::VmStatus;
use crate::time::Time;

#[derive(Debug)]
pub(super) struct Duplicate {
    fact: VmFact,
    state: State,
    failures: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Undecided,
    /// To be judged again, on a listing begun after this.
    Doubted(Time),
    DeleteAt(Time),
    Deleting,
}

impl Engine {
    pub(super) fn add_duplicate(&mut self, fact: VmFact) {
        let key = (fact.node, fact.zone);
        let known =
            self.duplicates.entry(key).or_insert(Duplicate { fact, state: State::Undecided, failures: 0 });
        // It may be judged again after a pause.
        if known.fact.id == fact.id {
            known.fact = VmFact { address: fact.address.or(known.fact.address), ..fact };
        }
        self.out.read_slurm = true;
    }

    fn duplicates_of(&self, id: NodeId) -> impl Iterator<Item = &Duplicate> {
        self.duplicates.range((id, ZoneId(0))..=(id, ZoneId(u16::MAX))).map(|(_, duplicate)| duplicate)
    }

    pub(super) fn has_duplicate(&self, id: NodeId) -> bool {
        !self.duplicates.is_empty() && self.duplicates_of(id).next().is_some()
    }

    pub(super) fn has_undecided_duplicate(&self, id: NodeId) -> bool {
        !self.duplicates.is_empty() && self.duplicates_of(id).any(|other| other.state == State::Undecided)
    }

    /// Slurm has `found` for the node.
    pub(super) fn choose_between_duplicates(&mut self, id: NodeId, found: NodeAddress) {
        if !self.has_duplicate(id) || !self.reading_is_fresh {
            return;
        }
        let address = if let NodeAddress::Ip(address) = found { Some(address) } else { None };
        let undecided: Vec<VmFact> = self
            .duplicates_of(id)
            .filter(|other| other.state == State::Undecided)
            .map(|other| other.fact)
            .collect();
        for mut loser in undecided {
            self.duplicates.remove(&(id, loser.zone));
            let node = &self.nodes[id];
            let tracked = node.vm.as_ref().map(|vm| (vm.fact, vm.phase));
            // A listing may leave an address out.
            let not_the_other =
                tracked.is_some_and(|(fact, _)| fact.address.is_some() && fact.address != address);
            let its_address = if loser.address.is_some() { loser.address == address } else { not_the_other };
            let in_use = node.view.power == Power::On && address.is_some() && its_address;
            self.touch(id);
            match tracked {
                None if self.nodes[id].attempt.is_none() => {
                    self.attach(loser, false);
                    self.note(id, Note::Adopted, "its other VM has gone");
                    continue;
                }
                // Forgetting it would let the node get a third.
                None | Some((_, Phase::Deleting(_))) => {
                    let waiting = Duplicate { fact: loser, state: State::Doubted(self.now), failures: 0 };
                    self.duplicates.insert((id, loser.zone), waiting);
                    continue;
                }
                Some((tracked, phase))
                    if loser.status != VmStatus::Stopped && (in_use || phase == Phase::Stopped) =>
                {
                    self.detach(id);
                    self.attach(loser, false);
                    loser = tracked;
                }
                Some((tracked, _)) => self.out.addresses.push((id, tracked.address)),
            }
            self.record(id, What::Delete(StopReason::Duplicate));
            let doomed = Duplicate { fact: loser, state: State::DeleteAt(self.now), failures: 0 };
            self.duplicates.insert((id, loser.zone), doomed);
        }
    }

    /// During a pause Slurm may have come to use the VM that had lost.
    pub(super) fn doubt_duplicates(&mut self) {
        let unsent =
            |other: &&mut Duplicate| matches!(other.state, State::DeleteAt(_)) && other.failures == 0;
        self.duplicates.values_mut().filter(unsent).for_each(|other| other.state = State::Doubted(self.now));
    }

    pub(super) fn reopen_doubts(&mut self, listed_at: Time) {
        for other in self.duplicates.values_mut() {
            if matches!(other.state, State::Doubted(since) if since <= listed_at) {
                (other.state, self.out.read_slurm) = (State::Undecided, true);
            }
        }
    }

    pub(super) fn review_duplicates(&mut self) {
        for duplicate in self.duplicates.values_mut() {
            match duplicate.state {
                State::Undecided => {
                    self.out.details.push(duplicate.fact.node);
                    self.out.read_slurm = true;
                }
                State::DeleteAt(at) if at <= self.now && self.paused_since.is_none() => {
                    duplicate.state = State::Deleting;
                    self.out.deletes.push(duplicate.fact.target());
                }
                State::Doubted(_) | State::DeleteAt(_) | State::Deleting => {}
            }
        }
    }

    /// Returns whether the answer was about a duplicate.
    pub(super) fn take_duplicate_deletion(&mut self, id: NodeId, zone: ZoneId, gone: bool) -> bool {
        let Some(duplicate) = self.duplicates.get_mut(&(id, zone)) else { return false };
        if gone {
            let node = &mut self.nodes[id];
            (node.last_vm, node.listing_floor) = (duplicate.fact.id, self.now);
            self.duplicates.remove(&(id, zone));
            self.record(id, What::Deleted);
            // It may have been the last VM of a group or a placement policy.
            self.schedule_sweep();
            self.touch(id);
        } else {
            let at = self.now + delete_pause(duplicate.failures);
            (duplicate.state, duplicate.failures) = (State::DeleteAt(at), duplicate.failures + 1);
            self.set_timer(at, Timer::Duplicates);
        }
        true
    }
}
