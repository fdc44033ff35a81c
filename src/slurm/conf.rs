//! The configuration that Slurm needs for a policy. It only makes text; `slurm-conf --apply` writes it.

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::path::Path;

use super::node_line::{gres_settings, node_settings};
pub use super::site::Site;
use super::{Version, hostlist};
use crate::policy::{Conf, Policy, Pool};

pub const INCLUDE_FILE: &str = "ebbtide.conf";
pub const GRES_FILE: &str = "ebbtide-gres.conf";
pub const HEADER: &str = "# Written by `ebbtide slurm-conf`. Edit the policy, not this file.";

/// The address of a node without a VM: unique, numeric, and never another machine's.
///
/// Debian's 22.05 controller freezes for ten seconds on each node name that does not resolve.
pub fn placeholder(pool: usize, index: u32) -> Ipv4Addr {
    Ipv4Addr::new(127, 128 + pool as u8, (index >> 8) as u8, index as u8)
}

pub struct Plan<'a> {
    pub policy: &'a Policy,
    pub version: Version,
    pub hook_dir: &'a Path,
    pub site: &'a Site,
    /// Per pool, how many nodes to declare: its size, or more while surplus nodes are still up.
    pub sizes: Vec<u32>,
    pub topology: bool,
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
            lines.extend(self.node_lines(at, pool));
        }
        lines.push(String::new());
        lines.extend(self.policy.partitions.iter().map(|partition| self.partition_line(partition)));
        lines.join("\n") + "\n"
    }

    fn node_lines(&self, at: usize, pool: &Pool) -> Vec<String> {
        let (settings, size) = (node_settings(pool, self.site), self.sizes[at]);
        if self.version >= Version(23, 11) {
            return vec![format!("NodeName={} {settings}", self.range(pool, 0, size))];
        }
        let block = |first: u32| {
            let end = size.min(first + 256);
            let addresses = hostlist::compress((first..end).map(|index| placeholder(at, index).to_string()));
            format!("NodeName={} NodeAddr={addresses} {settings}", self.range(pool, first, end))
        };
        (0..size).step_by(256).map(block).collect()
    }

    /// Lines for gres.conf, if any pool has GPUs or a tmpdisk. `devices` is the GPUs' path, less the number.
    pub fn gres_file(&self, devices: &str) -> Option<String> {
        let mut text = String::new();
        for (at, pool) in self.policy.pools.iter().enumerate().filter(|(at, _)| self.sizes[*at] > 0) {
            let nodes = self.nodes_of([at].into_iter());
            for settings in gres_settings(pool, devices) {
                let _ = writeln!(text, "NodeName={nodes} {settings}");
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
