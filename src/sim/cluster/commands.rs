//! `scontrol`: what the engine's commands do to nodes. An admin's drain and resume are the same updates.

use std::net::Ipv4Addr;

use super::Cluster;
use super::node::NO_RESERVATION;
use super::queues::Trigger;
use crate::engine::{Command, DrainOwner, NodeId, Power, SlurmReservation};

impl Cluster {
    pub fn obey(&mut self, command: &Command, id: NodeId) {
        let node = &mut self.nodes[id.0 as usize];
        let state = &mut node.state;
        // Slurm ignores a request to power down a node that is doing so.
        let stops = state.power != Power::PoweringDown;
        match *command {
            Command::Drain(_) => (state.drain, state.drain_owner) = (true, DrainOwner::Ours),
            Command::RestoreDrain(note) => (state.drain, state.drain_owner) = (true, DrainOwner::Admin(note)),
            Command::Resume | Command::Reopen => {
                (state.down, state.drain, state.drain_owner) = (false, false, DrainOwner::None);
                if state.power == Power::PoweringDown {
                    self.finish_powering_down(id);
                } else if state.power == Power::On && !node.answers {
                    self.set_node_timer(id, self.now + self.settings.slurmd_timeout / 3);
                }
                self.trigger(Trigger::Request);
            }
            Command::PowerUp => node.start_asked = state.power != Power::On,
            Command::PowerDown => state.stopping = stops,
            Command::Retire(_) => {
                (state.drain, state.drain_owner, state.stopping) = (true, DrainOwner::Ours, stops)
            }
            Command::Down(_) => {
                (state.down, state.drain_owner) = (true, DrainOwner::Ours);
                self.evict(id, self.now);
            }
            Command::Fail { not_before, .. } => {
                (state.down, state.drain_owner, state.stopping, node.forced) =
                    (true, DrainOwner::Ours, stops, stops);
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
        let open = state.drain_owner == DrainOwner::None && state.power == Power::On;
        if open {
            (state.drain, state.drain_owner) = (true, DrainOwner::Unhealthy);
            self.refresh(id);
        }
        open
    }

    /// Takes the node out of its partitions, or puts it back.
    pub fn withhold(&mut self, id: NodeId, withheld: bool) {
        self.nodes[id.0 as usize].withheld = withheld;
        self.refresh(id);
        self.trigger(Trigger::Request);
    }

    /// A restart of slurmctld can lose the addresses that were set while it ran.
    pub fn forget_addresses(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.address = None);
    }

    /// Moves the times that the controller shows for its nodes, as a step of its clock does.
    pub fn shift_stamps(&mut self, span: crate::time::Span) {
        for node in &mut self.nodes {
            (node.last_busy, node.booted_at) = (node.last_busy + span, node.booted_at.map(|at| at + span));
        }
    }

    pub fn set_address(&mut self, id: NodeId, address: Option<Ipv4Addr>) {
        self.nodes[id.0 as usize].address = address;
    }

    /// Replaces all of our maintenance reservations. Jobs that are running carry on.
    pub fn set_reservations(&mut self, reservations: &[SlurmReservation]) {
        for id in self.reserved.drain(..) {
            self.nodes[id.0 as usize].reservation = NO_RESERVATION;
        }
        for reservation in reservations {
            for &id in &reservation.nodes {
                // Of two, the first keeps out all jobs but those that could start between them.
                let known = &mut self.nodes[id.0 as usize].reservation;
                self.reserved.extend((*known == NO_RESERVATION).then_some(id));
                *known = (*known).min((reservation.from, reservation.until));
            }
        }
        self.trigger(Trigger::Quiet);
    }
}
