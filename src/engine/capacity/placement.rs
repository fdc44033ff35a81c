//! Placement groups, which keep instances close together, and the collection of what they and requests leave behind.

use std::collections::BTreeMap;

use super::demand::Demand;
use super::offering::Offering;
use crate::engine::Engine;
use crate::engine::fleet::{LocationId, PoolId, RequestId};
use crate::engine::timers::Timer;
use crate::provider::{CapacityClass, ProviderId};
use crate::time::Span;

/// Lets the instances of one job go before a single collection follows them all.
const COLLECTION_DELAY: Span = Span::from_secs(1);

/// The groups that hold an instance or are about to. An empty one is never used again.
#[derive(Debug, Default)]
pub(in crate::engine) struct Placements(BTreeMap<RequestId, Group>);

#[derive(Debug)]
struct Group {
    pool: PoolId,
    location: LocationId,
    members: u32,
    shareable: bool,
}

/// A provider's garbage collection.
#[derive(Debug, Default)]
pub(in crate::engine) struct Collection {
    state: State,
    failures: u32,
}

#[derive(Debug, Default, PartialEq)]
enum State {
    #[default]
    Done,
    Scheduled,
    Running {
        again: bool,
    },
}

impl Placements {
    pub fn join(
        &mut self,
        id: RequestId,
        pool: PoolId,
        location: LocationId,
        class: &CapacityClass,
        count: u32,
    ) {
        self.0
            .entry(id)
            .or_insert(Group { pool, location, members: 0, shareable: !class.own_group })
            .members += count;
    }

    pub fn sizes(&self) -> BTreeMap<RequestId, u32> {
        self.0.iter().map(|(id, group)| (*id, group.members)).collect()
    }
}

impl Engine {
    /// Picks a group with room for `count` more instances, and holds that room.
    pub(super) fn choose_placement(
        &mut self,
        demand: &Demand,
        offering: &Offering,
        count: u32,
    ) -> Option<RequestId> {
        let per_pool = self.pools[demand.pool].config.placement?.per_pool;
        let limit = offering.placement_limit.filter(|_| per_pool || demand.atomic)?;
        let has_room = |id: &RequestId| {
            self.placements.0.get(id).is_some_and(|group| {
                let is_alike = (group.pool, group.location) == (demand.pool, offering.location);
                group.shareable && is_alike && group.members + count <= limit
            })
        };
        let siblings = self.job_of(demand).into_iter().flat_map(|job| self.jobs.nodes_of(job));
        let of_job = siblings.filter_map(|id| self.live_instance(id)?.fact.placement);
        let of_pool = self.placements.0.keys().copied().filter(|_| per_pool);
        let found = of_job.chain(of_pool).find(has_room).filter(|_| !offering.class.own_group);
        let id = found.unwrap_or_else(|| self.next_request_id());
        self.placements.join(id, demand.pool, offering.location, offering.class, count);
        Some(id)
    }

    /// Instances, or a request for them, have left the group.
    pub(in crate::engine) fn leave_placement(&mut self, placement: Option<RequestId>, count: u32) {
        let Some((id, group)) = placement.and_then(|id| Some((id, self.placements.0.get_mut(&id)?))) else {
            return;
        };
        group.members -= count;
        if group.members == 0 {
            let provider = self.fleet.provider_of(group.location);
            self.placements.0.remove(&id);
            self.schedule_collection(provider);
        }
    }

    pub(in crate::engine) fn schedule_collection(&mut self, provider: ProviderId) {
        let collection = &mut self.providers[provider].collection;
        match collection.state {
            State::Done => {
                collection.state = State::Scheduled;
                let delay = COLLECTION_DELAY * (1 << collection.failures.min(9));
                self.set_timer(self.now + delay, Timer::Collection(provider));
            }
            State::Scheduled => {}
            State::Running { .. } => collection.state = State::Running { again: true },
        }
    }

    pub(in crate::engine) fn collect_garbage(&mut self, provider: ProviderId) {
        // The end of a pause and an inventory each schedule another.
        if self.paused_since.is_some() || !self.providers[provider].has_inventory {
            self.providers[provider].collection.state = State::Done;
            return;
        }
        self.providers[provider].collection.state = State::Running { again: false };
        let keep = self.requests.keys().chain(self.placements.0.keys()).copied().collect();
        let before = self.next_request_id();
        self.out.collect_garbage(provider, before, keep);
    }

    pub(in crate::engine) fn complete_collection(&mut self, provider: ProviderId, clean: bool) {
        let collection = &mut self.providers[provider].collection;
        let again = std::mem::take(&mut collection.state) == State::Running { again: true };
        collection.failures = if clean { 0 } else { collection.failures + 1 };
        if again || !clean {
            self.schedule_collection(provider);
        }
    }
}
