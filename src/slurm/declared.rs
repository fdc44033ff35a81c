//! The nodes and partitions that Slurm has from an installed include file of ours, or before a cut-over from the site.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::features::is_features_key;
use super::hostlist;
use super::node_line::gres_settings;
use super::site::Site;
use crate::policy::node_conf::{Gres, number};

/// The controller counts these and the sockets out to jobs, and kills a job whose node's values change.
const COUNTED_KEYS: [&str; 5] = ["CoresPerSocket", "CPUs", "Procs", "RealMemory", "ThreadsPerCore"];
/// These differ from node to node, and are no part of a [`NodeLine`].
const ADDRESS_KEYS: [&str; 3] = ["BcastAddr", "NodeAddr", "NodeHostname"];
/// slurmd reads these when it starts, and the controller refuses a node that still has the old values.
const BOOT_KEYS: [&str; 7] =
    ["CoreSpecCount", "CpuSpecList", "Gres", "MemSpecLimit", "Port", "RestrictedCoresPerGPU", "TmpDisk"];

/// What slurm.conf and gres.conf say of one node, apart from its name and address.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeLine {
    pub settings: String,
    pub gres: Vec<String>,
}

/// What a node must be without, for its line to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Harmless,
    NeedsNoJob,
    NeedsNoVm,
}

impl NodeLine {
    pub fn get(&self, key: &str) -> Option<&str> {
        let pairs = self.settings.split(' ').filter_map(|word| word.split_once('='));
        pairs.filter(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value).next_back()
    }

    pub fn change_to(&self, new: &NodeLine) -> Change {
        let differ = |keys: &[&str]| keys.iter().any(|key| self.get(key) != new.get(key));
        match () {
            () if differ(&BOOT_KEYS) || self.gres != new.gres => Change::NeedsNoVm,
            () if differ(&COUNTED_KEYS) || self.boards_and_sockets() != new.boards_and_sockets() => {
                Change::NeedsNoJob
            }
            () => Change::Harmless,
        }
    }

    pub fn has_cores_of(&self, other: &NodeLine) -> bool {
        self.boards_and_sockets() == other.boards_and_sockets()
            && self.get("CoresPerSocket") == other.get("CoresPerSocket")
    }

    /// Whether the lines differ in nothing but their features, which any reconfiguration picks up.
    pub fn is_same_hardware(&self, other: &NodeLine) -> bool {
        let is_kept = |word: &&str| !word.split_once('=').is_some_and(|(key, _)| is_features_key(key));
        self.settings.split(' ').filter(is_kept).eq(other.settings.split(' ').filter(is_kept))
    }

    /// A line can give the sockets of all boards or of one.
    fn boards_and_sockets(&self) -> (u64, Option<u64>) {
        let count = |key| self.get(key).and_then(number);
        let boards = count("Boards").unwrap_or(1);
        (boards, count("SocketsPerBoard").map(|each| each.saturating_mul(boards)).or(count("Sockets")))
    }

    /// The names of its generic resources, such as `gpu`.
    pub fn gres_types(&self) -> impl Iterator<Item = &str> {
        let items = self.get("Gres").unwrap_or_default().trim_matches('"').split(',');
        items.filter_map(|item| item.split(':').next()).filter(|name| !name.is_empty())
    }
}

/// By node name. Nodes that are alike share one line.
pub type NodeLines = BTreeMap<String, Arc<NodeLine>>;

#[derive(Debug, Default)]
pub struct Declared {
    pub nodes: NodeLines,
    pub partitions: BTreeSet<String>,
}

/// Each `NodeName` line's nodes, and the rest of it. The first release also gave placeholder addresses there.
fn node_lines(text: &str) -> impl Iterator<Item = (Vec<String>, String)> {
    text.lines().filter_map(|line| {
        let mut words = line.strip_prefix("NodeName=")?.split(' ');
        let names = hostlist::expand(words.next()?).ok()?;
        Some((names, words.filter(|word| !word.starts_with("NodeAddr=")).collect::<Vec<_>>().join(" ")))
    })
}

impl Declared {
    pub fn parse(include_file: &str, gres_file: &str) -> Declared {
        let mut gres: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (names, settings) in node_lines(gres_file) {
            names.into_iter().for_each(|name| gres.entry(name).or_default().push(settings.clone()));
        }
        let mut nodes = NodeLines::new();
        for (names, settings) in node_lines(include_file) {
            let mut line = Arc::new(NodeLine { settings, gres: Vec::new() });
            for name in names {
                let own = gres.remove(&name).unwrap_or_default();
                if own != line.gres {
                    Arc::make_mut(&mut line).gres = own;
                }
                nodes.insert(name, line.clone());
            }
        }
        let partitions =
            include_file.lines().filter_map(|line| line.strip_prefix("PartitionName=")?.split(' ').next());
        Declared { nodes, partitions: partitions.map(str::to_owned).collect() }
    }

    /// Takes the site's line for each of our nodes that it still declares, since Slurm runs on that one.
    pub(crate) fn adopt(&mut self, site: &Site, is_ours: impl Fn(&str) -> bool, devices: &str) {
        for (names, conf) in site.nodes.iter().zip(&site.node_settings) {
            let shared = conf
                .0
                .iter()
                .filter(|(key, _)| !ADDRESS_KEYS.iter().any(|own| own.eq_ignore_ascii_case(key)));
            let words =
                shared.map(|(key, value)| match value.is_empty() || value.contains(char::is_whitespace) {
                    true => format!("{key}=\"{value}\""),
                    false => format!("{key}={value}"),
                });
            let gres = gres_settings(Gres::parse_list(conf.get("Gres").unwrap_or_default()), devices);
            let line = Arc::new(NodeLine { settings: words.collect::<Vec<_>>().join(" "), gres });
            let _ = hostlist::for_each(names, |name| {
                self.nodes.extend(is_ours(name).then(|| (name.to_owned(), line.clone())));
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_needs_as_much_as_its_keys_do() {
        let old = Declared::parse(
            "NodeName=c-a-[0-1] NodeAddr=127.128.0.[0-1] CPUs=8 Gres=gpu:1\nPartitionName=a Nodes=c-a-[0-1]",
            "NodeName=c-a-[0-1] Name=gpu File=/dev/nvidia[0-0]",
        );
        assert_eq!(Vec::from_iter(old.partitions), ["a"]);
        let line = &old.nodes["c-a-1"];
        let change =
            |settings: &str| line.change_to(&NodeLine { settings: settings.into(), gres: line.gres.clone() });
        assert_eq!(change("cpus=8 Gres=gpu:1 Weight=3"), Change::Harmless);
        assert_eq!(change("CPUs=16 Gres=gpu:1"), Change::NeedsNoJob);
        assert_eq!(change("CPUs=16 Gres=gpu:2"), Change::NeedsNoVm);
        assert_eq!(
            line.change_to(&NodeLine { settings: line.settings.clone(), gres: Vec::new() }),
            Change::NeedsNoVm
        );
    }
}
