//! Which switch each node has in the topology that `slurm-conf` writes.

use std::collections::BTreeMap;

use crate::control::{self, Request, Status};
use crate::slurm::conf::Plan;
use crate::slurm::topology::{MOVES_NODES_FROM, Tree};
use crate::slurm::{Census, Release, hostlist};

/// A pool's nodes that have no VM share a switch, and so do the nodes of no pool.
pub(super) fn tree(plan: &Plan<'_>, census: &Census<'_>, release: Release) -> Tree {
    // Where the service moves each node, the file holds only the place to which the node returns.
    let is_snapshot = release < MOVES_NODES_FROM;
    let status =
        is_snapshot.then(|| control::ask::<Status>(&plan.policy.state_dir, &Request::Status).ok()).flatten();
    let known = status.into_iter().flat_map(|status| status.nodes);
    let blocks: BTreeMap<String, String> = known.filter_map(|node| Some((node.name, node.block?))).collect();
    let mut nodes: Vec<(String, String)> =
        census.foreign().map(|name| (name.clone(), String::new())).collect();
    for (at, pool) in plan.policy.pools.iter().enumerate() {
        for name in hostlist::expand(&plan.nodes_of([at].into_iter())).unwrap_or_default() {
            let path = format!("{}/{}", pool.name, blocks.get(&name).map_or("", String::as_str));
            nodes.push((name, path));
        }
    }
    Tree::new(&nodes)
}
