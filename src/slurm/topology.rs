//! Slurm's topology: the tree that we write, and the nodes of the one in force.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::client::{Client, Error, field};
use super::conf::HEADER;
use super::hostlist;

impl Client {
    /// The nodes under the running controller's switches or blocks. `None` if it has neither.
    pub(crate) async fn topology_nodes(&self) -> Result<Option<BTreeSet<String>>, Error> {
        let text = self.run("scontrol", &["show", "topology"]).await?;
        let lists: Vec<&str> = text.lines().filter_map(|line| field(line, "Nodes")).collect();
        let names = lists.iter().flat_map(|list| hostlist::expand(list).unwrap_or_default());
        Ok((!lists.is_empty()).then(|| names.collect()))
    }
}

/// A tree for topology.conf. Each node comes with its path from the root, such as `pool/cluster/block`.
///
/// Slurm rejects a job that needs a node outside the file or two unconnected switches, so all hang on one root.
pub fn tree(nodes: &[(String, String)]) -> String {
    let mut leaves: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
    for (name, path) in nodes {
        leaves.entry(path.split('/').collect()).or_default().push(name);
    }
    let mut switches: BTreeMap<&[&str], Vec<String>> = BTreeMap::new();
    let mut text = format!("{HEADER}\n");
    for (number, (path, names)) in leaves.iter().enumerate() {
        let _ = writeln!(text, "SwitchName=leaf{number} Nodes={}", hostlist::compress(names));
        switches.entry(&path[..path.len() - 1]).or_default().push(format!("leaf{number}"));
    }
    // Children sort after their parents, so going backwards completes each switch before it is written.
    let mut number = 0;
    while let Some((path, children)) = switches.pop_last() {
        let name = if path.is_empty() { "root".to_owned() } else { format!("switch{number}") };
        let _ = writeln!(text, "SwitchName={name} Switches={}", children.join(","));
        if let Some((_, parent)) = path.split_last() {
            switches.entry(parent).or_default().push(name);
        }
        number += 1;
    }
    text
}
