//! Chooses the node for the trial's job: one that no job holds, and if possible one that has no VM yet.

use std::collections::HashMap;

use crate::control::{self, NodeStatus, Request, Role, Status};
use crate::engine::NodeState;
use crate::names::without_domain;
use crate::policy::{Policy, Pool};
use crate::slurm::{Base, Client, NodeRow, hostlist};

/// With any of these flags, Slurm would not start the job on a node at once.
const CLOSED: [&str; 9] = [
    "drain",
    "fail",
    "maintenance",
    "reserved",
    "planned",
    "completing",
    "power_down",
    "powering_down",
    "reboot_requested",
];

pub(super) struct Target {
    /// Its name in Slurm.
    pub node: String,
    pub partition: String,
    /// The job makes the service create its VM.
    pub fresh: bool,
}

/// Why no job can be tried.
pub(super) struct Obstacle {
    pub cause: String,
    pub cure: &'static str,
    /// The pool cannot run users' jobs either, and no other check says so.
    pub is_fault: bool,
}

impl Obstacle {
    fn new(cause: impl Into<String>, cure: &'static str) -> Obstacle {
        Obstacle { cause: cause.into(), cure, is_fault: false }
    }
}

impl Target {
    pub async fn find(policy: &Policy, pool: &Pool) -> Result<Target, Obstacle> {
        let nodes = nodes_of(policy, pool)?;
        let rows = Client::new(policy).nodes().await.map_err(|error| {
            Obstacle::new(format!("Slurm cannot be read ({error})"), "run this again when slurmctld is up")
        })?;
        let mut listed: HashMap<String, (String, &NodeRow)> = HashMap::new();
        for row in &rows {
            let _ = hostlist::for_each(&row.nodes, |name| {
                listed.insert(without_domain(name).to_owned(), (name.to_owned(), row));
            });
        }
        let nodes: Vec<_> = nodes.iter().filter_map(|node| Some((node, listed.get(&node.name)?))).collect();
        let has_pool = |at: &usize| policy.pools[*at].name == pool.name;
        let partitions = policy.partitions.iter().filter(|partition| partition.pools.iter().any(has_pool));
        let Some(partition) =
            partitions.min_by_key(|partition| !partition.default).filter(|_| !nodes.is_empty())
        else {
            let cure = "give the pool nodes and a partition, and run `sudo ebbtide slurm-conf --apply`";
            return Err(Obstacle::new("Slurm has no node of the pool in a partition", cure));
        };
        // Slurm hands out a pool's first nodes first, so the last is the least likely to be wanted.
        let ranked = nodes.iter().rev().filter_map(|(node, (name, row))| Some((rank(node, row)?, name)));
        if let Some((rank, name)) = ranked.min_by_key(|(rank, _)| *rank) {
            return Ok(Target { node: name.clone(), partition: partition.name.clone(), fresh: rank == 0 });
        }
        let mut rows = nodes.iter().map(|(_, (name, row))| (name, row));
        let is_closed = |row: &NodeRow| row.state.base() == Base::Down || row.state.has("drain");
        Err(match rows.clone().all(|(_, row)| is_closed(row)).then(|| rows.next()).flatten() {
            Some((name, row)) => Obstacle {
                cause: format!("every node of the pool is down or drained ({name}: {})", row.reason),
                cure: "fix what `sinfo -R` names, and resume a node",
                is_fault: true,
            },
            None => Obstacle::new("no node of the pool is free", "run this again when one is"),
        })
    }
}

/// The pool's nodes, if the service would start one.
fn nodes_of(policy: &Policy, pool: &Pool) -> Result<Vec<NodeStatus>, Obstacle> {
    let later = "run this again once the service is running; in a migration, after the cut-over";
    let status: Status = control::ask(&policy.state_dir, &Request::Status)
        .map_err(|_| Obstacle::new("the service is not running", later))?;
    let found = status.pools.iter().find(|found| found.name == pool.name);
    match (status.role, found) {
        (Role::Shadow, _) => Err(Obstacle::new("only a shadow of the service is running", later)),
        (Role::Standby, _) => {
            Err(Obstacle::new("the service here is on standby", "run this on the active controller"))
        }
        _ if status.paused => {
            Err(Obstacle::new("the service is paused", "run this again after `ebbtide unpause`"))
        }
        (_, None) => Err(Obstacle::new(
            "the service does not have the pool yet",
            "run `sudo ebbtide slurm-conf --apply`",
        )),
        (_, Some(found)) if found.breaker.is_some() => Err(Obstacle {
            cause: "the pool's breaker is open".into(),
            cure: "fix what `sudo ebbtide status` shows, and run `sudo ebbtide breaker reset` with the pool's name",
            is_fault: true,
        }),
        _ => Ok(status.nodes.into_iter().filter(|node| node.pool == pool.name).collect()),
    }
}

/// A node that is off comes first, then one that is up, then a static one that is starting. `None` is not free.
fn rank(node: &NodeStatus, row: &NodeRow) -> Option<u8> {
    if row.state.base() != Base::Idle
        || CLOSED.iter().any(|flag| row.state.has(flag))
        || node.held_until.is_some()
    {
        return None;
    }
    match node.state {
        NodeState::Off if !node.is_static && row.state.has("powered_down") && !row.state.has("power_up") => {
            Some(0)
        }
        NodeState::Idle => Some(1),
        NodeState::Off | NodeState::Waiting | NodeState::Creating | NodeState::Booting => {
            node.is_static.then_some(2)
        }
        _ => None,
    }
}
