//! The faults and checks of maintenance, rollouts, repairs, holds, pauses and caps.
//!
//! They come in the even seeds, and have dice of their own, so a seed can be replayed without them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Audit;
use super::case::Dice;
use crate::engine::{
    Action, Command, Engine, Event, JobOrder, Mark, NodeId, NodeView, Operation, PoolId, Power, RolloutState,
    RolloutStep, SiteWindow, StopReason, Urge, What,
};
use crate::machines::Capacity;
use crate::policy::Policy;
use crate::policy::upkeep::Share;
use crate::sim::cluster::Cluster;
use crate::sim::simulation::Simulation;
use crate::time::Time;
use crate::world;

pub(super) const MISHAPS: [&str; 12] = [
    "maintenance of a pool",
    "maintenance of a node",
    "cancelled maintenance",
    "maintenance start",
    "site's window",
    "new template",
    "broken new template",
    "rollout paused or reversed",
    "failed health check",
    "hold or release",
    "pause or unpause",
    "budget cap",
];

/// What operators have asked for, and what the engine has taken out of service of its own accord.
#[derive(Default)]
pub(super) struct Truth {
    pub paused: bool,
    holds: BTreeMap<NodeId, Time>,
    pub capped: BTreeSet<PoolId>,
    pub taken: BTreeSet<NodeId>,
    /// Nodes that have had a window, so that their jobs may be requeued.
    pub threatened: BTreeSet<NodeId>,
    /// VMs whose maintenance the engine has asked for.
    pub sent: BTreeSet<u64>,
}

impl Truth {
    /// The service has lost what it stored.
    pub fn forget(&mut self) {
        (self.paused, self.holds) = (false, BTreeMap::new());
    }

    pub fn see(&mut self, id: NodeId, view: NodeView) {
        let serving = view.power == Power::On && !view.drain && !view.stopping;
        if serving || matches!(view.mark, Mark::Admin(_)) {
            self.taken.remove(&id);
        }
    }
}

pub(super) fn policy_lines(dice: &mut Dice) -> String {
    let response = dice.pick(&["ahead", "ahead", "ahead", "fence", "drain", "toolkit", "none"]);
    let age = if dice.chance(0.2) { "max_age = '25m'\n" } else { "" };
    format!(
        "{age}max_unavailable = {}\nrepair = {{ report_faulty = {}, alarm_at = {} }}\n\
         maintenance = {{ response = '{response}', signal = 'USR1', signal_lead = '90s', requeue_lead = '30s' }}\n",
        dice.roll(1..=2),
        dice.chance(0.5),
        dice.roll(1..=4),
    )
}

pub(super) fn strike(sim: &mut Simulation, dice: &mut Dice) {
    let name = dice.pick(&MISHAPS);
    let id = NodeId(dice.roll(1..=sim.service.engine.fleet().node_count() as u32) - 1);
    let (now, ready) = (sim.now, sim.service.is_running() && sim.service.engine.is_ready());
    sim.audit().tell(now, || format!("mishap, if it applies: {name} ({id:?})"));
    if inflict(sim, dice, name, id) || (ready && operate(sim, dice, name, id)) {
        sim.audit().coverage.count("fault", name);
    }
}

/// What happens whether or not the service runs. Returns whether it did.
fn inflict(sim: &mut Simulation, dice: &mut Dice, name: &str, id: NodeId) -> bool {
    let fleet = sim.service.engine.fleet();
    let whole_pool = name == "maintenance of a pool";
    let nodes: Vec<NodeId> =
        if whole_pool { fleet.nodes_of(fleet.place_of(id).0).collect() } else { vec![id] };
    let (starts_in, lasts, can_reschedule) =
        (dice.seconds(0..=900), dice.seconds(10..=400), dice.chance(0.7));
    let mut applied = false;
    for id in nodes {
        let vm = sim.service.engine.fleet().node_name(id);
        let event = match name {
            "failed health check" => {
                return sim.cluster.node(id).slurmd().is_some() && sim.cluster.report_sick(id);
            }
            "cancelled maintenance" => world::Event::CancelMaintenance { vm },
            "maintenance of a pool" | "maintenance of a node" => {
                sim.audit().threaten(id);
                world::Event::Maintenance { vm, starts_in, lasts, can_reschedule }
            }
            _ => return false,
        };
        applied |= sim.client.world.apply(sim.now, &event).is_ok();
    }
    applied
}

fn operate(sim: &mut Simulation, dice: &mut Dice, name: &str, id: NodeId) -> bool {
    let (now, pool) = (sim.now, sim.service.engine.fleet().place_of(id).0);
    let nodes: Vec<NodeId> = sim.service.engine.fleet().nodes_of(pool).collect();
    let operation = match name {
        "maintenance start" => {
            let urge = dice.pick(&[Urge::WhenIdle, Urge::AfterItsJobs]);
            Operation::StartMaintenance { nodes, urge, max_unavailable: None }
        }
        "site's window" => {
            let (starts, number) = (now + dice.seconds(0..=400), now.millis() as u32);
            sim.audit().upkeep.threatened.extend(&nodes);
            let ends = starts + dice.seconds(10..=300);
            Operation::Schedule(SiteWindow {
                id: number,
                nodes,
                starts,
                ends,
                reason: "work".into(),
                begun: false,
            })
        }
        "new template" | "broken new template" => {
            let template = format!("{}-{}", sim.service.engine.fleet().pool_name(pool), name.len());
            let never_boots = name == "broken new template";
            let _ =
                sim.client.world.apply(now, &world::Event::Template { name: template.clone(), never_boots });
            let mut policy = Policy::clone(&sim.service.policy);
            let stated = &mut policy.pools[usize::from(pool.0)];
            let old = std::mem::replace(&mut stated.template, template.clone());
            stated
                .rungs
                .iter_mut()
                .filter(|rung| rung.template == old)
                .for_each(|rung| rung.template = template.clone());
            sim.reload(Arc::new(policy));
            Operation::Rollout(
                pool,
                RolloutStep::Start { canaries: Some(dice.roll(0..=2)), max_unavailable: None },
            )
        }
        "rollout paused or reversed" => {
            Operation::Rollout(pool, dice.pick(&[RolloutStep::Pause, RolloutStep::Reverse]))
        }
        "hold or release" => {
            let (until, truth) =
                (dice.chance(0.8).then(|| now + dice.seconds(30..=600)), &mut sim.audit().upkeep);
            truth.holds.insert(id, until.unwrap_or(now));
            truth.taken.remove(&id);
            Operation::Hold(vec![id], until)
        }
        "pause or unpause" => {
            let truth = &mut sim.audit().upkeep;
            truth.paused = !truth.paused && dice.chance(0.6);
            Operation::Pause(truth.paused)
        }
        "budget cap" => {
            let capped = &mut sim.audit().upkeep.capped;
            let reason = (!capped.remove(&pool) && capped.insert(pool)).then(|| "the budget is spent".into());
            sim.tell(Event::Capped { pool, reason });
            return true;
        }
        _ => return false,
    };
    sim.tell(Event::Operate(operation));
    true
}

impl Simulation {
    fn pool_ids(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.setup.policy.pools.len() as u16).map(PoolId)
    }

    /// Operators lift every restraint, and see each rollout through. Returns whether all are done.
    pub(super) fn finish_upkeep(&mut self) -> bool {
        let truth = &mut self.audit().upkeep;
        (truth.paused, truth.capped) = (false, BTreeSet::new());
        self.tell(Event::Operate(Operation::Pause(false)));
        let mut done = true;
        for pool in self.pool_ids() {
            self.tell(Event::Capped { pool, reason: None });
            let engine = &self.service.engine;
            let status = engine.pool_status(pool);
            let outdated = engine.fleet().nodes_of(pool).any(|id| engine.node_status(id).outdated);
            let stalled = status.rollout.as_ref().map_or(outdated, |rollout| {
                rollout.reversed
                    || (!rollout.is_running() && (outdated || rollout.state != RolloutState::Done))
            });
            done &= !stalled && !status.rollout.is_some_and(|rollout| rollout.is_running());
            if stalled {
                let step = RolloutStep::Start { canaries: None, max_unavailable: None };
                self.tell(Event::Operate(Operation::Rollout(pool, step)));
            }
            if status.health_alarm {
                self.tell(Event::ResetBreaker(pool));
            }
        }
        done
    }
}

impl Audit {
    /// The node has been given a window, so its jobs may be requeued.
    pub fn threaten(&mut self, id: NodeId) {
        self.upkeep.threatened.insert(id);
    }

    pub(super) fn see_upkeep(&mut self, now: Time, action: &Action, engine: &Engine, cluster: &Cluster) {
        let (changes_cloud, touched) = match action {
            Action::Delete(targets) => {
                (true, targets.iter().filter(|t| !self.deleted.contains(&t.id)).copied().collect())
            }
            Action::Reset(vm)
            | Action::Start(vm)
            | Action::StartMaintenance(vm)
            | Action::ReportFaulty(vm) => (true, vec![*vm]),
            Action::Create(_) | Action::Sweep { .. } => (true, Vec::new()),
            _ => (false, Vec::new()),
        };
        self.require(!(changes_cloud && self.upkeep.paused), 8, now, || format!("{action:?} during a pause"));
        for id in touched.iter().map(|target| target.node) {
            let held = self.upkeep.holds.get(&id).is_some_and(|until| *until > now);
            self.require(!held || self.nodes[id.0 as usize].had_stray, 8, now, || {
                format!("{action:?} on a held node")
            });
        }
        match action {
            Action::Create(create) if create.attempt.capacity != Capacity::Reservation => {
                self.require(!self.upkeep.capped.contains(&create.pool), 6, now, || {
                    "a VM was bought under a cap".into()
                });
            }
            Action::StartMaintenance(vm) | Action::ReportFaulty(vm) => {
                let view = cluster.node(vm.node).view();
                self.require((view.drain || view.down) && !view.busy, 1, now, || {
                    format!("{action:?} on a node in service")
                });
                if self.upkeep.sent.insert(vm.id) && matches!(action, Action::StartMaintenance(_)) {
                    self.take_out(now, vm.node, engine);
                }
            }
            Action::Record(record)
                if matches!(record.what, What::PowerDown(StopReason::Rollout | StopReason::Age)) =>
            {
                record.nodes.iter().for_each(|id| self.take_out(now, *id, engine));
            }
            Action::Slurm(Command::Down(_), nodes) => {
                for &(id, _) in nodes.iter().filter(|(id, _)| cluster.node(*id).slurmd().is_some()) {
                    let spared = cluster.running_on(id).is_empty();
                    self.require(spared, 1, now, || format!("{id:?} was downed under a job"));
                }
            }
            Action::Job(job, JobOrder::Requeue | JobOrder::Signal(_)) => {
                let exposed =
                    self.upkeep.threatened.iter().any(|id| cluster.running_on(*id).contains(&job.0));
                let running = cluster.running().iter().any(|other| other.id == *job);
                self.require(exposed || !running, 1, now, || {
                    format!("{job:?} was disturbed, with no window ahead")
                });
            }
            _ => {}
        }
    }

    /// Only static nodes are counted: a dynamic one is available again as soon as it is off.
    fn take_out(&mut self, now: Time, id: NodeId, engine: &Engine) {
        let pool = engine.fleet().place_of(id).0;
        let Share::Count(limit) = engine.pool(pool).upkeep.max_unavailable else { return };
        self.upkeep.taken.insert(id);
        let counts = |other: &&NodeId| {
            engine.fleet().place_of(**other).0 == pool && engine.node_status(**other).is_static
        };
        let out = self.upkeep.taken.iter().filter(counts).count() as u32;
        self.require(out <= limit, 9, now, || {
            format!("with {id:?}, {out} nodes are out; max_unavailable is {limit}")
        });
    }
}
