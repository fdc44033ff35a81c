//! Sets a policy against the nodes and jobs that Slurm has, to tell what a new configuration may change or drop.
//!
//! Slurm kills the jobs of a node that leaves its configuration, or whose CPUs or GPUs change there.

use std::collections::{BTreeMap, BTreeSet};

use super::declared::{Change, Declared, NodeLine, NodeLines};
use super::jobs::Naming;
use super::site::Site;
use super::{Base, Survey, Version, hostlist};
use crate::names::split_node;
use crate::policy::Policy;

/// Settings that `scontrol reconfigure` does not pick up before 23.11, besides the nodes' lines.
const RESTART_KEYS: [&str; 2] = ["TopologyPlugin=", "GresTypes="];

#[derive(Debug, thiserror::Error)]
pub enum Unsafe {
    #[error("the policy drops {0}, and slurmctld cannot say whether it runs a job; start slurmctld first")]
    Unreadable(String),
    #[error(
        "{0} is up, and its pool has left the policy; put the pool back with counts of 0 until its nodes are off"
    )]
    PoolInUse(String),
    #[error(
        "job {1} names {0}, whose pool has left the policy, and Slurm would fail it; \
         put the pool back with counts of 0 until that job has ended or names other nodes"
    )]
    PoolNamed(String, u32),
}

/// What a node is being used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Use {
    Off,
    PoweringDown,
    /// Up or booting, with no job.
    Idle,
    Busy,
}

/// What the service knows of the VMs.
#[derive(Default)]
pub struct Vms {
    /// Nodes that have no VM and want none.
    pub without: BTreeSet<String>,
    /// Nodes whose VM has the policy's machine type, threads and cores.
    pub current: BTreeSet<String>,
}

/// How far the configuration can follow the policy now.
#[derive(Default)]
pub struct Transition {
    /// Per pool, how many nodes to declare: its size, or more while surplus nodes are still up.
    pub sizes: Vec<u32>,
    pub surplus: Vec<String>,
    /// The jobs that name some of those.
    pub naming_jobs: BTreeSet<u32>,
    /// Nodes that keep their old line, as the new one would harm a job or be untrue of a VM.
    pub kept: NodeLines,
    /// Those of them that are kept for a requeued job, and that job.
    pub kept_for: BTreeMap<String, u32>,
    /// Nodes that change or go, and so must take no job until Slurm has the new file.
    pub exposed: Vec<String>,
}

pub struct Census<'a> {
    policy: &'a Policy,
    /// With each node's CPUs. `None` if slurmctld does not answer.
    listed: Option<BTreeMap<String, (Use, u32)>>,
    /// Once it is known, the nodes that can take no job before Slurm has the new file. No other may change.
    guarded: Option<BTreeSet<String>>,
    /// Nodes that a job names without holding them. Slurm fails that job if one of them leaves the configuration.
    named_by: BTreeMap<String, u32>,
    /// Those of them that a requeued job last had. Slurm never finishes with that job if their cores change.
    left_by: BTreeMap<String, u32>,
    pub has_suspended_job: bool,
}

impl<'a> Census<'a> {
    pub fn new(policy: &'a Policy, survey: Option<&Survey>) -> Census<'a> {
        let listed = survey.map(|survey| {
            let mut nodes = BTreeMap::new();
            for row in &survey.rows {
                let state = &row.state;
                let used = match () {
                    () if state.base() == Base::Busy || state.has("completing") => Use::Busy,
                    () if state.has("powering_up") || state.has("power_up") => Use::Idle,
                    () if state.has("powering_down") => Use::PoweringDown,
                    () if state.has("powered_down") => Use::Off,
                    () => Use::Idle,
                };
                let _ = hostlist::for_each(&row.nodes, |name| {
                    _ = nodes.insert(name.to_owned(), (used, row.size.cpus))
                });
            }
            for job in &survey.jobs {
                let _ = hostlist::for_each(&job.nodes, |name| {
                    nodes.get_mut(name).into_iter().for_each(|node| node.0 = Use::Busy)
                });
            }
            nodes
        });
        let has_suspended_job =
            survey.is_some_and(|survey| survey.jobs.iter().any(|job| job.state == "SUSPENDED"));
        let (mut named_by, mut left_by) = (BTreeMap::new(), BTreeMap::new());
        for Naming { job, required, former } in survey.iter().flat_map(|survey| &survey.named) {
            let _ = hostlist::for_each(required, |name| _ = named_by.insert(name.to_owned(), *job));
            let _ = hostlist::for_each(former, |name| _ = left_by.insert(name.to_owned(), *job));
        }
        named_by.extend(left_by.clone());
        Census { policy, listed, guarded: None, named_by, left_by, has_suspended_job }
    }

    pub fn has_answered(&self) -> bool {
        self.listed.is_some()
    }

    pub fn trust_only(&mut self, guarded: &[String]) {
        self.guarded = Some(guarded.iter().cloned().collect());
    }

    /// A node's pool, by position, and its index there.
    fn place_of(&self, node: &str) -> Option<(usize, u32)> {
        let (pool, index) = split_node(&self.policy.cluster, node)?;
        Some((self.policy.pools.iter().position(|known| known.name == pool)?, index))
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.listed.iter().flat_map(BTreeMap::keys)
    }

    /// Slurm's nodes that are of a pool.
    pub fn ours(&self) -> Vec<String> {
        self.names().filter(|name| self.place_of(name).is_some()).cloned().collect()
    }

    /// Slurm's nodes that are of no pool.
    pub fn foreign(&self) -> impl Iterator<Item = &String> {
        self.names().filter(|name| self.place_of(name).is_none())
    }

    /// `wanted` has each pool's line, as the policy gives it.
    pub fn transition(&self, old: &Declared, wanted: &[NodeLine], vms: &Vms) -> Result<Transition, Unsafe> {
        let sizes = self.policy.pools.iter().map(|pool| pool.size()).collect();
        let mut next = Transition { sizes, ..Transition::default() };
        for (name, line) in &old.nodes {
            let (used, known) = match &self.listed {
                Some(nodes) => match nodes.get(name) {
                    None => (Use::Off, false),
                    Some(_) if self.guarded.as_ref().is_some_and(|all| !all.contains(name)) => {
                        (Use::Busy, true)
                    }
                    Some((used, _)) => (*used, true),
                },
                // No job can be given a node while the controller is down.
                None if vms.without.contains(name) => (Use::PoweringDown, false),
                None => (Use::Busy, false),
            };
            let Some((pool, index)) = self.place_of(name) else {
                match used {
                    Use::Off if let Some(job) = self.named_by.get(name) => {
                        return Err(Unsafe::PoolNamed(name.clone(), *job));
                    }
                    Use::Off => next.exposed.extend(known.then(|| name.clone())),
                    _ if self.has_answered() => return Err(Unsafe::PoolInUse(name.clone())),
                    _ => return Err(Unsafe::Unreadable(name.clone())),
                }
                continue;
            };
            let is_surplus = index >= self.policy.pools[pool].size();
            let may_go = used == Use::Off && !self.named_by.contains_key(name);
            if is_surplus && !may_go {
                next.sizes[pool] = next.sizes[pool].max(index + 1);
                next.surplus.push(name.clone());
                next.naming_jobs.extend(self.named_by.get(name));
            }
            let change = line.change_to(&wanted[pool]);
            let is_safe = match (change, used) {
                (Change::Harmless, _) | (_, Use::Off | Use::PoweringDown) => true,
                (Change::NeedsNoJob, Use::Idle) => vms.current.contains(name),
                (Change::NeedsNoVm, Use::Idle) | (_, Use::Busy) => false,
            };
            let requeued = self.left_by.get(name).filter(|_| !line.has_cores_of(&wanted[pool]));
            next.kept_for.extend(requeued.map(|job| (name.clone(), *job)));
            if !is_safe || requeued.is_some() {
                next.kept.insert(name.clone(), line.clone());
            } else if known && (change != Change::Harmless || (is_surplus && may_go)) {
                next.exposed.push(name.clone());
            }
        }
        Ok(next)
    }

    /// Busy nodes that the running controller has with other CPUs than the `new` file gives, whoever wrote that.
    pub fn endangered(&self, new: &Declared) -> Vec<&String> {
        let differs = |name: &String, cpus: u32| {
            let stated = new.nodes.get(name).and_then(|line| line.get("CPUs")?.parse::<u32>().ok());
            stated.is_some_and(|stated| stated != cpus)
        };
        let nodes = self.listed.iter().flatten();
        nodes
            .filter(|(name, (used, cpus))| *used == Use::Busy && differs(name, *cpus))
            .map(|(name, _)| name)
            .collect()
    }

    /// Whether the site has added or removed nodes of its own since the controller started.
    pub fn lacks_change_of(&self, site: &Site) -> bool {
        let mut declared = BTreeSet::new();
        for (list, settings) in site.nodes.iter().zip(&site.node_settings) {
            // Slurm does not list these.
            if !settings.get("State").is_some_and(|state| state.eq_ignore_ascii_case("FUTURE")) {
                let _ = hostlist::for_each(list, |name| _ = declared.insert(name.to_owned()));
            }
        }
        !declared.iter().filter(|name| self.place_of(name).is_none()).eq(self.foreign())
    }

    /// Whether going from the `old` file to the `new` takes a restart of slurmctld.
    pub fn needs_restart(&self, version: Version, old: &str, new: &str) -> bool {
        let fixed = |line: &&str| RESTART_KEYS.iter().any(|key| line.starts_with(key));
        let (before, nodes) = (Declared::parse(old, "").nodes, Declared::parse(new, "").nodes);
        let is_same = old.lines().filter(fixed).eq(new.lines().filter(fixed))
            && before.keys().eq(nodes.keys())
            && before.values().zip(nodes.values()).all(|(old, new)| old.is_same_hardware(new))
            // The controller may still be without the nodes of an earlier change.
            && self.ours().iter().eq(nodes.keys());
        version < Version(23, 11) && !is_same
    }
}
