//! The decisions: `(now, event) → actions`. No I/O, no clock, no iteration over a hash map.
//!
//! An event updates what is known and marks what it touched. Each marked node, pool and demand is then
//! reviewed against that knowledge alone, so a lost, late or repeated event changes nothing for good.
//! Whatever could harm a job waits for a reading of Slurm, and is decided in the step that brings it.

mod absence;
mod action;
mod address;
mod attempt;
mod block;
mod breaker;
mod cooldown;
mod demand;
mod duplicate;
mod event;
mod exposure;
mod faulty;
mod fleet;
mod idle;
mod inventory;
mod ladder;
mod maintenance;
mod memory;
mod node;
mod observe;
mod operator;
mod outbox;
mod placement;
mod pool;
mod powered_off;
mod powered_on;
mod powering_up;
mod record;
mod repair;
mod reservation;
mod review;
mod rollout;
mod settle;
mod snapshot;
mod spares;
mod stragglers;
mod upkeep;
mod vm;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use action::{Action, Command, Create, Fence, JobOrder, Premise, Purpose, VmTarget};
pub use breaker::{BreakerCause, OpenBreaker};
pub use event::{
    Detail, Event, Exemption, Job, LineFit, Mark, NodeAddress, NodeView, OpenAttempt, Power, Reading,
    RunningJob, Terms, VmFact,
};
pub use exposure::{Exposure, SiteWindow, is_at_risk};
pub use fleet::{
    Fleet, JobId, MachineTypeId, NodeId, NoteId, PoolId, ReservationId, Serial, TemplateId, ZoneId,
};
pub use idle::Lessons;
pub use maintenance::Urge;
pub use memory::{Memory, VmMemory};
pub use operator::Operation;
pub use record::{Note, Outcome, Record, Remark, StopReason, What};
pub use rollout::{Rollout, RolloutState, RolloutStep};
pub use snapshot::{MaintenanceStage, NodeState, ReservationStatus};
pub use stragglers::BOOTS_REMEMBERED;
#[cfg(test)]
pub use {record::Try, snapshot::PoolStatus};

use crate::policy::{Policy, Pool};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Node(NodeId),
    Demand(demand::DemandId),
    /// Ask again how an attempt ended.
    Attempt(Serial),
    Pool(PoolId),
    Upkeep(PoolId),
    SiteWindows,
    /// Read the running jobs.
    Jobs,
    Duplicates,
    Sweep,
}

#[derive(Debug)]
pub struct Engine {
    policy: Arc<Policy>,
    fleet: Fleet,
    now: Time,
    nodes: Vec<node::Node>,
    pools: Vec<pool::PoolState>,
    reservations: Vec<reservation::Slots>,
    demands: BTreeMap<demand::DemandId, demand::Demand>,
    attempts: BTreeMap<Serial, attempt::Attempt>,
    cooldowns: cooldown::Cooldowns,
    placements: placement::Placements,
    duplicates: BTreeMap<(NodeId, ZoneId), duplicate::Duplicate>,
    /// Nodes by the time at which their VMs expire.
    expiries: BTreeMap<Time, BTreeSet<NodeId>>,
    /// Host maintenance that has not begun.
    notices: BTreeMap<NodeId, crate::cloud::Maintenance>,
    watch: exposure::Watch,
    paused_since: Option<Time>,
    /// What an earlier run knew of VMs, until the inventory shows them.
    recalled: Vec<(NodeId, VmMemory)>,
    address_holders: FxHashMap<Ipv4Addr, NodeId>,
    requeues: demand::Requeues,
    last_serial: Serial,
    last_demand: u64,

    /// Some pool has a `min_idle`. Without one, a job's start or end need not look at its pool.
    any_spares: bool,
    /// The same, for a learned idle timeout.
    any_learner: bool,
    has_inventory: bool,
    /// Good listings so far.
    listings: u32,
    /// When the latest reading of Slurm began.
    read_at: Time,
    /// This step brought a reading that is recent enough to act on.
    reading_is_fresh: bool,

    timers: BinaryHeap<Reverse<(Time, Timer)>>,
    dirty_nodes: Vec<NodeId>,
    dirty_pools: Vec<PoolId>,
    dirty_upkeep: Vec<PoolId>,
    dirty_demands: VecDeque<demand::DemandId>,
    awaiting_reading: Vec<NodeId>,
    /// Nodes that need a VM and are in no demand yet.
    unassigned: Vec<NodeId>,
    fences_changed: bool,
    memory_changed: bool,
    out: outbox::Outbox,
}

impl Engine {
    pub fn new(policy: Arc<Policy>) -> Engine {
        let mut engine = Engine {
            policy: policy.clone(),
            fleet: Fleet::new(&policy.cluster),
            now: Time::LONG_AGO,
            nodes: Vec::new(),
            pools: Vec::new(),
            reservations: Vec::new(),
            demands: BTreeMap::new(),
            attempts: BTreeMap::new(),
            cooldowns: cooldown::Cooldowns::default(),
            placements: placement::Placements::default(),
            duplicates: BTreeMap::new(),
            expiries: BTreeMap::new(),
            notices: BTreeMap::new(),
            watch: exposure::Watch::default(),
            paused_since: None,
            recalled: Vec::new(),
            dirty_upkeep: Vec::new(),
            address_holders: FxHashMap::default(),
            requeues: demand::Requeues::default(),
            last_serial: 0,
            last_demand: 0,
            any_spares: false,
            any_learner: false,
            has_inventory: false,
            listings: 0,
            read_at: Time::LONG_AGO,
            reading_is_fresh: false,
            timers: BinaryHeap::new(),
            dirty_nodes: Vec::new(),
            dirty_pools: Vec::new(),
            dirty_demands: VecDeque::new(),
            awaiting_reading: Vec::new(),
            unassigned: Vec::new(),
            fences_changed: true,
            memory_changed: false,
            out: outbox::Outbox::default(),
        };
        engine.configure(policy);
        engine
    }

    /// Takes in one event, and appends what should be done to `actions`.
    pub fn step(&mut self, now: Time, event: Event<'_>, actions: &mut Vec<Action>) {
        self.now = self.now.max(now);
        self.reading_is_fresh = false;
        match event {
            Event::Tick => {}
            Event::Resume { at, nodes, jobs } => self.hear_resume(at, nodes, jobs),
            Event::Suspend { at, nodes } => self.hear_suspend(at, nodes),
            Event::Slurm(reading) => self.read(&reading),
            Event::ResumeTimeout { pool, timeout } => self.set_resume_timeout(pool, timeout),
            Event::Inventory { vms, open } => self.take_inventory(vms, open),
            Event::Listing { as_of, vms, unreachable } => self.take_listing(as_of, vms, unreachable),
            Event::Inspected { node, vm, found } => self.take_inspection(node, vm, found),
            Event::Created { attempt, vms, failure, taken } => self.settle(attempt, vms, failure, taken),
            Event::Deleted { node, zone, failure } => self.take_deletion(node, zone, failure),
            Event::Reservation { as_of, id, state } => self.take_reservation(as_of, id, state),
            Event::PastBoots { pool, boots } => {
                boots.iter().for_each(|boot| self.pools[pool].boot_times.add(*boot))
            }
            Event::Swept { clean } => self.take_sweep(clean),
            Event::Reload(policy) => {
                self.cooldowns = cooldown::Cooldowns::default();
                self.configure(policy);
            }
            Event::ResetBreaker(pool) => {
                self.close_breaker(pool, "an operator reset it");
                self.excuse_sickness(pool);
            }
            Event::Jobs { as_of, jobs } => self.take_jobs(as_of, jobs),
            Event::Operate(operation) => self.operate(operation),
            Event::Capped { pool, reason } => self.set_cap(pool, reason),
        }
        if self.is_ready() {
            self.fire_timers();
            self.review_all();
            self.publish_fences();
            self.drop_stale_timers();
        }
        self.out.flush(actions);
    }

    /// When to send [`Event::Tick`], if no other event comes first.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.peek().filter(|_| self.is_ready()).map(|Reverse((at, _))| *at)
    }

    /// Whether both the cloud and Slurm have been read.
    pub fn is_ready(&self) -> bool {
        self.has_inventory && self.read_at > Time::LONG_AGO
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn pool(&self, pool: PoolId) -> &Arc<Pool> {
        &self.pools[pool].config
    }

    /// The id of a node of ours, also one beyond its pool's size.
    pub fn node_named(&mut self, name: &str) -> Option<NodeId> {
        let (pool, index) = self.fleet.parse(name)?;
        Some(self.add_node(pool, index))
    }

    pub fn zone_named(&mut self, name: &str) -> ZoneId {
        self.fleet.add_zone(name)
    }

    pub fn template_named(&mut self, name: &str) -> TemplateId {
        self.fleet.add_template(name)
    }

    pub fn machine_type_named(&mut self, name: &str) -> MachineTypeId {
        self.fleet.add_machine_type(name)
    }

    fn next_serial(&mut self) -> Serial {
        self.last_serial = (self.last_serial + 1).max(self.now.millis().max(0) as u64 * 1024);
        self.last_serial
    }

    fn set_timer(&mut self, at: Time, timer: Timer) {
        self.timers.push(Reverse((at, timer)));
    }

    /// Nodes and demands keep only their earliest timer; the heap may hold later ones that they dropped.
    fn is_current(&self, at: Time, timer: Timer) -> bool {
        match timer {
            Timer::Node(id) => self.nodes[id].wake_at == at,
            Timer::Demand(id) => self.demands.get(&id).is_some_and(|demand| demand.wake_at == at),
            Timer::Upkeep(id) => self.pools[id].upkeep.wake_at == at,
            Timer::Jobs => self.watch.read_at == at,
            Timer::Attempt(_) | Timer::Pool(_) | Timer::SiteWindows | Timer::Duplicates | Timer::Sweep => {
                true
            }
        }
    }

    fn fire_timers(&mut self) {
        while let Some(&Reverse((at, timer))) = self.timers.peek().filter(|Reverse((at, _))| *at <= self.now)
        {
            self.timers.pop();
            if !self.is_current(at, timer) {
                continue;
            }
            match timer {
                Timer::Node(id) => {
                    self.nodes[id].wake_at = Time::NEVER;
                    self.touch(id);
                }
                Timer::Demand(id) => {
                    self.demands.entry(id).and_modify(|demand| demand.wake_at = Time::NEVER);
                    self.touch_demand(id);
                }
                Timer::Attempt(serial) => self.follow(serial),
                Timer::Pool(id) => self.touch_pool(id),
                Timer::Upkeep(id) => {
                    self.pools[id].upkeep.wake_at = Time::NEVER;
                    self.touch_upkeep(id);
                }
                Timer::SiteWindows => self.review_site_windows(),
                Timer::Jobs => self.ask_for_jobs(),
                Timer::Duplicates => self.out.read_slurm = true,
                Timer::Sweep => self.sweep(),
            }
        }
    }

    fn drop_stale_timers(&mut self) {
        while self.timers.peek().is_some_and(|&Reverse((at, timer))| !self.is_current(at, timer)) {
            self.timers.pop();
        }
    }
}
