//! What people and the cloud do to a cluster during a fault run, and the mending of it all at the end.

use super::audit::Drain;
use super::case::{Case, ZONES};
use crate::engine::{self, Command, Mark, NodeId, NoteId, PoolId, Power, ZoneId};
use crate::machines::Capacity;
use crate::sim::client::Label;
use crate::sim::simulation::Simulation;
use crate::time::{Span, Time};
use crate::world::{Death, Delay, Event, Faults, Order, QuotaEntry, StockEntry, TimingFile};

const PLENTY: u32 = 1000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Mishap {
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
}

impl Mishap {
    /// With its name and weight.
    pub const ALL: [(Mishap, &str, u32); 17] = [
        (Mishap::Crash, "crash", 4),
        (Mishap::CrashWithoutJournal, "crash without the journal", 3),
        (Mishap::Reload, "reload with other counts", 2),
        (Mishap::AdminDrain, "admin's drain", 3),
        (Mishap::AdminResume, "admin's resume", 3),
        (Mishap::AdminPowerDown, "admin's power_down", 1),
        (Mishap::AdminPowerUp, "admin's power_up", 1),
        (Mishap::BreakerReset, "breaker reset", 1),
        (Mishap::Cancel, "job cancelled during boot", 4),
        (Mishap::Kill, "VM stopped, deleted or hung", 3),
        (Mishap::Maintenance, "host maintenance", 1),
        (Mishap::Stray, "stray VM with our labels", 1),
        (Mishap::Outage, "outage", 2),
        (Mishap::Unreachable, "unreachable zone", 1),
        (Mishap::Stock, "change of stock", 4),
        (Mishap::Image, "broken image", 1),
        (Mishap::Grant, "early grant", 1),
    ];
}

impl Case {
    pub fn pause(&mut self) -> Span {
        Span::from_millis(self.dice.roll(1..=2 * self.mean_pause.millis() as u32).into())
    }

    fn any_node(&mut self, sim: &Simulation) -> NodeId {
        NodeId(self.dice.roll(1..=sim.service.engine.fleet().node_count() as u32) - 1)
    }

    /// A VM with a node's name that runs no slurmd. Returns whether it could be made.
    fn plant(&mut self, sim: &mut Simulation, id: NodeId, label: Label) -> bool {
        let zones = sim.service.engine.fleet().zone_count() as u32;
        let zone = sim.client.zone(ZoneId(self.dice.roll(1..=zones) as u16 - 1));
        let (name, world) = (sim.client.name_of(id), &mut sim.client.world);
        let machine_type = world.machine_type("n2-standard-2");
        let order = Order { zone, spec: world.spec(machine_type, Capacity::OnDemand), payload: label };
        world.insert(sim.now, &order, name, Span::ZERO, None).is_ok()
    }

    pub fn plant_foreign_vms(&mut self, sim: &mut Simulation) {
        while self.dice.chance(0.15) {
            let id = self.any_node(sim);
            if self.plant(sim, id, Label::default()) {
                sim.audit().coverage.count("feature", "foreign VM");
            }
        }
    }

    pub fn strike(&mut self, sim: &mut Simulation) {
        let mut lot = self.dice.roll(1..=Mishap::ALL.iter().map(|entry| entry.2).sum());
        let drawn = Mishap::ALL.iter().position(|entry| {
            lot = lot.saturating_sub(entry.2);
            lot == 0
        });
        if let Some((mishap, name, _)) =
            drawn.filter(|index| self.enabled >> index & 1 == 1).map(|index| Mishap::ALL[index])
        {
            let (id, now) = (self.any_node(sim), sim.now);
            sim.audit().tell(now, || format!("mishap, if it applies: {name} ({id:?})"));
            if self.inflict(sim, mishap, id) {
                sim.audit().coverage.count("fault", name);
            }
        }
    }

    /// Returns whether the mishap applied.
    fn inflict(&mut self, sim: &mut Simulation, mishap: Mishap, id: NodeId) -> bool {
        let (view, running) = (sim.cluster.node(id).view(), sim.service.is_running());
        let (vm, pool) =
            (sim.service.engine.fleet().node_name(id), sim.service.engine.fleet().place_of(id).0);
        let (dice, zone) = (&mut self.dice, ZONES[id.0 as usize % ZONES.len()].to_owned());
        match mishap {
            Mishap::Crash | Mishap::CrashWithoutJournal => {
                let most = dice.pick(&[5, 60, 600]);
                crash(sim, dice.seconds(0..=most), matches!(mishap, Mishap::Crash));
            }
            Mishap::Reload if running => {
                sim.audit().upkeep.taken.clear();
                sim.reload(self.resized());
            }
            Mishap::BreakerReset if running => sim.tell(engine::Event::ResetBreaker(pool)),
            Mishap::AdminDrain => {
                sim.cluster.obey(&Command::RestoreDrain(NoteId(id.0)), id);
                sim.audit().nodes[id.0 as usize].drain.get_or_insert(Drain::Unseen);
            }
            Mishap::AdminResume if matches!(view.mark, Mark::Admin(_)) => sim.lift_drain(id),
            Mishap::AdminPowerDown if view.power == Power::On => sim.cluster.obey(&Command::PowerDown, id),
            Mishap::AdminPowerUp if view.power == Power::Off && view.mark == Mark::None => {
                sim.cluster.obey(&Command::PowerUp, id);
            }
            Mishap::Cancel if !sim.cluster.configuring().is_empty() => {
                let jobs = sim.cluster.configuring();
                return sim.cluster.cancel(jobs[id.0 as usize % jobs.len()].id.0);
            }
            Mishap::Stray => {
                sim.audit().nodes[id.0 as usize].had_stray = true;
                return self.plant(sim, id, Label { ours: true, ..Label::default() });
            }
            Mishap::Kill => {
                return apply(
                    sim,
                    Event::Kill { vm, how: dice.pick(&[Death::Stop, Death::Delete, Death::Hang]) },
                );
            }
            Mishap::Maintenance => {
                sim.audit().threaten(id);
                let (starts_in, lasts) = (dice.seconds(0..=120), dice.seconds(10..=300));
                return apply(sim, Event::Maintenance { vm, starts_in, lasts, can_reschedule: false });
            }
            Mishap::Outage => return apply(sim, Event::Outage { lasts: dice.seconds(5..=400) }),
            Mishap::Unreachable => {
                return apply(sim, Event::Unreachable { zone, lasts: dice.seconds(5..=400) });
            }
            Mishap::Stock => {
                let capacity = Some(dice.pick(&[Capacity::FlexStart, Capacity::Spot, Capacity::OnDemand]));
                let count = dice.pick(&[0, 0, 2, PLENTY]);
                return apply(sim, Event::Stock(StockEntry { zone, capacity, machine_type: None, count }));
            }
            Mishap::Image => return apply(sim, image(sim, pool, dice.chance(0.7))),
            Mishap::Grant => return apply(sim, Event::Grant {}),
            Mishap::Reload
            | Mishap::BreakerReset
            | Mishap::AdminResume
            | Mishap::AdminPowerDown
            | Mishap::AdminPowerUp
            | Mishap::Cancel => return false,
        }
        true
    }

    /// From now on nothing goes wrong, and the cloud has room for everything.
    pub fn mend(&self, sim: &mut Simulation) {
        let now = sim.now;
        sim.noise.odds.fill(0.0);
        sim.audit().tell(now, || "the faults stop".into());
        sim.audit().misconfigured.clear();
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
        for zone in ZONES.map(str::to_owned) {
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
            cloud.quota.iter().map(|quota| Event::Quota(QuotaEntry { limit: PLENTY, ..quota.clone() })),
        );
        self.missing_reservations.iter().for_each(|entry| sim.client.world.add_reservation(now, entry));
        let reservations = cloud.reservation.iter().chain(&self.missing_reservations);
        events
            .extend(reservations.map(|entry| Event::Reservation { name: entry.name.clone(), count: PLENTY }));
        let templates = sim.service.engine.fleet().templates();
        events.extend(templates.map(|name| Event::Template { name: name.to_owned(), never_boots: false }));
        for event in events {
            apply(sim, event);
        }
        let world = &mut sim.client.world;
        let foreign: Vec<_> = world.vms().into_iter().filter(|vm| !vm.payload.ours).map(|vm| vm.id).collect();
        foreign.into_iter().for_each(|vm| world.die(now, vm, Death::Delete));
    }
}

fn apply(sim: &mut Simulation, event: Event) -> bool {
    sim.client.world.apply(sim.now, &event).is_ok()
}

fn image(sim: &Simulation, pool: PoolId, never_boots: bool) -> Event {
    Event::Template { name: sim.service.engine.pool(pool).template.clone(), never_boots }
}

fn crash(sim: &mut Simulation, downtime: Span, keeps_journal: bool) {
    sim.crash(downtime, keeps_journal);
    let audit = sim.audit();
    audit.withdrawn.clear();
    // The live service works a cap out again from the ledger.
    audit.upkeep.capped.clear();
    if !keeps_journal {
        audit.upkeep.forget();
    }
    audit.read_at = Time::LONG_AGO;
    for drain in audit.nodes.iter_mut().filter_map(|node| node.drain.as_mut()) {
        *drain = if keeps_journal && *drain != Drain::Unseen { Drain::Seen } else { Drain::Unseen };
    }
}
