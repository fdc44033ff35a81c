//! What must hold of the engine's own tables after every step. Each derived count is worked out again here.

use std::collections::{BTreeMap, BTreeSet};

use super::Engine;
use super::fleet::NodeId;
use super::nodes::Stage;

macro_rules! require {
    ($holds:expr, $($text:tt)*) => {
        if !$holds {
            return Err(format!($($text)*));
        }
    };
}

impl Engine {
    /// This looks at the whole fleet, so only tests, fault runs and debug builds call it.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.check_bindings()?;
        self.check_footprints()?;
        self.check_requests()?;
        self.check_claims()
    }

    fn node_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// Every instance is bound to the node of its name or is listed as unbound, and not both.
    fn check_bindings(&self) -> Result<(), String> {
        for (key, instance) in self.instances.iter() {
            let (id, stage) = (instance.fact.node, self.nodes[instance.fact.node].stage);
            let is_bound = stage.instance() == Some(key);
            require!(
                is_bound != self.instances.unbound.contains(&(id, key)),
                "{instance:?} is bound and unbound, or neither"
            );
            require!(
                self.find_instance(instance.fact.location, instance.fact.id) == Some(key),
                "{instance:?} is not found by id"
            );
            let agrees = instance.deletion.is_some() == matches!(stage, Stage::Deleting { .. });
            require!(!is_bound || agrees, "{id:?} is {stage:?}, and its deletion is {:?}", instance.deletion);
        }
        let bound = self.nodes.iter().filter(|node| node.has_instance()).count();
        require!(
            bound + self.instances.unbound.len() == self.instances.iter().count(),
            "an instance that has gone is bound"
        );
        Ok(())
    }

    fn check_footprints(&self) -> Result<(), String> {
        let (mut members, mut addresses, mut expiring, mut notices) = (0, 0, 0, 0);
        let (mut reusable, mut placed) = (BTreeMap::new(), BTreeMap::new());
        for (key, instance) in self.instances.iter() {
            let (id, footprint) = (instance.fact.node, instance.footprint);
            require!(footprint == self.footprint_of(key), "the footprint of {instance:?} is out of date");
            let is_listed = footprint.stock.is_none_or(|stock| self.stocks[stock].members.contains(&id))
                && footprint
                    .address
                    .is_none_or(|address| self.instances.by_address.get(&address) == Some(&key))
                && footprint
                    .expiry_cutoff
                    .is_none_or(|at| self.instances.by_expiry.get(&at).is_some_and(|all| all.contains(&id)))
                && footprint.notice.is_none_or(|notice| self.windows.notices.get(&id) == Some(&notice));
            require!(is_listed, "{footprint:?} of {id:?} is missing from an index");
            members += usize::from(footprint.stock.is_some());
            addresses += usize::from(footprint.address.is_some());
            expiring += usize::from(footprint.expiry_cutoff.is_some());
            notices += usize::from(footprint.notice.is_some());
            if footprint.reusable {
                *reusable.entry((self.nodes[id].pool, instance.fact.location)).or_insert(0) += 1;
            }
            footprint.placement.inspect(|group| *placed.entry(*group).or_insert(0) += 1);
        }
        let indexed = (
            self.stocks.iter().map(|slots| slots.members.len()).sum::<usize>(),
            self.instances.by_address.len(),
            self.instances.by_expiry.values().map(BTreeSet::len).sum::<usize>(),
            self.windows.notices.len(),
        );
        require!(
            indexed == (members, addresses, expiring, notices),
            "an index has stale entries: {indexed:?}"
        );
        let counted: u32 = self.pools.iter().flat_map(|pool| &pool.reusable).sum();
        let agrees = reusable
            .iter()
            .all(|((pool, location), count)| self.pools[*pool].reusable_in(*location) == *count);
        require!(
            agrees && counted == reusable.values().sum::<u32>(),
            "reusable instances are miscounted: {reusable:?}"
        );
        for request in self.requests.values() {
            request
                .placement
                .inspect(|group| *placed.entry(*group).or_insert(0) += request.open.nodes.len() as u32);
        }
        require!(
            placed == self.placements.sizes(),
            "placement groups have {placed:?}, not {:?}",
            self.placements
        );
        Ok(())
    }

    /// Nodes, demands and requests name each other, and the stocks count what they hold.
    fn check_requests(&self) -> Result<(), String> {
        for id in self.node_ids() {
            let node = &self.nodes[id];
            let is_in_request =
                |request| self.requests.get(&request).is_some_and(|one| one.open.nodes.contains(&id));
            require!(node.request.is_none_or(is_in_request), "{id:?} is not in its request");
            let is_in_demand = |demand| self.demands.get(&demand).is_some_and(|one| one.nodes.contains(&id));
            require!(node.demand.is_none_or(is_in_demand), "{id:?} is not in its demand");
        }
        for (id, request) in &self.requests {
            require!(
                request.open.nodes.iter().all(|node| self.nodes[*node].request == Some(*id)),
                "{request:?} has lost a node"
            );
        }
        for demand in self.demands.values() {
            require!(
                demand.request.is_none_or(|id| self.requests.contains_key(&id)),
                "{demand:?} has lost its request"
            );
        }
        for (id, slots) in (0..).map(super::StockId).zip(&self.stocks) {
            let earmarks = self.demands.values().flat_map(|demand| &demand.earmarks);
            let earmarked: u32 = earmarks.filter(|(stock, _)| *stock == id).map(|(_, count)| count).sum();
            let requests = self.requests.values().filter(|request| request.stock == Some(id));
            let in_flight: u32 = requests.map(|request| request.open.nodes.len() as u32).sum();
            require!(
                (slots.earmarked, slots.in_flight) == (earmarked, in_flight),
                "{slots:?} should have {earmarked} and {in_flight}"
            );
        }
        Ok(())
    }

    fn check_claims(&self) -> Result<(), String> {
        let mut claims = BTreeMap::new();
        for claim in self.nodes.iter().filter_map(|node| node.job_claim()) {
            *claims.entry(claim.job).or_insert(0) += 1;
        }
        let counted = self.jobs.waiting.iter().map(|(id, job)| (id, &job.claims));
        require!(counted.eq(&claims), "jobs claim {claims:?}, not {:?}", self.jobs.waiting);
        Ok(())
    }
}
