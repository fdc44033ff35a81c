//! Keeps each node under the switch of its VM's physical block, in a Slurm that can move nodes and has our tree.
//!
//! A node's place is desired state: each reading is compared with it.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use super::Service;
use super::slurm_reader::Snapshot;
use super::slurm_worker::Work;
use crate::engine::NodeId;
use crate::slurm::topology::{CONF_FILE, Form, MOVES_NODES_FROM, NOWHERE, YAML_FILE};
use crate::slurm::{Client, NodeDetail};
use crate::time::{Span, Time};

/// Each place takes a command of its own, and the commands that jobs wait for must not queue behind hundreds.
const PLACES_PER_READING: usize = 16;
/// After a move that Slurm has not shown.
const RETRY_AFTER: Span = Span::from_mins(1);

#[derive(Default)]
pub(super) struct Topology {
    can_move: bool,
    /// When Slurm last loaded its configuration.
    loaded_at: String,
    /// When the two files were changed, as of the reading of `installed`.
    changed_at: [Option<SystemTime>; 2],
    installed: Option<Form>,
    /// The nodes that are in the wrong place.
    moves: HashMap<NodeId, Move>,
}

struct Move {
    /// The node's name in Slurm.
    name: String,
    place: String,
    sent_at: Option<Time>,
}

impl Service {
    pub(super) fn follow_topology(&mut self, snapshot: &Snapshot) {
        self.find_tree(snapshot);
        if !self.topology.can_move {
            return;
        }
        for found in &snapshot.survey.details {
            let Some(node) = self.engine.fleet().node(&found.name) else { continue };
            let wanted = self.place_of(node, found).filter(|place| found.topology.as_ref() != Some(place));
            let moves = &mut self.topology.moves;
            match (wanted, moves.get_mut(&node)) {
                (None, _) => _ = moves.remove(&node),
                (Some(place), Some(known)) if known.place == place => {
                    known.sent_at.take_if(|at| Time::now() - *at > RETRY_AFTER);
                }
                (Some(place), _) => {
                    _ = moves.insert(node, Move { name: found.name.clone(), place, sent_at: None })
                }
            }
        }
        let mut batch: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for due in self.topology.moves.values_mut().filter(|known| known.sent_at.is_none()) {
            if batch.len() < PLACES_PER_READING || batch.contains_key(&due.place) {
                batch.entry(due.place.clone()).or_default().push(due.name.clone());
                due.sent_at = Some(Time::now());
            }
        }
        batch.into_iter().for_each(|(place, names)| self.slurm.send(Work::Move(names, place)));
    }

    /// `None` leaves the node where the file, or an admin, has put it.
    fn place_of(&self, node: NodeId, found: &NodeDetail) -> Option<String> {
        let (installed, moved_in) = (self.topology.installed, Form::of_move(found));
        if moved_in.is_some() && moved_in != installed {
            return Some(NOWHERE.into());
        }
        if self.engine.pool(self.engine.fleet().place_of(node).0).node_conf.get("Topology").is_some() {
            return None;
        }
        // A move takes the node out of every other topology, which another partition may need it in.
        let has_our_tree = |name: &str| {
            self.policy.partition(name).is_some_and(|partition| partition.conf.get("Topology").is_none())
        };
        let form =
            installed.filter(|form| *form == Form::Conf || found.partitions.split(',').all(has_our_tree))?;
        let block = self.blocks.get(&node).filter(|_| self.engine.node_status(node).instance.is_some());
        (block.is_some() || moved_in.is_some()).then(|| form.place(block.map_or("", String::as_str)))
    }

    fn find_tree(&mut self, snapshot: &Snapshot) {
        let topology = &mut self.topology;
        if let Some(settings) =
            snapshot.settings.as_ref().filter(|read| read.loaded_at() != topology.loaded_at)
        {
            let can_move =
                !self.policy.serving.shadow && settings.release().is_some_and(|is| is >= MOVES_NODES_FROM);
            *topology =
                Topology { can_move, loaded_at: settings.loaded_at().to_owned(), ..Topology::default() };
        }
        if topology.can_move {
            let conf = Client::new(&self.policy).conf_path();
            let changed_at =
                [YAML_FILE, CONF_FILE].map(|name| conf.with_file_name(name).metadata().ok()?.modified().ok());
            if std::mem::replace(&mut topology.changed_at, changed_at) != changed_at {
                topology.installed = Form::installed(&conf);
            }
        }
    }
}
