//! The configuration that Slurm needs for a policy. It only makes text; `slurm-conf --apply` writes it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use super::declared::{NodeLine, NodeLines};
use super::node_line::{gres_of, gres_settings, node_settings};
pub use super::site::Site;
use super::topology::Form;
use super::{Version, hostlist};
use crate::names::join_node;
use crate::policy::{Conf, Policy, Pool};

pub const INCLUDE_FILE: &str = "ebbtide.conf";
pub const GRES_FILE: &str = "ebbtide-gres.conf";
pub const HEADER: &str = "# Written by `ebbtide slurm-conf`. Edit the policy, not this file.";

/// The address of a node without a VM: unique, numeric, and never another machine's.
///
/// Debian's controller freezes for ten seconds on each node name that does not resolve. Only the controller is told
/// this address: before 23.11 a job that outlives a restart of slurmctld finds its nodes by what slurm.conf says.
pub fn placeholder(pool: usize, index: u32) -> Ipv4Addr {
    Ipv4Addr::new(127, 128 + pool as u8, (index >> 8) as u8, index as u8)
}

pub(crate) fn is_placeholder(address: Ipv4Addr) -> bool {
    matches!(address.octets(), [127, 128..=255, ..])
}

pub struct Plan<'a> {
    pub policy: &'a Policy,
    pub version: Version,
    pub hook_dir: &'a Path,
    pub site: &'a Site,
    /// Per pool, how many nodes to declare: its size, or more while surplus nodes are still up.
    pub sizes: Vec<u32>,
    /// Nodes that keep an earlier line, in place of their pool's.
    pub kept: NodeLines,
    /// Where our tree is, if we write one.
    pub topology: Option<Form>,
}

/// The line that the policy gives a pool's nodes. `devices` is the GPUs' path, less the number.
pub fn pool_line(pool: &Pool, site: &Site, devices: &str) -> NodeLine {
    NodeLine { settings: node_settings(pool, site), gres: gres_settings(gres_of(pool, site), devices) }
}

impl Plan<'_> {
    pub(super) fn range(&self, pool: &Pool, first: u32, end: u32) -> String {
        let prefix = format!("{}-{}-", self.policy.cluster, pool.name);
        if end - first == 1 { format!("{prefix}{first}") } else { format!("{prefix}[{first}-{}]", end - 1) }
    }

    /// The hostlist of the declared nodes of these pools.
    pub fn nodes_of(&self, pools: impl Iterator<Item = usize>) -> String {
        let filled = pools.filter(|&at| self.sizes[at] > 0);
        filled.map(|at| self.range(&self.policy.pools[at], 0, self.sizes[at])).collect::<Vec<_>>().join(",")
    }

    pub fn include_file(&self) -> String {
        let mut lines = vec![HEADER.to_owned(), String::new()];
        lines.extend(self.global_lines());
        for (at, pool) in self.policy.pools.iter().enumerate().filter(|(at, _)| self.sizes[*at] > 0) {
            lines.push(String::new());
            let groups = self.node_groups(at, pool_line(pool, self.site, ""));
            lines.extend(groups.iter().map(|(nodes, line)| format!("NodeName={nodes} {}", line.settings)));
        }
        lines.push(String::new());
        lines.extend(self.policy.partitions.iter().map(|partition| self.partition_line(partition)));
        lines.join("\n") + "\n"
    }

    /// A pool's declared nodes as hostlists, each with the line that it gets.
    fn node_groups(&self, at: usize, wanted: NodeLine) -> Vec<(String, NodeLine)> {
        let mut groups: BTreeMap<&NodeLine, Vec<String>> = BTreeMap::new();
        for index in 0..self.sizes[at] {
            let name = join_node(&self.policy.cluster, &self.policy.pools[at].name, index);
            groups.entry(self.kept.get(&name).map_or(&wanted, Arc::as_ref)).or_default().push(name);
        }
        groups.into_iter().map(|(line, names)| (hostlist::compress(names), line.clone())).collect()
    }

    /// Lines for gres.conf, if any pool has GPUs or a tmpdisk. `devices` is the GPUs' path, less the number.
    pub fn gres_file(&self, devices: &str) -> Option<String> {
        let mut text = String::new();
        for (at, pool) in self.policy.pools.iter().enumerate().filter(|(at, _)| self.sizes[*at] > 0) {
            for (nodes, line) in self.node_groups(at, pool_line(pool, self.site, devices)) {
                line.gres.iter().for_each(|settings| _ = writeln!(text, "NodeName={nodes} {settings}"));
            }
        }
        (!text.is_empty()).then(|| format!("{HEADER}\n{text}"))
    }
}

/// Our settings for a line, and then the policy's, which replace any of ours with the same key.
pub(super) fn overridden(ours: &[(&str, String)], overrides: &Conf) -> String {
    let ours = ours.iter().filter(|(key, _)| overrides.get(key).is_none()).map(|(key, value)| (*key, value));
    let theirs = overrides.0.iter().map(|(key, value)| (key.as_str(), value));
    ours.chain(theirs).map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}
