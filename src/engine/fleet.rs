//! Names to integers and back. An id never changes its meaning, not even when the policy does.

use crate::names::{bare_name, split_node, without_domain};
use crate::provider::{ProviderId, Stock};

/// Nodes beyond a pool's size can still be named, up to this index, so that they can be retired.
const MAX_INDEX: u32 = 65_535;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub u16);

/// A place in which a job's nodes can work together, such as a zone, at one provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LocationId(pub u16);

/// One stock of the policy, in one location.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StockId(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u32);

/// What instances are made from, such as a template, by its bare name. A rollout moves nodes to a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RevisionId(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MachineTypeId(u16);

/// Stands for the text of someone else's drain, which the driver keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainReasonId(pub u32);

/// Numbers requests and placement groups. It grows with time, so a restart never repeats one.
pub type RequestId = u64;

#[derive(Debug, Default)]
pub struct Fleet {
    cluster: String,
    pools: Vec<(String, Vec<Option<NodeId>>)>,
    nodes: Vec<(PoolId, u32)>,
    locations: Vec<(ProviderId, String)>,
    machine_types: Vec<String>,
    revisions: Vec<String>,
    stocks: Vec<(Stock, LocationId)>,
}

fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> u16 {
    let index = items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    });
    index as u16
}

impl Fleet {
    pub(super) fn new(cluster: &str) -> Fleet {
        Fleet { cluster: cluster.to_owned(), ..Fleet::default() }
    }

    pub(super) fn add_pool(&mut self, name: &str) -> PoolId {
        self.pool(name).unwrap_or_else(|| {
            self.pools.push((name.to_owned(), Vec::new()));
            PoolId(self.pools.len() as u16 - 1)
        })
    }

    pub(super) fn add_node(&mut self, pool: PoolId, index: u32) -> NodeId {
        let slots = &mut self.pools[usize::from(pool.0)].1;
        slots.resize(slots.len().max(index as usize + 1), None);
        *slots[index as usize].get_or_insert_with(|| {
            self.nodes.push((pool, index));
            NodeId(self.nodes.len() as u32 - 1)
        })
    }

    pub(super) fn add_location(&mut self, provider: ProviderId, name: &str) -> LocationId {
        let known = self.locations.iter().position(|known| known.0 == provider && known.1 == name);
        LocationId(
            known.map_or_else(|| intern(&mut self.locations, (provider, name.to_owned())), |at| at as u16),
        )
    }

    pub(super) fn add_machine_type(&mut self, name: &str) -> MachineTypeId {
        let known = self.machine_types.iter().position(|known| known == name).map(|index| index as u16);
        MachineTypeId(known.unwrap_or_else(|| intern(&mut self.machine_types, name.to_owned())))
    }

    pub fn machine_type_name(&self, machine_type: MachineTypeId) -> &str {
        &self.machine_types[usize::from(machine_type.0)]
    }

    pub(super) fn add_revision(&mut self, path: &str) -> RevisionId {
        self.revision(path)
            .unwrap_or_else(|| RevisionId(intern(&mut self.revisions, bare_name(path).to_owned())))
    }

    pub fn revision(&self, path: &str) -> Option<RevisionId> {
        self.revisions.iter().position(|known| known == bare_name(path)).map(|index| RevisionId(index as u16))
    }

    pub fn revisions(&self) -> impl Iterator<Item = &str> {
        self.revisions.iter().map(String::as_str)
    }

    pub fn revision_name(&self, revision: RevisionId) -> &str {
        &self.revisions[usize::from(revision.0)]
    }

    pub(super) fn add_stock(&mut self, stock: Stock, location: LocationId) -> StockId {
        StockId(intern(&mut self.stocks, (stock, location)))
    }

    /// The pool and index that a name stands for. A domain after the host name is ignored.
    pub(super) fn parse(&self, name: &str) -> Option<(PoolId, u32)> {
        let (pool, index) = split_node(&self.cluster, without_domain(name))?;
        Some((self.pool(pool).filter(|_| index <= MAX_INDEX)?, index))
    }

    pub fn node(&self, name: &str) -> Option<NodeId> {
        let (pool, index) = self.parse(name)?;
        *self.pools[usize::from(pool.0)].1.get(index as usize)?
    }

    pub fn pool(&self, name: &str) -> Option<PoolId> {
        self.pools.iter().position(|(known, _)| known == name).map(|index| PoolId(index as u16))
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn location_count(&self) -> usize {
        self.locations.len()
    }

    /// A pool's nodes, by index.
    pub fn nodes_of(&self, pool: PoolId) -> impl Iterator<Item = NodeId> + '_ {
        self.pools[usize::from(pool.0)].1.iter().flatten().copied()
    }

    /// A node's pool, and its index there.
    pub fn place_of(&self, node: NodeId) -> (PoolId, u32) {
        self.nodes[node.0 as usize]
    }

    pub fn node_name(&self, node: NodeId) -> String {
        let (pool, index) = self.place_of(node);
        crate::names::join_node(&self.cluster, self.pool_name(pool), index)
    }

    pub fn pool_name(&self, pool: PoolId) -> &str {
        &self.pools[usize::from(pool.0)].0
    }

    pub fn location_name(&self, location: LocationId) -> &str {
        &self.locations[usize::from(location.0)].1
    }

    pub fn provider_of(&self, location: LocationId) -> ProviderId {
        self.locations[usize::from(location.0)].0
    }

    pub fn stock(&self, id: StockId) -> (&Stock, LocationId) {
        let (stock, location) = &self.stocks[usize::from(id.0)];
        (stock, *location)
    }
}

/// Lets a `Vec` be indexed by an id.
macro_rules! index_by {
    ($id:ty, $item:ty) => {
        impl std::ops::Index<$id> for Vec<$item> {
            type Output = $item;
            fn index(&self, id: $id) -> &$item {
                &self.as_slice()[id.0 as usize]
            }
        }
        impl std::ops::IndexMut<$id> for Vec<$item> {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.as_mut_slice()[id.0 as usize]
            }
        }
    };
}
pub(crate) use index_by;
