//! What the engine has been told of each VM. An exemption from the audit lasts only while this justifies it.

use std::collections::BTreeMap;

use crate::engine::{Event, InstanceFact, NodeId, OpenRequest, RequestId};
use crate::provider::VmStatus;
use crate::time::Time;

#[derive(Default)]
pub(super) struct Told {
    /// The latest observation of each VM that the engine has not heard the end of, by id.
    instances: BTreeMap<u64, (Time, InstanceFact)>,
    /// When each request of an earlier run was sent, by the clock as it is now.
    inherited: BTreeMap<RequestId, Time>,
}

impl Told {
    pub fn see(&mut self, now: Time, event: &Event<'_>) {
        match event {
            Event::Inventory { instances, open, .. } => {
                self.add(now, instances);
                self.inherited.extend(open.iter().map(|request| (request.id, request.sent_at.min(now))));
            }
            Event::Listing { as_of, instances, .. } => self.add(*as_of, instances),
            // The answer does not say when it was read, so it replaces nothing.
            Event::Created { instances, .. } => self.add(Time::LONG_AGO, instances),
            Event::Inspected { as_of, found: Some(fact), .. } => self.add(*as_of, &[*fact]),
            Event::Inspected { target, found: None, .. } | Event::Deleted { target, failure: None } => {
                self.instances.remove(&target.id);
            }
            _ => {}
        }
    }

    fn add(&mut self, as_of: Time, facts: &[InstanceFact]) {
        for fact in facts {
            let known = self.instances.entry(fact.id).or_insert((as_of, *fact));
            if known.0 <= as_of {
                *known = (as_of, *fact);
            } else if as_of == Time::LONG_AGO {
                known.1.maintenance = known.1.maintenance.or(fact.maintenance);
            }
        }
    }

    fn of(&self, id: NodeId) -> impl Iterator<Item = &InstanceFact> {
        self.instances.values().map(|(_, fact)| fact).filter(move |fact| fact.node == id)
    }

    /// A request seems younger than it is after the clock has been set back.
    pub fn waiting_since(&self, request: &OpenRequest) -> Time {
        self.inherited.get(&request.id).map_or(request.sent_at, |at| request.sent_at.max(*at))
    }

    /// Two VMs with the node's name bear our labels, and nothing tells which is the real one.
    pub fn has_rivals(&self, id: NodeId) -> bool {
        self.of(id).count() > 1
    }

    /// For all that the engine has heard, maintenance is coming for the node's host, or has begun.
    pub fn is_threatened(&self, id: NodeId) -> bool {
        self.of(id).any(|fact| fact.maintenance.is_some() || fact.status == VmStatus::Stopped)
    }
}
