//! The nodes and partitions that an installed include file of ours declares.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::hostlist;

/// The controller counts these out to jobs, and kills a job whose node's values change.
const COUNTED_KEYS: [&str; 8] = [
    "Boards",
    "CoresPerSocket",
    "CPUs",
    "Procs",
    "RealMemory",
    "Sockets",
    "SocketsPerBoard",
    "ThreadsPerCore",
];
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
            () if differ(&COUNTED_KEYS) => Change::NeedsNoJob,
            () => Change::Harmless,
        }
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
