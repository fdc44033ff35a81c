//! `min_idle`: keeps spare nodes warm ahead of demand.

use super::event::{LineFit, Mark, Power};
use super::fleet::{NodeId, PoolId};
use super::node::{Node, Role};
use super::{Engine, Timer};
use crate::time::Time;

/// How near a node is to taking a job at once. `None` if it could not take one.
fn readiness(node: &Node, may_start: bool) -> Option<u8> {
    let view = node.view;
    let open =
        view.mark == Mark::None && !view.stopping && node.failing.is_none() && node.kept_drain.is_none();
    if view.busy || !open || node.held_until.is_some() || node.role == Role::Surplus {
        return None;
    }
    // Nodes that cost nothing extra come first, and one that is a spare already before one that is not.
    let reserved = node.vm.as_ref().is_some_and(|vm| vm.fact.reservation.is_some());
    let dearness = if node.role == Role::Static { 0 } else { 2 - u8::from(reserved) };
    let rank = match view.power {
        Power::On
            if node.live_vm().is_some_and(|vm| node.role == Role::Static || !(vm.single_use && vm.used)) =>
        {
            dearness
        }
        Power::PoweringUp | Power::Requested => 3 + dearness,
        Power::Off if node.vm.is_none() && may_start && view.line == LineFit::Fits => 6 + dearness,
        Power::On | Power::Off | Power::PoweringDown | Power::Unknown => return None,
    };
    Some(rank * 2 + u8::from(!node.spare))
}

impl Engine {
    pub(super) fn touch_spares(&mut self, id: NodeId) {
        let pool = self.nodes[id].pool;
        if self.pools[pool].config.min_idle.is_some() {
            self.touch_pool(pool);
        }
    }

    /// Picks the spares. They are started if they are off, and not powered down for idleness.
    ///
    /// This looks at the whole pool whenever one of its nodes changes, but only in pools that keep spares.
    pub(super) fn review_spares(&mut self, pool: PoolId) {
        let state = &mut self.pools[pool];
        let (wanted, changes_at) =
            state.config.min_idle.as_ref().map_or((0, Time::NEVER), |spares| spares.at(self.now));
        if std::mem::replace(&mut state.spares_change_at, changes_at) != changes_at
            && changes_at != Time::NEVER
        {
            self.set_timer(changes_at, Timer::Pool(pool));
        }
        // What little a closed pool can still get is for jobs.
        let may_start = !self.is_closed(pool);
        let nodes: Vec<NodeId> = self.fleet.nodes_of(pool).collect();
        let mut ranked: Vec<(u8, NodeId)> =
            nodes.iter().filter_map(|&id| Some((readiness(&self.nodes[id], may_start)?, id))).collect();
        ranked.sort_unstable();
        let mut chosen: Vec<NodeId> = ranked.into_iter().take(wanted as usize).map(|(_, id)| id).collect();
        chosen.sort_unstable();
        for id in nodes {
            let spare = chosen.binary_search(&id).is_ok();
            if std::mem::replace(&mut self.nodes[id].spare, spare) != spare {
                self.touch(id);
            }
        }
    }
}
