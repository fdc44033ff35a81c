//! A second instance with a node's name. The one that Slurm talks to is bound, and the other is deleted.

use super::InstanceKey;
use crate::engine::Engine;
use crate::engine::event::{Detail, InstanceFact, NodeAddress, Power};
use crate::engine::fleet::NodeId;
use crate::engine::nodes::Stage;
use crate::engine::record::StopReason;
use crate::provider::VmStatus;
use crate::time::Time;

impl Engine {
    pub(super) fn add_unbound(&mut self, fact: InstanceFact, as_of: Time) {
        let key = self.insert_instance(fact, as_of);
        self.instances.unbound.insert((fact.node, key));
        self.mark_dirty(fact.node);
    }

    /// The node's unbound instances that are not being deleted.
    fn rivals(&self, id: NodeId) -> impl Iterator<Item = InstanceKey> + '_ {
        self.instances.unbound_of(id).filter(|key| self.instances[*key].deletion.is_none())
    }

    /// Whether the node might be running on another instance than the one that it binds.
    pub(in crate::engine) fn is_contested(&self, id: NodeId) -> bool {
        self.instances.has_unbound(id) && self.rivals(id).next().is_some()
    }

    /// Settles which instance the node binds. Returns false until a reading can tell.
    pub(in crate::engine) fn choose_instance(&mut self, id: NodeId) -> bool {
        let Some((fresh, detail)) = self.poll_detail(id) else { return false };
        for rival in self.rivals(id).collect::<Vec<_>>() {
            let node = &self.nodes[id];
            match node.stage {
                Stage::NoInstance { .. } if node.request.is_none() => {
                    self.bind(rival);
                    self.note_adoption(id);
                }
                Stage::NoInstance { .. } | Stage::Deleting { .. } => {}
                stage => {
                    let Some(bound) = stage.instance() else { continue };
                    if self.should_replace(bound, rival, detail) {
                        self.instances.unbound.insert((id, bound));
                        self.unbind(id);
                        self.bind(rival);
                    }
                }
            }
        }
        let is_settled = !matches!(self.nodes[id].stage, Stage::NoInstance { .. } | Stage::Deleting { .. });
        if is_settled && !self.is_frozen(id) {
            for loser in self.rivals(id).collect::<Vec<_>>() {
                self.delete(&fresh, loser, StopReason::Duplicate);
            }
        }
        if is_settled {
            self.correct_address(id, detail.address);
        }
        true
    }

    fn should_replace(&self, bound: InstanceKey, rival: InstanceKey, detail: Detail) -> bool {
        let (bound, rival) = (&self.instances[bound].fact, &self.instances[rival].fact);
        let node = &self.nodes[bound.node];
        let rival_is_in_use = match detail.address {
            _ if node.view.power != Power::On => false,
            NodeAddress::Ip(address) => match rival.address {
                Some(own) => own == address,
                // A listing may leave an address out.
                None => bound.address.is_some_and(|other| other != address),
            },
            // A restart has made Slurm forget the address, but not when its slurmd's machine booted.
            NodeAddress::Placeholder | NodeAddress::Name => {
                let gap = |fact: &InstanceFact| Some((fact.started_at? - detail.booted_at?).millis().abs());
                gap(rival).is_some_and(|own| gap(bound).is_none_or(|other| own < other))
            }
        };
        let bound_has_stopped =
            matches!(node.stage, Stage::Stopped { .. }) && !self.has_booted_since_stop(bound.node);
        rival.status != VmStatus::Stopped && (rival_is_in_use || bound_has_stopped)
    }
}
