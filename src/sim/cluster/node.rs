//! One node as the controller knows it, and the choice of nodes for a job.
//!
//! Whatever changes a node calls [`Cluster::refresh`], which keeps its shelf and the next reading true.

use std::net::Ipv4Addr;

use super::Cluster;
use super::layout::{Need, Resources};
use super::shelves::Shelf;
use crate::engine::{NodeId, NodeView, Power};
use crate::report::Usage;
use crate::time::Time;
use crate::world::VmId;

/// The fields that every job touches come first.
#[derive(Debug)]
#[repr(C)]
pub struct Node {
    /// `power` is never `Requested`, and `renewing` is not kept; [`Node::view`] adds both.
    pub(super) state: NodeView,
    pub(super) pool: u16,
    pub(super) shelf: Option<Shelf>,
    pub(super) changed: bool,
    pub(super) start_asked: bool,
    /// To be suspended even though it is powering up.
    pub(super) forced: bool,
    /// Whether `host` still runs its slurmd.
    pub(super) answers: bool,
    pub(super) out: bool,
    pub(super) jobs: u32,
    pub(super) free: Resources,
    pub(super) last_busy: Time,
    /// A maintenance reservation: from, until.
    pub(super) fence: (Time, Time),
    pub(super) usage: Usage,
    /// The VM whose slurmd last registered.
    pub(super) host: Option<VmId>,
    pub(super) resumed_at: Time,
    pub(super) booted_at: Option<Time>,
    /// Present while it is `out`: up, empty, and drained or down.
    pub(super) out_since: Option<Time>,
    pub(super) timer_at: Time,
    pub(super) address: Option<Ipv4Addr>,
}

pub(super) const NO_FENCE: (Time, Time) = (Time::NEVER, Time::NEVER);

impl Node {
    pub(super) fn new(pool: usize, shape: Resources) -> Node {
        Node {
            state: NodeView { power: Power::Off, ..NodeView::default() },
            pool: pool as u16,
            shelf: None,
            changed: false,
            start_asked: false,
            forced: false,
            answers: false,
            out: false,
            jobs: 0,
            free: shape,
            last_busy: Time::EPOCH,
            fence: NO_FENCE,
            usage: Usage::default(),
            host: None,
            resumed_at: Time::LONG_AGO,
            booted_at: None,
            out_since: None,
            timer_at: Time::NEVER,
            address: None,
        }
    }

    #[inline]
    pub fn view(&self) -> NodeView {
        let mut view = self.state;
        match view.power {
            Power::Off if view.busy || self.start_asked => view.power = Power::Requested,
            Power::PoweringUp => view.renewing = self.start_asked,
            _ => {}
        }
        view
    }

    /// The VM whose slurmd the controller talks to.
    pub fn slurmd(&self) -> Option<VmId> {
        self.host.filter(|_| self.answers)
    }

    /// Whether Slurm would accept the registration of a guest that was powered on at `booted_at`.
    pub fn accepts(&self, booted_at: Time) -> bool {
        match self.state.power {
            Power::PoweringUp => booted_at.secs() >= self.resumed_at.secs(),
            Power::PoweringDown => false,
            Power::Off | Power::On | Power::Requested | Power::Unknown => true,
        }
    }

    pub(super) fn in_service(&self) -> bool {
        let state = self.state;
        let silent = state.power == Power::On && state.unresponsive;
        !(state.down || state.drain || silent || state.power == Power::PoweringDown)
    }

    #[inline]
    fn belongs_on(&self) -> Option<Shelf> {
        (self.free.cpus > 0 && self.in_service()).then_some(match self.state.power {
            Power::On => Shelf::Up,
            Power::Off if !self.state.busy => Shelf::Off,
            _ => Shelf::Booting,
        })
    }

    /// Whether a job from `now` to `end` keeps clear of its maintenance reservation.
    pub(super) fn is_clear(&self, now: Time, end: Time) -> bool {
        end <= self.fence.0 || now >= self.fence.1
    }
}

impl Cluster {
    #[inline]
    pub(super) fn refresh(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.0 as usize];
        let (pool, shelf) = (usize::from(node.pool), node.belongs_on());
        let old = std::mem::replace(&mut node.shelf, shelf);
        if node.out || node.state.drain || node.state.down {
            node.out =
                node.state.power == Power::On && !node.state.busy && (node.state.drain || node.state.down);
            let since = std::mem::replace(&mut node.out_since, node.out.then_some(self.now));
            self.outage += self.now - since.unwrap_or(self.now);
        }
        if old != shelf {
            if let Some(old) = old {
                self.shelves.take(pool, old, id.0);
            }
            if let Some(shelf) = shelf {
                self.shelves.put(pool, shelf, id.0);
            }
        }
        self.mark_changed(id);
    }

    /// Running nodes first, then booting ones, then those that are off. Returns whether there are enough.
    pub(super) fn choose(
        &self,
        need: &Need,
        chosen: &mut Vec<NodeId>,
        mut allows: impl FnMut(NodeId, &Node) -> bool,
    ) -> bool {
        chosen.clear();
        if !self.might_fit(need) {
            return false;
        }
        for shelf in Shelf::ALL {
            for pool in self.layout.pools_of(need) {
                let mut last = None;
                while let Some(id) = self.shelves.after(pool, shelf, last) {
                    last = Some(id);
                    let node = &self.nodes[id as usize];
                    let fits = node.jobs == 0 || (!need.whole && node.free.covers(need.each));
                    if fits && allows(NodeId(id), node) {
                        chosen.push(NodeId(id));
                        if chosen.len() == need.nodes as usize {
                            return true;
                        }
                    }
                }
            }
        }
        false
    }

    pub(super) fn might_fit(&self, need: &Need) -> bool {
        self.layout.pools_of(need).map(|pool| self.shelves.count(pool)).sum::<u32>() >= need.nodes
    }
}
