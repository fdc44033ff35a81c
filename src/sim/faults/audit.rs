//! Checks each action of the engine, and each change that follows, against the truth in both models.
//!
//! The numbers are those of the design's invariants. The first violation is kept.

use std::collections::BTreeSet;
use std::mem::{Discriminant, discriminant};

use super::{Coverage, Violation};
use crate::engine::{
    Action, Command, Create, Engine, Mark, NodeId, NodeView, Outcome, PoolId, Power, Record, Serial,
    VmTarget, What,
};
use crate::sim::client::Client;
use crate::sim::cluster::Cluster;
use crate::time::{Span, Time};
use crate::world::{Cause, Change, Happened, VmId, VmRef};

/// More requests about one node than this, in one minute, are a retry without a bound.
const MAX_REQUESTS_A_MINUTE: u32 = 60;

/// What the service can know of a drain that an admin wants kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Drain {
    /// No reading has shown it, or what was stored of it has been lost.
    Unseen,
    Seen,
    /// A reading has shown that a suspension cleared it.
    Cleared,
}

#[derive(Clone, Default)]
pub(super) struct NodeNotes {
    pub drain: Option<Drain>,
    /// Someone planted a VM of this name with our labels, and nothing tells it from the real one.
    pub had_stray: bool,
    recorded_at: Time,
    last_command: Option<Discriminant<Command>>,
    requests: (Time, u32),
}

#[derive(Default)]
pub struct Audit {
    pub violation: Option<Violation>,
    pub(super) coverage: Coverage,
    pub(super) nodes: Vec<NodeNotes>,
    /// Pools whose first rung is misconfigured.
    pub(super) misconfigured: Vec<PoolId>,
    pub(super) withdrawn: BTreeSet<Serial>,
    pub(super) read_at: Time,
    recorded_attempts: BTreeSet<Serial>,
    /// VMs that the engine has decided to delete, and that the cloud has stopped.
    pub(super) deleted: BTreeSet<u64>,
    stopped: BTreeSet<VmId>,
    /// Everything that happens, for someone who is looking into a seed.
    pub(super) story: Option<Vec<String>>,
    pub(super) upkeep: super::upkeep::Truth,
    last_views: Vec<NodeView>,
}

impl Audit {
    pub fn new(nodes: usize) -> Audit {
        Audit {
            nodes: vec![NodeNotes::default(); nodes],
            last_views: vec![NodeView::default(); nodes],
            ..Audit::default()
        }
    }

    pub(super) fn tell(&mut self, at: Time, text: impl FnOnce() -> String) {
        if let Some(story) = self.story.as_mut().filter(|_| self.violation.is_none()) {
            story.push(format!("{}.{:03} {}", at.clock(), at.millis() % 1000, text()));
        }
    }

    pub(super) fn require(&mut self, holds: bool, invariant: u8, at: Time, what: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(Violation { invariant, at, what: what() });
        }
    }

    pub fn see_reading(&mut self, as_of: Time, views: &[(NodeId, NodeView)]) {
        if as_of < self.read_at {
            return;
        }
        self.read_at = as_of;
        for &(id, view) in views {
            if std::mem::replace(&mut self.last_views[id.0 as usize], view) != view {
                self.tell(as_of, || format!("read {id:?} {}", describe(view)));
            }
            self.upkeep.see(id, view);
            let Some(drain) = &mut self.nodes[id.0 as usize].drain else { continue };
            *drain = match (*drain, view.mark, view.power) {
                (_, Mark::Admin(_), _) => Drain::Seen,
                (Drain::Seen, Mark::None, Power::Off | Power::PoweringDown) => Drain::Cleared,
                // Suspended and started again unobserved, which looks just as if the admin had resumed it.
                (Drain::Seen, Mark::None, _) => Drain::Unseen,
                (drain, ..) => drain,
            };
        }
    }

    pub fn see_action(
        &mut self,
        now: Time,
        action: &Action,
        engine: &Engine,
        cluster: &Cluster,
        client: &Client,
    ) {
        match action {
            Action::Record(record) => self.see_record(now, record, engine),
            Action::ReadSlurm { .. } | Action::ReadJobs => {}
            _ => self.tell(now, || format!("{action:?}")),
        }
        self.see_upkeep(now, action, engine, cluster);
        match action {
            Action::Slurm(command, nodes) => {
                nodes.iter().for_each(|&(id, _)| self.see_command(now, command, id, cluster))
            }
            Action::Create(create) => self.see_create(now, create, engine),
            Action::Delete(targets) => {
                targets.iter().for_each(|&target| self.see_delete(now, target, cluster, client))
            }
            Action::Withdraw(serial) => drop(self.withdrawn.insert(*serial)),
            _ => {}
        }
    }

    fn see_record(&mut self, now: Time, record: &Record, engine: &Engine) {
        let reason = || record.what.reason(engine.fleet());
        self.tell(now, || {
            format!("record {} {:?} {:?}: {}", record.what.kind(), record.nodes, record.jobs, reason())
        });
        self.coverage.count("record", record.what.kind());
        for &id in &record.nodes {
            self.nodes[id.0 as usize].recorded_at = now;
            self.coverage.count("node state", engine.node_status(id).state.name());
        }
        if let What::Attempt(step) = &record.what {
            self.recorded_attempts.extend(step.serial);
            self.coverage.count("outcome", step.outcome.name());
            if step.outcome == Outcome::Created {
                self.coverage.count("capacity", step.capacity.name());
            }
        }
    }

    /// Host maintenance stopped the VM, and it came back while it was being deleted.
    fn was_given_up(&self, vm: VmId) -> bool {
        self.stopped.contains(&vm) && self.deleted.contains(&vm.0)
    }

    fn count_request(&mut self, now: Time, id: NodeId) {
        let (since, count) = &mut self.nodes[id.0 as usize].requests;
        if now - *since > Span::from_mins(1) {
            (*since, *count) = (now, 0);
        }
        *count += 1;
        let bounded = *count <= MAX_REQUESTS_A_MINUTE;
        self.require(bounded, 7, now, || {
            format!("over {MAX_REQUESTS_A_MINUTE} requests about {id:?} in a minute")
        });
    }

    fn see_command(&mut self, now: Time, command: &Command, id: NodeId, cluster: &Cluster) {
        self.count_request(now, id);
        let (node, notes) = (cluster.node(id), &mut self.nodes[id.0 as usize]);
        // A drain is restored alongside whatever else is being repeated.
        let repeated = !matches!(command, Command::RestoreDrain(_))
            && notes.last_command.replace(discriminant(command)) == Some(discriminant(command));
        let (explained, drain) = (repeated || notes.recorded_at == now, notes.drain);
        self.require(explained, 7, now, || format!("{command:?} for {id:?} has no recorded reason"));
        match command {
            Command::Fail { .. } if let Some(vm) = node.slurmd().filter(|vm| !self.was_given_up(*vm)) => {
                self.require(cluster.running_on(id).is_empty(), 1, now, || {
                    format!("{id:?} was failed under a job")
                });
                let condemned = self.deleted.contains(&vm.0);
                self.require(node.view().down || condemned, 5, now, || {
                    format!("{id:?} was failed, though its VM is well")
                });
            }
            Command::Resume | Command::Reopen => {
                let theirs = matches!(node.view().mark, Mark::Admin(_))
                    || drain.is_some_and(|one| one != Drain::Unseen);
                self.require(!theirs, 2, now, || format!("an admin's drain on {id:?} was lifted"));
            }
            _ => {}
        }
    }

    fn see_create(&mut self, now: Time, create: &Create, engine: &Engine) {
        let (attempt, pool, fleet) = (&create.attempt, engine.pool(create.pool), engine.fleet());
        let explained = self.recorded_attempts.remove(&attempt.serial);
        self.require(explained, 7, now, || "a create has no recorded reason".into());
        for &id in &attempt.nodes {
            self.count_request(now, id);
            let (home, index) = fleet.place_of(id);
            self.require(home == create.pool && index < pool.size(), 3, now, || {
                format!("{id:?} is beyond its pool's size")
            });
        }
        let rung = &pool.rungs[create.rung];
        let allowed = rung.kind == attempt.capacity
            && rung.zones.iter().any(|zone| zone == fleet.zone_name(attempt.zone))
            && rung.reservation.as_ref() == create.reservation.map(|id| fleet.reservation(id).0);
        self.require(allowed, 6, now, || format!("the policy does not allow {create:?}"));
        // Under a cap, a paid rung is passed over without being asked.
        let fell_through = create.rung > 0
            && !self.upkeep.capped.contains(&create.pool)
            && self.misconfigured.contains(&create.pool);
        self.require(!fell_through, 6, now, || {
            format!("a configuration error fell through to {}", rung.kind)
        });
        if create.placement.is_some() {
            self.coverage.count("feature", "placement");
        }
        if attempt.capacity == crate::machines::Capacity::FlexStart && attempt.nodes.len() > 1 {
            self.coverage.count("feature", "resize request");
        }
    }

    fn see_delete(&mut self, now: Time, target: VmTarget, cluster: &Cluster, client: &Client) {
        let (id, node) = (target.node, cluster.node(target.node));
        self.count_request(now, id);
        if !self.deleted.insert(target.id) {
            return;
        }
        self.check_unused(now, id, VmId(target.id), cluster);
        let NodeNotes { recorded_at, had_stray, last_command, .. } = self.nodes[id.0 as usize];
        self.require(recorded_at == now, 7, now, || format!("the deletion of {id:?} has no recorded reason"));
        let vm = client.world.get(client.zone(target.zone), client.name_of(id));
        let will_register =
            vm.is_some_and(|vm| vm.powered && !vm.booted && !vm.boot_fails && node.accepts(vm.powered_on_at));
        let awaited = node.view().power == Power::PoweringUp && !node.view().down && !had_stray;
        // A renewal bars the boots before it. Of a stopped VM that starts after it, nobody can know.
        let barred =
            self.stopped.contains(&VmId(target.id)) && last_command == Some(discriminant(&Command::PowerUp));
        self.require(!(will_register && awaited) || barred, 5, now, || {
            format!("{id:?} lost the VM that it was waiting for")
        });
    }

    pub fn see_change(&mut self, change: &Change, cluster: &Cluster, client: &Client) {
        let at = change.at;
        match change.what {
            Happened::Created(vm) => self.see_new_vm(at, vm, client),
            Happened::Stopped { vm, .. } => drop(self.stopped.insert(vm.id)),
            Happened::PoweredOff { vm, cause: Cause::Deleted | Cause::Reset } => {
                self.see_power_off(at, vm, cluster, client)
            }
            Happened::PoweredOff { cause: Cause::Preempted, .. } => {
                self.coverage.count("fault", "preemption")
            }
            Happened::PoweredOff { cause: Cause::Expired, .. } => self.coverage.count("fault", "expiry"),
            Happened::PoweredOff { cause: Cause::Died, .. } => self.coverage.count("fault", "dead VM"),
            Happened::Gone { cause: Cause::NeverCreated, .. } => {
                self.coverage.count("fault", "VM listed but never made")
            }
            Happened::Running(vm) if client.world.vm(vm.id).is_some_and(|vm| vm.boot_fails) => {
                self.coverage.count("fault", "VM that never boots");
            }
            _ => {}
        }
        self.tell(at, || {
            let about = |event: &str, vm: VmRef| {
                let (node, zone) = (client.node_named(vm.name), client.world.zone_name(vm.zone));
                format!("cloud: {event} {:?} of {node:?} in {zone}", vm.id)
            };
            match change.what {
                Happened::Created(vm) => about("created", vm),
                Happened::Running(vm) => about("running", vm),
                Happened::Booted(vm) => about("booted", vm),
                Happened::PoweredOff { vm, cause } => about(&format!("powered off ({cause:?})"), vm),
                Happened::Gone { vm, .. } => about("gone", vm),
                other => format!("cloud: {other:?}"),
            }
        });
    }

    fn see_new_vm(&mut self, at: Time, vm: VmRef, client: &Client) {
        let world = &client.world;
        let made =
            world.zones().filter_map(|zone| world.get(zone, vm.name)).filter(|vm| vm.payload.serial != 0);
        self.require(made.count() <= 1, 3, at, || format!("{} has two VMs", world.text(vm.name)));
    }

    fn see_power_off(&mut self, at: Time, vm: VmRef, cluster: &Cluster, client: &Client) {
        let name = client.world.text(vm.name);
        let ours = client.world.vm(vm.id).is_none_or(|vm| vm.payload.ours);
        self.require(ours, 2, at, || format!("the foreign VM {name} was touched"));
        if let Some(id) = client.node_named(vm.name).filter(|_| !self.was_given_up(vm.id)) {
            self.check_unused(at, id, vm.id, cluster);
        }
    }

    fn check_unused(&mut self, at: Time, id: NodeId, vm: VmId, cluster: &Cluster) {
        if cluster.node(id).slurmd() == Some(vm) {
            self.require(cluster.running_on(id).is_empty(), 1, at, || {
                format!("{id:?} was deleted under a job")
            });
            let view = cluster.node(id).view();
            self.require(view.down || view.drain, 5, at, || format!("{id:?} was deleted while in service"));
        }
    }
}

pub(super) fn describe(view: NodeView) -> String {
    let NodeView { power, busy, down, drain, mark, unresponsive, stopping, renewing, .. } = view;
    let flags = [
        (busy, "busy"),
        (down, "down"),
        (drain, "drain"),
        (unresponsive, "silent"),
        (stopping, "stopping"),
        (renewing, "renewing"),
    ];
    let set: Vec<&str> = flags.into_iter().filter_map(|(set, name)| set.then_some(name)).collect();
    format!("{power:?} {set:?} mark {mark:?}")
}
