//! What an instance counts for elsewhere: in its stock, placement group and pool, and in Slurm.
//!
//! The footprint follows from the instance and its node's stage, and only [`Engine::update_footprint`] changes
//! those counts. So an observation that corrects an instance corrects them all.

use std::mem::replace;
use std::net::Ipv4Addr;

use super::{InstanceKey, Reuse};
use crate::engine::Engine;
use crate::engine::fleet::{RequestId, StockId};
use crate::provider::Maintenance;
use crate::time::{Span, Time};

/// Jobs end this long before their instance does, so that Slurm can clean up.
const EXPIRY_MARGIN: Span = Span::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::engine) struct Footprint {
    pub stock: Option<StockId>,
    pub placement: Option<RequestId>,
    /// The rest holds only while the instance may run jobs.
    pub reusable: bool,
    pub address: Option<Ipv4Addr>,
    pub expiry_cutoff: Option<Time>,
    /// Host maintenance that has not begun.
    pub notice: Option<Maintenance>,
}

/// From when no job may run on an instance. Rounded down, so that instances granted together share one time.
pub(in crate::engine) fn expiry_cutoff(expires_at: Time) -> Time {
    Time::from_secs((expires_at - EXPIRY_MARGIN).secs() / 10 * 10)
}

impl Engine {
    pub(in crate::engine) fn footprint_of(&self, key: InstanceKey) -> Footprint {
        let instance = &self.instances[key];
        let (fact, stage) = (&instance.fact, self.nodes[instance.fact.node].stage);
        let bound = Footprint { stock: fact.stock, placement: fact.placement, ..Footprint::default() };
        match stage {
            _ if stage.instance() != Some(key) => Footprint::default(),
            _ if stage.live_instance().is_none() => bound,
            _ => Footprint {
                reusable: instance.reuse == Reuse::AnyJob,
                address: fact.address,
                expiry_cutoff: fact.expires_at.map(expiry_cutoff),
                notice: fact.maintenance.filter(|notice| !notice.ongoing),
                ..bound
            },
        }
    }

    pub(in crate::engine) fn update_footprint(&mut self, key: InstanceKey) {
        let new = self.footprint_of(key);
        let old = replace(&mut self.instances[key].footprint, new);
        if old == new {
            return;
        }
        let fact = self.instances[key].fact;
        let (id, pool) = (fact.node, self.nodes[fact.node].pool);
        if old.stock != new.stock {
            old.stock.inspect(|stock| _ = self.stocks[*stock].members.remove(&id));
            new.stock.inspect(|stock| _ = self.stocks[*stock].members.insert(id));
        }
        if old.placement != new.placement {
            new.placement.inspect(|group| self.placements.join(*group, pool, fact.location, fact.class, 1));
            self.leave_placement(old.placement, 1);
        }
        if old.reusable != new.reusable {
            let (counts, at) = (&mut self.pools[pool].reusable, usize::from(fact.location.0));
            counts.resize(counts.len().max(at + 1), 0);
            counts[at] = counts[at] + u32::from(new.reusable) - u32::from(old.reusable);
        }
        if old.expiry_cutoff != new.expiry_cutoff {
            let by_expiry = &mut self.instances.by_expiry;
            if let Some(at) = old.expiry_cutoff
                && by_expiry.get_mut(&at).is_some_and(|nodes| nodes.remove(&id) && nodes.is_empty())
            {
                by_expiry.remove(&at);
            }
            new.expiry_cutoff.inspect(|at| _ = by_expiry.entry(*at).or_default().insert(id));
            self.reservations_changed = true;
        }
        if old.notice != new.notice {
            self.set_notice(id, new.notice);
        }
        if old.address != new.address {
            self.move_address(key, old.address, new.address);
        }
        self.mark_dirty(id);
    }

    fn move_address(&mut self, key: InstanceKey, old: Option<Ipv4Addr>, new: Option<Ipv4Addr>) {
        old.inspect(|address| _ = self.instances.by_address.remove(address));
        if let Some(address) = new {
            // A provider hands an address on only when its holder has gone, though we may not have heard.
            if let Some(holder) = self.instances.by_address.get(&address).copied() {
                self.instances[holder].fact.address = None;
                self.update_footprint(holder);
                self.out.inspect(self.instances[holder].fact.target());
            }
            self.instances.by_address.insert(address, key);
        }
        let id = self.instances[key].fact.node;
        // An instance that was found may be a stray, and the node's real one at a provider that is still unread.
        let may_be_stray = self.instances[key].used && self.has_unread_provider();
        if !self.is_contested(id) && !may_be_stray {
            self.out.addresses.push((id, new));
        }
    }
}
