//! `scontrol`: what the engine's commands do to nodes. An admin's drain and resume are the same updates.

use std::net::Ipv4Addr;

use super::Cluster;
use super::node::NO_FENCE;
use super::queues::Trigger;
use crate::engine::{Command, Fence, Mark, NodeId, Power};

impl Cluster {
    pub fn obey(&mut self, command: &Command, id: NodeId) {
        let node = &mut self.nodes[id.0 as usize];
        let state = &mut node.state;
        // Slurm ignores a request to power down a node that is doing so.
        let stops = state.power != Power::PoweringDown;
        match *command {
            Command::Drain(_) => (state.drain, state.mark) = (true, Mark::Ours),
            Command::RestoreDrain(note) => (state.drain, state.mark) = (true, Mark::Admin(note)),
            Command::Resume | Command::Reopen => {
                (state.down, state.drain, state.mark) = (false, false, Mark::None);
                if state.power == Power::PoweringDown {
                    self.finish_powering_down(id);
                } else if state.power == Power::On && !node.answers {
                    self.set_node_timer(id, self.now + self.settings.slurmd_timeout / 3);
                }
                self.trigger(Trigger::Request);
            }
            Command::PowerUp => node.start_asked = state.power != Power::On,
            Command::PowerDown => state.stopping = stops,
            Command::Retire(_) => (state.drain, state.mark, state.stopping) = (true, Mark::Ours, stops),
            Command::Down(_) => {
                (state.down, state.mark) = (true, Mark::Ours);
                self.evict(id, self.now);
            }
            Command::Fail { not_before, .. } => {
                (state.down, state.mark, state.stopping, node.forced) = (true, Mark::Ours, stops, stops);
                self.evict(id, not_before.unwrap_or(self.now));
            }
        }
        let node = self.node(id);
        if node.start_asked || node.state.stopping {
            self.ask_power_loop(id);
        }
        self.refresh(id);
    }

    /// What the agent does when a health check fails. It overwrites nobody's reason.
    pub fn report_sick(&mut self, id: NodeId) -> bool {
        let state = &mut self.nodes[id.0 as usize].state;
        let open = state.mark == Mark::None && state.power == Power::On;
        if open {
            (state.drain, state.mark) = (true, Mark::Unhealthy);
            self.refresh(id);
        }
        open
    }

    pub fn set_address(&mut self, id: NodeId, address: Option<Ipv4Addr>) {
        self.nodes[id.0 as usize].address = address;
    }

    /// Replaces all of our maintenance reservations. Jobs that are running carry on.
    pub fn set_fences(&mut self, fences: &[Fence]) {
        for id in self.fenced.drain(..) {
            self.nodes[id.0 as usize].fence = NO_FENCE;
        }
        for fence in fences {
            for &id in &fence.nodes {
                // Of two, the first keeps out all jobs but those that could start between them.
                let known = &mut self.nodes[id.0 as usize].fence;
                self.fenced.extend((*known == NO_FENCE).then_some(id));
                *known = (*known).min((fence.from, fence.until));
            }
        }
        self.trigger(Trigger::Quiet);
    }
}
