//! Slurm's topology: the tree that we write, its place in either file, and moving a node within the one in force.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;

use super::client::{Client, Error, field};
use super::conf::HEADER;
use super::{NodeDetail, Release, Version, hostlist};

pub const CONF_FILE: &str = "topology.conf";
/// From 25.05, Slurm reads this in place of topology.conf.
pub const YAML_FILE: &str = "topology.yaml";
/// Of our entry in topology.yaml, which our partitions name.
pub const NAME: &str = "ebbtide";
pub const READS_YAML_FROM: Version = Version(25, 5);
/// Earlier releases can move a node too, but may drop it from the file's tree when it powers down.
pub const MOVES_NODES_FROM: Release = Release(Version(25, 11), 3);
/// The place that makes Slurm forget a move. The node is in no topology until Slurm reads its files again.
pub const NOWHERE: &str = "";
const ROOT: &str = "root";
const LEAF: &str = "leaf";
const BEGIN: &str = "# Begin: written by `ebbtide slurm-conf`. Edit the policy, not these lines.";
const END: &str = "# End: written by `ebbtide slurm-conf`.";

/// Where our tree is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// All of topology.conf.
    Conf,
    /// One entry of topology.yaml, beside those of the site or the Toolkit.
    Yaml,
}

impl Form {
    pub fn file(self) -> &'static str {
        if self == Form::Conf { CONF_FILE } else { YAML_FILE }
    }

    /// Where the file that a recent Slurm reads, beside `slurm_conf`, has our tree.
    pub fn installed(slurm_conf: &Path) -> Option<Form> {
        let read = |name| fs::read_to_string(slurm_conf.with_file_name(name)).ok();
        match read(YAML_FILE) {
            Some(yaml) => has_our_entry(&yaml).then_some(Form::Yaml),
            None => read(CONF_FILE)?.starts_with(HEADER).then_some(Form::Conf),
        }
    }

    fn root(self) -> String {
        format!("{}:{ROOT}:", if self == Form::Conf { "default" } else { NAME })
    }

    /// The value of `Topology=` for a node in this block, such as `cluster/block/sub-block`, or in none.
    ///
    /// It names no switch of the file but the root, since Slurm keeps it and does not start if it no longer fits.
    pub fn place(self, block: &str) -> String {
        // A switch's name must be unique in the tree, and a leaf can have no children.
        let ends = block.match_indices('/').map(|(at, _)| (at, "switch")).chain([(block.len(), LEAF)]);
        let names = ends.map(|(end, sort)| format!("{:08x}{sort}", crc32c::crc32c(&block.as_bytes()[..end])));
        self.root() + &Vec::from_iter(names).join(":")
    }

    /// The tree in which we have moved the node, if we have.
    pub fn of_move(node: &NodeDetail) -> Option<Form> {
        let place = node.topology.as_ref().filter(|place| place.ends_with(LEAF))?;
        [Form::Conf, Form::Yaml].into_iter().find(|form| place.starts_with(&form.root()))
    }
}

impl Client {
    /// The nodes under the switches or blocks of a running topology, or of the default one. `None` if it has neither.
    pub(crate) async fn topology_nodes(&self, name: Option<&str>) -> Result<Option<BTreeSet<String>>, Error> {
        let text =
            self.run("scontrol", &Vec::from_iter(["show", "topology"].into_iter().chain(name))).await?;
        let lists: Vec<&str> = text.lines().filter_map(|line| field(line, "Nodes")).collect();
        let names = lists.iter().flat_map(|list| hostlist::expand(list).unwrap_or_default());
        Ok((!lists.is_empty()).then(|| names.collect()))
    }

    /// Slurm makes any switch of `place` that it lacks, and puts the nodes back when they power down.
    pub(crate) async fn move_nodes(&self, names: &[String], place: &str) -> Result<(), Error> {
        self.update_nodes(names, &[&format!("topology={place}")]).await
    }

    /// Forgets the moves within a tree that the files no longer have, with which slurmctld would not start.
    pub(crate) async fn forget_stale_moves(&self) -> Result<(), Error> {
        let (installed, mut nodes) = (Form::installed(&self.conf_path()), self.all_node_details().await?);
        nodes.retain(|node| Form::of_move(node).is_some_and(|form| Some(form) != installed));
        self.move_nodes(&Vec::from_iter(nodes.into_iter().map(|node| node.name)), NOWHERE).await
    }
}

struct Switch {
    name: String,
    is_leaf: bool,
    /// Its nodes, or else its switches.
    members: String,
}

/// Slurm rejects a job that needs a node outside the tree or two unconnected switches, so all hang on one root.
pub struct Tree(Vec<Switch>);

impl Tree {
    /// Each node comes with its path from the root, such as `pool/cluster/block`.
    pub fn new(nodes: &[(String, String)]) -> Tree {
        let mut leaves: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
        for (name, path) in nodes {
            leaves.entry(path.split('/').collect()).or_default().push(name);
        }
        let (mut parents, mut switches) = (BTreeMap::<&[&str], Vec<String>>::new(), Vec::new());
        for (number, (path, names)) in leaves.iter().enumerate() {
            switches.push(Switch {
                name: format!("leaf{number}"),
                is_leaf: true,
                members: hostlist::compress(names),
            });
            parents.entry(&path[..path.len() - 1]).or_default().push(format!("leaf{number}"));
        }
        // Children sort after their parents, so going backwards completes each switch before it is written.
        while let Some((path, children)) = parents.pop_last() {
            let name = if path.is_empty() {
                ROOT.to_owned()
            } else {
                format!("switch{}", switches.len() - leaves.len())
            };
            if let Some((_, parent)) = path.split_last() {
                parents.entry(parent).or_default().push(name.clone());
            }
            switches.push(Switch { name, is_leaf: false, members: children.join(",") });
        }
        Tree(switches)
    }

    pub fn conf_file(&self) -> String {
        let line = |Switch { name, is_leaf, members }: &Switch| {
            format!("SwitchName={name} {}={members}\n", if *is_leaf { "Nodes" } else { "Switches" })
        };
        format!("{HEADER}\n{}", self.0.iter().map(line).collect::<String>())
    }

    /// The `old` topology.yaml with this tree as its last entry. Its other lines stay as they are.
    pub fn yaml_file(&self, old: &str) -> Result<String, String> {
        let (before, ours) = old.split_once(BEGIN).unwrap_or((old, END));
        let (_, after) = ours.split_once(END).ok_or_else(|| format!("it has lost the line {END:?}"))?;
        let mut text = format!("{before}{}", after.trim_start_matches(['\r', '\n']));
        let count = entries(&text)?.len();
        let first_item = text.lines().find(|line| line.trim_start().starts_with("- ") || line.trim() == "-");
        let indent = " ".repeat(first_item.map_or(0, |line| line.len() - line.trim_start().len()));
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        text += &format!("{BEGIN}\n{indent}- topology: {NAME}\n{indent}  tree:\n{indent}    switches:\n");
        for Switch { name, is_leaf, members } in &self.0 {
            let key = if *is_leaf { "nodes" } else { "children" };
            text += &format!("{indent}      - switch: {name}\n{indent}        {key}: \"{members}\"\n");
        }
        text += &format!("{END}\n");
        match entries(&text).map(|all| all.iter().position(|entry| entry.topology == NAME)) {
            Ok(Some(at)) if at == count => Ok(text),
            Ok(Some(_)) => Err(format!("it has a topology `{NAME}` of its own; rename that")),
            Ok(None) | Err(_) => Err("it is not a plain list; begin each topology with `- topology:`".into()),
        }
    }
}

pub fn has_our_entry(yaml: &str) -> bool {
    yaml.contains(BEGIN)
}

#[derive(Deserialize)]
struct Entry {
    topology: String,
}

fn entries(yaml: &str) -> Result<Vec<Entry>, String> {
    if yaml.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#') || line == "---") {
        return Ok(Vec::new());
    }
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(yaml, options)
        .map_err(|error| format!("it is no list of topologies: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const THEIRS: &str = "# Theirs.\n---\n\n- topology: topology/tree\n  cluster_default: true\n  tree:\n    switches:\n    \
        - switch: s0\n      children: s0_0\n    - switch: s0_0\n      nodes: t-a-[0-1]\n- topology: topology/block\n  block:\n    \
        block_sizes: [18]\n    blocks:\n    - block: b1\n      nodes: t-a-0\n    - block: spare\n      nodes: ''\n- topology: f\n  flat: true";

    fn tree(size: u32) -> Tree {
        Tree::new(&Vec::from_iter((0..size).map(|index| (format!("t-a-{index}"), "a/".to_owned()))))
    }

    #[test]
    fn our_entry_is_added_and_replaced_and_no_other_line_changes() {
        let indented: String = THEIRS.lines().skip(2).map(|line| format!("  {line}\r\n")).collect();
        for theirs in [THEIRS, &indented, "", "# Nothing yet.\n"] {
            let first = tree(2).yaml_file(theirs).unwrap();
            assert!(first.starts_with(theirs) && first.contains("nodes: \"t-a-[0-1]\""), "{first}");
            assert_eq!(tree(4).yaml_file(&first), tree(4).yaml_file(theirs));
        }
        for (theirs, cause) in [
            ("[{topology: f, flat: true}]", "not a plain list"),
            ("- topology: ebbtide\n  flat: true\n", "of its own"),
            ("topology: f", "no list of topologies"),
            (BEGIN, "has lost the line"),
        ] {
            assert!(tree(2).yaml_file(theirs).unwrap_err().contains(cause), "{theirs}");
        }
    }

    #[test]
    fn places_share_switches_as_far_as_the_blocks_do() {
        let [one, near, far, short] =
            ["c/b1/s1", "c/b1/s2", "c/b2/s1", "c/b1"].map(|block| Form::Yaml.place(block));
        let shared = |other: &str| one.split(':').zip(other.split(':')).filter(|(a, b)| a == b).count();
        assert_eq!((shared(&near), shared(&far), shared(&short), one.split(':').count()), (4, 3, 3, 5));
    }
}
