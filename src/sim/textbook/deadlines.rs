//! When the running jobs are sure to give their nodes back.
//!
//! The shadow time moves little between passes, so it is found from the last one and not by a walk
//! over every running job. `due` always counts the nodes whose deadline is at or before `cursor`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound::{Excluded, Unbounded};

use crate::time::{Span, Time};

#[derive(Debug, Default)]
pub(super) struct Deadlines {
    nodes: BTreeMap<Time, u64>,
    cursor: Time,
    due: u64,
}

impl Deadlines {
    pub fn add(&mut self, deadline: Time, nodes: u32) {
        *self.nodes.entry(deadline).or_default() += u64::from(nodes);
        if deadline <= self.cursor {
            self.due += u64::from(nodes);
        }
    }

    pub fn remove(&mut self, deadline: Time, nodes: u32) {
        if let Entry::Occupied(mut entry) = self.nodes.entry(deadline) {
            *entry.get_mut() -= u64::from(nodes);
            if *entry.get() == 0 {
                entry.remove();
            }
        }
        if deadline <= self.cursor {
            self.due -= u64::from(nodes);
        }
    }

    /// The first deadline by which `lacking` nodes are back, and how many more are back by then.
    pub fn shadow(&mut self, lacking: u32) -> Option<(Time, u32)> {
        let lacking = u64::from(lacking);
        if self.due < lacking {
            self.nodes.range((Excluded(self.cursor), Unbounded)).find(|&(&deadline, &nodes)| {
                self.cursor = deadline;
                self.due += nodes;
                self.due >= lacking
            })?;
        } else {
            for (&deadline, &nodes) in self.nodes.range(..=self.cursor).rev() {
                if self.due - nodes < lacking {
                    self.cursor = deadline;
                    break;
                }
                self.cursor = deadline - Span::from_millis(1);
                self.due -= nodes;
            }
        }
        Some((self.cursor, u32::try_from(self.due - lacking).unwrap_or(u32::MAX)))
    }
}
