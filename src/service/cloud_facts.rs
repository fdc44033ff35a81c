//! Turns the cloud's answers, which speak in names, into the engine's events, which speak in ids.

use super::Service;
use super::slurm_worker::Work;
use crate::cloud::FailureClass;
use crate::engine::{Event, NodeId, OpenAttempt, Serial, VmFact};
use crate::gce;
use crate::machines::Capacity;
use crate::report::Entry;
use crate::store::journal::{Intent, Query};
use crate::store::spool::Hook;
use crate::time::{Span, Time};

const RECALLED_DELETIONS: u32 = 1000;

impl Service {
    pub(super) fn take_listing(&mut self, as_of: Time, mut listing: gce::Listing) {
        self.note_strays(&listing.vms, &listing.unreachable);
        self.watch_cloud(&mut listing.vms, &listing.unreachable);
        self.set_health("Compute Engine", None);
        let vms = self.facts(&listing.vms);
        let unreachable: Vec<_> =
            listing.unreachable.iter().map(|zone| self.engine.zone_named(zone)).collect();
        self.step(Event::Listing { as_of, vms: &vms, unreachable: &unreachable });
        self.look_in_on_boots();
        self.prune_consoles();
    }

    pub(super) fn take_outcome(&mut self, serial: Serial, outcome: gce::Outcome) {
        if outcome.failure.as_ref().is_none_or(|failure| failure.class != FailureClass::Unknown) {
            self.withdrawals.remove(&serial);
            self.batch.closed.push(serial);
        }
        let vms = self.facts(&outcome.vms);
        self.boots.arrivals.extend(vms.iter().map(|fact| (fact.node, *fact)));
        let taken: Vec<NodeId> =
            outcome.taken.iter().filter_map(|name| self.engine.node_named(name)).collect();
        self.step(Event::Created { attempt: serial, vms: &vms, failure: outcome.failure, taken: &taken });
    }

    pub(super) fn take_inventory(&mut self, mut inventory: gce::Inventory) {
        self.note_strays(&inventory.vms, &[]);
        self.watch_cloud(&mut inventory.vms, &[]);
        let mut intents = self.journal.intents().unwrap_or_default();
        for found in inventory.queued {
            if intents.iter().all(|intent| intent.serial != found.serial) {
                intents.push(Intent::from(found));
            }
        }
        // Of two for one node, the newer stands.
        intents.sort_by_key(|intent| std::cmp::Reverse(intent.serial));
        self.batch.closed.extend(intents.iter().map(|intent| intent.serial));
        let open = |intent: &Intent| OpenAttempt {
            serial: intent.serial,
            nodes: intent.nodes.iter().filter_map(|name| self.engine.node_named(name)).collect(),
            zone: self.engine.zone_named(&intent.zone),
            capacity: intent.capacity,
            sent_at: intent.sent_at,
        };
        let open: Vec<OpenAttempt> = intents.iter().map(open).collect();
        let vms = self.facts(&inventory.vms);
        self.set_health("Compute Engine", None);
        self.health.has_inventory = true;
        self.step(Event::Inventory { vms: &vms, open: &open });
        for fact in &vms {
            if let Ok(Some(boot)) = self.journal.boot(fact.id) {
                self.track(fact.node, boot);
            }
        }
        self.recall_boot_times();
        self.recall_deletions();
        self.read_spool();
        self.slurm.send(Work::Read { details: Vec::new() });
    }

    /// A VM that the last run had let go of need not sit out an orphan's grace period, and can serve no new job.
    fn recall_deletions(&mut self) {
        for kind in ["power_down", "delete", "hook"] {
            let query = Query { kind: Some(kind.into()), limit: RECALLED_DELETIONS, ..Query::default() };
            let query = Query { since: Some(Time::now() - Span::from_hours(1)), ..query };
            let lets_go =
                |entry: &Entry| entry.kind != "hook" || entry.reason.ends_with(Hook::Suspend.program());
            for entry in self.journal.events(&query).unwrap_or_default().into_iter().filter(lets_go) {
                let nodes: Vec<NodeId> =
                    entry.nodes.iter().filter_map(|name| self.engine.node_named(name)).collect();
                self.step(Event::Suspend { at: entry.at, nodes: &nodes });
            }
        }
    }

    fn facts(&mut self, vms: &[gce::Vm]) -> Vec<VmFact> {
        vms.iter().filter_map(|vm| self.fact(vm)).collect()
    }

    pub(super) fn fact(&mut self, vm: &gce::Vm) -> Option<VmFact> {
        let node = self.engine.node_named(&vm.name)?;
        let zone = self.engine.zone_named(&vm.zone);
        if vm.block.as_ref() != self.blocks.get(&node) {
            self.blocks.remove(&node);
            self.blocks.extend(vm.block.clone().map(|block| (node, block)));
        }
        let pool = self.engine.fleet().place_of(node).0;
        let rungs = &self.engine.pool(pool).rungs;
        // The label says which rung made it, unless the policy has changed since; then the name must do.
        let suits = |rung: &usize| {
            let reference = rungs.get(*rung).and_then(|rung| rung.reservation.as_ref());
            reference.is_some_and(|wanted| {
                wanted.future || vm.reservation.as_ref().is_none_or(|name| *name == wanted.name)
            })
        };
        let candidates = vm.rung.map(usize::from).into_iter().chain(0..rungs.len()).filter(suits);
        let reservation = candidates
            .filter(|_| vm.capacity == Capacity::Reservation)
            .find_map(|rung| self.engine.reservation_of(pool, rung, zone));
        Some(VmFact {
            node,
            zone,
            id: vm.id,
            status: vm.status,
            address: vm.address,
            capacity: vm.capacity,
            reservation,
            placement: vm.placement,
            created_at: vm.created_at.min(Time::now()),
            started_at: vm.started_at,
            expires_at: vm.expires_at,
            template: vm.template.as_deref().map(|name| self.engine.template_named(name)),
            machine_type: (!vm.machine_type.is_empty())
                .then(|| self.engine.machine_type_named(&vm.machine_type)),
            maintenance: vm.maintenance,
        })
    }
}

impl From<gce::Attempt> for Intent {
    fn from(attempt: gce::Attempt) -> Intent {
        let gce::Attempt { serial, names, zone, capacity, sent_at, .. } = attempt;
        Intent { serial, nodes: names, zone, capacity, sent_at }
    }
}
