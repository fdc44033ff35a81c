//! Sets the nodes of a policy against those that Slurm has, to tell what a new configuration may drop.

use std::collections::BTreeSet;

use super::{Base, NodeRow, Version, hostlist};
use crate::names::split_node;
use crate::policy::Policy;

/// Settings that `scontrol reconfigure` does not pick up before 23.11.
const RESTART_KEYS: [&str; 3] = ["NodeName=", "TopologyPlugin=", "GresTypes="];

#[derive(Debug, thiserror::Error)]
pub enum Unsafe {
    #[error("the policy drops {0}, and slurmctld cannot say whether it runs a job; start slurmctld first")]
    Unreadable(String),
    #[error(
        "{0} is up, and its pool has left the policy; put the pool back with counts of 0 until its nodes are off"
    )]
    PoolInUse(String),
}

pub struct Census<'a> {
    policy: &'a Policy,
    /// `None` if slurmctld does not answer.
    listed: Option<BTreeSet<String>>,
    off: BTreeSet<String>,
}

fn names<'a>(lists: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    lists.flat_map(|list| hostlist::expand(list).unwrap_or_default()).collect()
}

/// The nodes that an include file declares.
fn declared(text: &str) -> BTreeSet<String> {
    names(text.lines().filter_map(|line| line.strip_prefix("NodeName=")?.split(' ').next()))
}

impl<'a> Census<'a> {
    pub fn new(policy: &'a Policy, reading: Option<&[NodeRow]>) -> Census<'a> {
        let is_off = |row: &&NodeRow| {
            row.state.has("powered_down") && row.state.base() != Base::Busy && !row.state.has("powering_up")
        };
        let off = names(reading.into_iter().flatten().filter(is_off).map(|row| row.nodes.as_str()));
        Census { policy, listed: reading.map(|rows| names(rows.iter().map(|row| row.nodes.as_str()))), off }
    }

    pub fn has_answered(&self) -> bool {
        self.listed.is_some()
    }

    /// A node's pool, by position, and its index there.
    fn place_of(&self, node: &str) -> Option<(usize, u32)> {
        let (pool, index) = split_node(&self.policy.cluster, node)?;
        Some((self.policy.pools.iter().position(|known| known.name == pool)?, index))
    }

    /// Slurm's nodes that are of no pool.
    pub fn foreign(&self) -> impl Iterator<Item = &String> {
        self.listed.iter().flatten().filter(|name| self.place_of(name).is_none())
    }

    /// Pool sizes that drop no node of the `old` file which is still up, and the nodes kept that way.
    ///
    /// Slurm kills the jobs of a node that leaves its configuration.
    pub fn safe_sizes(&self, old: &str) -> Result<(Vec<u32>, Vec<String>), Unsafe> {
        let mut sizes: Vec<u32> = self.policy.pools.iter().map(|pool| pool.size()).collect();
        let mut kept = Vec::new();
        let may_be_up = |name: &String| {
            !self.off.contains(name) && self.listed.as_ref().is_none_or(|all| all.contains(name))
        };
        for name in declared(old).into_iter().filter(may_be_up) {
            match self.place_of(&name) {
                Some((pool, index)) if index >= self.policy.pools[pool].size() => {
                    sizes[pool] = sizes[pool].max(index + 1);
                    kept.push(name);
                }
                Some(_) => {}
                None if self.has_answered() => return Err(Unsafe::PoolInUse(name)),
                None => return Err(Unsafe::Unreadable(name)),
            }
        }
        Ok((sizes, kept))
    }

    /// Whether going from the `old` file to the `new` takes a restart of slurmctld.
    pub fn needs_restart(&self, version: Version, old: &str, new: &str) -> bool {
        let fixed = |line: &&str| RESTART_KEYS.iter().any(|key| line.starts_with(key));
        // The controller may still be without the nodes of an earlier change.
        let ours = self.listed.iter().flatten().filter(|name| self.place_of(name).is_some());
        version < Version(23, 11)
            && !(old.lines().filter(fixed).eq(new.lines().filter(fixed)) && ours.eq(&declared(new)))
    }
}
