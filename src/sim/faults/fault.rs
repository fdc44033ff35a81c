//! What people and the cloud do to a cluster during a fault run, and the end of all faults.

use super::audit::Drain;
use super::case::{ALL_ZONES, Case};
use crate::engine::{self, Command, DrainOwner, DrainReasonId, LocationId, NodeId, PoolId, Power};
use crate::machines::Capacity;
use crate::sim::provider::Label;
use crate::sim::simulation::Simulation;
use crate::time::Span;
use crate::world::{Death, Delay, Event, Faults, Order, QuotaEntry, StockEntry, TimingFile};

const PLENTY: u32 = 1000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Crash,
    CrashWithoutJournal,
    Reload,
    AdminDrain,
    AdminResume,
    AdminPowerDown,
    AdminPowerUp,
    BreakerReset,
    Cancel,
    Kill,
    Maintenance,
    Stray,
    Outage,
    Unreachable,
    Stock,
    Image,
    Grant,
    EditLadder,
    Suspend,
    LeavePartitions,
    RestartSlurm,
    ClockStep,
}

impl Fault {
    /// With its name and weight.
    pub const ALL: [(Fault, &str, u32); 22] = [
        (Fault::Crash, "crash", 4),
        (Fault::CrashWithoutJournal, "crash without the journal", 3),
        (Fault::Reload, "reload with other counts", 2),
        (Fault::AdminDrain, "admin's drain", 3),
        (Fault::AdminResume, "admin's resume", 3),
        (Fault::AdminPowerDown, "admin's power_down", 1),
        (Fault::AdminPowerUp, "admin's power_up", 1),
        (Fault::BreakerReset, "breaker reset", 1),
        (Fault::Cancel, "job cancelled during boot", 4),
        (Fault::Kill, "VM stopped, deleted or hung", 3),
        (Fault::Maintenance, "host maintenance", 1),
        (Fault::Stray, "stray VM with our labels", 1),
        (Fault::Outage, "outage", 2),
        (Fault::Unreachable, "unreachable zone", 1),
        (Fault::Stock, "change of stock", 4),
        (Fault::Image, "broken image", 1),
        (Fault::Grant, "early grant", 1),
        (Fault::EditLadder, "reload with another ladder", 2),
        (Fault::Suspend, "suspended job", 1),
        (Fault::LeavePartitions, "node in no partition", 1),
        (Fault::RestartSlurm, "restart of Slurm", 2),
        (Fault::ClockStep, "step of the clock", 1),
    ];
}

impl Case {
    pub fn next_gap(&mut self) -> Span {
        Span::from_millis(self.rng.roll(1..=2 * self.mean_gap.millis() as u32).into())
    }

    fn any_node(&mut self, sim: &Simulation) -> NodeId {
        NodeId(self.rng.roll(1..=sim.service.engine.fleet().node_count() as u32) - 1)
    }

    /// A VM with a node's name that runs no slurmd. Returns whether it could be made.
    fn plant(&mut self, sim: &mut Simulation, id: NodeId, label: Label) -> bool {
        let zones = sim.service.engine.fleet().location_count() as u32;
        let zone = sim.client.zone(LocationId(self.rng.roll(1..=zones) as u16 - 1));
        let (name, world) = (sim.client.name_of(id), &mut sim.client.world);
        let machine_type = world.machine_type("n2-standard-2");
        let order = Order { zone, spec: world.spec(machine_type, Capacity::OnDemand), payload: label };
        world.insert(sim.now, &order, name, Span::ZERO, None).is_ok()
    }

    pub fn plant_foreign_vms(&mut self, sim: &mut Simulation) {
        while self.rng.chance(0.15) {
            let id = self.any_node(sim);
            if self.plant(sim, id, Label::default()) {
                sim.audit().coverage.count("feature", "foreign VM");
            }
        }
    }

    pub fn strike(&mut self, sim: &mut Simulation) {
        let mut lot = self.rng.roll(1..=Fault::ALL.iter().map(|entry| entry.2).sum());
        let drawn = Fault::ALL.iter().position(|entry| {
            lot = lot.saturating_sub(entry.2);
            lot == 0
        });
        if let Some((fault, name, _)) =
            drawn.filter(|index| self.enabled >> index & 1 == 1).map(|index| Fault::ALL[index])
        {
            let (id, now) = (self.any_node(sim), sim.now);
            sim.audit().tell(now, || format!("fault, if it applies: {name} ({id:?})"));
            if self.inflict(sim, fault, id) {
                sim.audit().coverage.count("fault", name);
            }
        }
    }

    /// Returns whether the fault applied.
    fn inflict(&mut self, sim: &mut Simulation, fault: Fault, id: NodeId) -> bool {
        let (view, running) = (sim.cluster.node(id).view(), sim.service.is_running());
        let (vm, pool) =
            (sim.service.engine.fleet().node_name(id), sim.service.engine.fleet().place_of(id).0);
        let zones = &ALL_ZONES[..ALL_ZONES.len() - usize::from(!self.has_lab)];
        let zone = self.rng.pick(zones).to_owned();
        let rng = &mut self.rng;
        match fault {
            Fault::Crash | Fault::CrashWithoutJournal => {
                let most = rng.pick(&[5, 60, 600]);
                sim.crash(rng.seconds(0..=most), matches!(fault, Fault::Crash));
            }
            Fault::Reload if running => {
                sim.edit(self.resized());
            }
            Fault::EditLadder if running && !self.misconfigured.contains(&pool) => {
                let policy = self.with_other_ladder(&sim.service.policy, pool);
                sim.edit(policy);
            }
            Fault::Suspend => return sim.cluster.suspend_on(id, rng.seconds(5..=300)),
            Fault::LeavePartitions => sim.cluster.withhold(id, rng.chance(0.6)),
            Fault::RestartSlurm => {
                sim.service.slurm.down_until = sim.now + rng.seconds(1..=90);
                sim.cluster.forget_addresses();
            }
            Fault::ClockStep => sim.step_clock(rng.seconds(3..=7200) * rng.pick(&[1, -1])),
            Fault::BreakerReset if running => sim.tell(engine::Event::ResetBreaker(pool)),
            Fault::AdminDrain => {
                sim.cluster.obey(&Command::RestoreDrain(DrainReasonId(id.0)), id);
                let (now, notes) = (sim.now, &mut sim.audit().nodes[id.0 as usize]);
                if *notes.drain.get_or_insert(Drain::Unseen) == Drain::Unseen {
                    notes.drained_at = now;
                }
            }
            Fault::AdminResume if matches!(view.drain_owner, DrainOwner::Admin(_)) => sim.lift_drain(id),
            Fault::AdminPowerDown if view.power == Power::On => sim.cluster.obey(&Command::PowerDown, id),
            Fault::AdminPowerUp if view.power == Power::Off && view.drain_owner == DrainOwner::None => {
                sim.cluster.obey(&Command::PowerUp, id);
            }
            Fault::Cancel if !sim.cluster.configuring().is_empty() => {
                let jobs = sim.cluster.configuring();
                return sim.cluster.cancel(jobs[id.0 as usize % jobs.len()].id.0);
            }
            Fault::Stray => return self.plant(sim, id, Label { ours: true, ..Label::default() }),
            Fault::Kill => {
                return apply(
                    sim,
                    Event::Kill { vm, how: rng.pick(&[Death::Stop, Death::Delete, Death::Hang]) },
                );
            }
            Fault::Maintenance => {
                let (starts_in, lasts) = (rng.seconds(0..=120), rng.seconds(10..=300));
                return apply(sim, Event::Maintenance { vm, starts_in, lasts, can_reschedule: false });
            }
            Fault::Outage => return apply(sim, Event::Outage { lasts: rng.seconds(5..=400) }),
            Fault::Unreachable => {
                return apply(sim, Event::Unreachable { zone, lasts: rng.seconds(5..=400) });
            }
            Fault::Stock => {
                let capacity = Some(rng.pick(&[Capacity::FlexStart, Capacity::Spot, Capacity::OnDemand]));
                let count = rng.pick(&[0, 0, 2, PLENTY]);
                return apply(sim, Event::Stock(StockEntry { zone, capacity, machine_type: None, count }));
            }
            Fault::Image => return apply(sim, image(sim, pool, rng.chance(0.7))),
            Fault::Grant => return apply(sim, Event::Grant {}),
            Fault::Reload
            | Fault::EditLadder
            | Fault::BreakerReset
            | Fault::AdminResume
            | Fault::AdminPowerDown
            | Fault::AdminPowerUp
            | Fault::Cancel => return false,
        }
        true
    }

    /// From now on nothing goes wrong, and the cloud has room for everything.
    pub fn stop_faults(&self, sim: &mut Simulation) {
        let now = sim.now;
        sim.transport.odds.fill(0.0);
        sim.audit().tell(now, || "the faults stop".into());
        sim.audit().misconfigured.clear();
        sim.cluster.node_ids().for_each(|id| sim.cluster.withhold(id, false));
        sim.client.templates.clear();
        sim.client.may_read_reservations = true;
        let quickly = Some(Delay::Fixed(Span::from_secs(15)));
        let timing =
            TimingFile { provision: quickly, boot: quickly, flex_wait: quickly, ..TimingFile::default() };
        let mut events = vec![
            Event::Outage { lasts: Span::ZERO },
            Event::Faults(Faults::default()),
            Event::Timing(timing),
        ];
        for zone in ALL_ZONES.map(str::to_owned) {
            let stock = |kind| StockEntry {
                zone: zone.clone(),
                capacity: Some(kind),
                machine_type: None,
                count: PLENTY,
            };
            events.extend(
                [Capacity::FlexStart, Capacity::Spot, Capacity::OnDemand].map(stock).map(Event::Stock),
            );
            events.push(Event::Unreachable { zone, lasts: Span::ZERO });
        }
        let cloud = &self.setup.cloud;
        events.extend(
            cloud.stock.iter().map(|stock| Event::Stock(StockEntry { count: PLENTY, ..stock.clone() })),
        );
        events.extend(
            cloud.quota.iter().map(|quota| Event::Quota(QuotaEntry { limit: PLENTY, ..quota.clone() })),
        );
        self.missing_reservations.iter().for_each(|entry| sim.client.world.add_reservation(now, entry));
        let reservations = cloud.reservation.iter().chain(&self.missing_reservations);
        events
            .extend(reservations.map(|entry| Event::Reservation { name: entry.name.clone(), count: PLENTY }));
        let templates = sim.service.engine.fleet().revisions();
        events.extend(templates.map(|name| Event::Template { name: name.to_owned(), never_boots: false }));
        for event in events {
            apply(sim, event);
        }
        let world = &mut sim.client.world;
        let foreign: Vec<_> = world.vms().into_iter().filter(|vm| !vm.payload.ours).map(|vm| vm.id).collect();
        foreign.into_iter().for_each(|vm| world.die(now, vm, Death::Delete));
    }
}

impl Simulation {
    pub(super) fn edit(&mut self, policy: std::sync::Arc<crate::policy::Policy>) {
        self.reload(policy);
        if let Some(audit) = &mut self.audit {
            audit.truth.see_policy(&self.service.engine);
        }
    }
}

fn apply(sim: &mut Simulation, event: Event) -> bool {
    sim.client.world.apply(sim.now, &event).is_ok()
}

fn image(sim: &Simulation, pool: PoolId, never_boots: bool) -> Event {
    Event::Template { name: sim.service.engine.pool(pool).template.clone(), never_boots }
}
