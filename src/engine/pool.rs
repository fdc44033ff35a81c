//! What the engine keeps for one pool, and how a policy becomes that.

use std::sync::Arc;

use super::Engine;
use super::block::Block;
use super::breaker::BreakerState;
use super::fleet::{MachineTypeId, NodeId, PoolId, ReservationId, ZoneId, index_by};
use super::idle::Learner;
use super::node::{Node, Role};
use super::reservation::Slots;
use crate::machines::Capacity;
use crate::policy::{Policy, Pool};
use crate::time::{Span, Time};

#[derive(Debug)]
pub(super) struct PoolState {
    pub config: Arc<Pool>,
    pub rungs: Arc<[RungPlan]>,
    /// Every partition that it is in gives each job fresh VMs.
    pub exclusive: bool,
    pub many_zones: bool,
    pub resume_timeout: Span,
    /// Slurm lists at least one of its nodes.
    pub known_to_slurm: bool,
    /// VMs that any job may get, by zone.
    pub anchors: Vec<u32>,
    pub block: Block,
    pub breaker: BreakerState,
    /// When the last idle VM that costs money is due to go.
    pub paid_idle_until: Time,
    pub boot_times: super::stragglers::BootTimes,
    pub learner: Option<Box<Learner>>,
    pub spares_change_at: Time,
    pub upkeep: super::upkeep::UpkeepState,
    /// Why it may have no new VM that costs money.
    pub capped: Option<Arc<str>>,
    pub dirty: bool,
}
index_by!(PoolId, PoolState);

/// A rung of the policy, in ids.
#[derive(Debug, PartialEq)]
pub(super) struct RungPlan {
    pub machine_type: MachineTypeId,
    pub sources: Vec<Source>,
}

/// One zone of a rung, with the rung's reservation there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Source {
    pub zone: ZoneId,
    pub reservation: Option<ReservationId>,
}

impl PoolState {
    pub fn role_of(&self, index: u32) -> Role {
        match index {
            _ if index < self.config.static_count => Role::Static,
            _ if index < self.config.size() => Role::Dynamic,
            _ => Role::Surplus,
        }
    }

    /// The zone with most of its reusable VMs, if it has any.
    pub fn home_zone(&self) -> Option<ZoneId> {
        let (zone, count) = self.anchors.iter().enumerate().rev().max_by_key(|(_, count)| **count)?;
        (*count > 0).then_some(ZoneId(zone as u16))
    }

    pub fn reservations(&self) -> impl Iterator<Item = ReservationId> + '_ {
        self.rungs.iter().flat_map(|rung| &rung.sources).filter_map(|source| source.reservation)
    }

    pub fn keeps_idle(&self, reservation: ReservationId) -> bool {
        let mut rungs = self.rungs.iter().zip(&self.config.rungs);
        rungs.any(|(plan, rung)| {
            rung.keep_idle && plan.sources.iter().any(|s| s.reservation == Some(reservation))
        })
    }

    /// Whether a Spot VM must be kept from every job but the one that it was made for.
    pub fn guards_spot(&self) -> bool {
        self.config.mixes_spot() && !self.config.reuse
    }

    /// Whether the ladder must know a job's terms, or all of its nodes, before it chooses.
    pub fn needs_terms(&self) -> bool {
        self.config.mixes_spot()
            || self.config.has(Capacity::FlexStart)
            || self.config.placement.is_some()
            || (self.many_zones && self.home_zone().is_some())
    }
}

/// Whether VMs of one machine type get the same CPUs under both.
pub(super) fn same_cores(a: &Pool, b: &Pool) -> bool {
    (a.threads_per_core, a.visible_cores) == (b.threads_per_core, b.visible_cores)
}

impl Engine {
    /// Takes on a policy. A pool that it no longer names shrinks to nothing.
    pub(super) fn configure(&mut self, policy: Arc<Policy>) {
        for pool in self.pools.iter_mut().filter(|pool| policy.pool(&pool.config.name).is_none()) {
            pool.config = Arc::new(Pool {
                static_count: 0,
                dynamic_max: 0,
                min_idle: None,
                ..Pool::clone(&pool.config)
            });
        }
        for (index, config) in policy.pools.iter().enumerate() {
            let mut homes = policy.partitions.iter().filter(|home| home.pools.contains(&index)).peekable();
            let exclusive = homes.peek().is_some() && homes.all(|home| home.exclusive);
            let config = self.pool_in_force(config);
            self.configure_pool(&config, exclusive, policy.slurm.resume_timeout);
        }
        for index in 0..self.nodes.len() {
            let id = NodeId(index as u32);
            let (pool, place) = self.fleet.place_of(id);
            self.nodes[id].role = self.pools[pool].role_of(place);
            self.touch(id);
        }
        self.any_spares = policy.pools.iter().any(|pool| pool.min_idle.is_some());
        self.any_learner = policy.pools.iter().any(|pool| pool.auto_idle.is_some());
        self.fences_changed = true;
        self.policy = policy;
    }

    fn configure_pool(&mut self, config: &Pool, exclusive: bool, resume_timeout: Span) {
        let id = self.fleet.add_pool(&config.name);
        let mut rungs = Vec::new();
        for rung in &config.rungs {
            let mut sources = Vec::new();
            for zone in &rung.zones {
                let zone = self.fleet.add_zone(zone);
                let reservation =
                    rung.reservation.as_ref().map(|name| self.fleet.add_reservation(name, zone));
                if reservation.is_some_and(|id| usize::from(id.0) == self.reservations.len()) {
                    self.reservations.push(Slots::default());
                }
                sources.push(Source { zone, reservation });
            }
            self.fleet.add_template(&rung.template);
            rungs.push(RungPlan { machine_type: self.fleet.add_machine_type(&rung.machine_type), sources });
        }
        let learned = self.pools.get_mut(usize::from(id.0)).and_then(|old| old.learner.take());
        let first_zone = rungs[0].sources[0].zone;
        let mut state = PoolState {
            config: Arc::new(config.clone()),
            many_zones: rungs.iter().flat_map(|rung| &rung.sources).any(|source| source.zone != first_zone),
            rungs: rungs.into(),
            exclusive,
            resume_timeout,
            known_to_slurm: false,
            anchors: Vec::new(),
            block: Block::default(),
            breaker: BreakerState::default(),
            paid_idle_until: Time::LONG_AGO,
            boot_times: Default::default(),
            learner: Learner::for_pool(config, learned),
            spares_change_at: Time::NEVER,
            upkeep: Default::default(),
            capped: None,
            dirty: false,
        };
        if let Some(old) = self.pools.get_mut(usize::from(id.0)) {
            // An edit may have mended what blocked the pool, so only what the policy cannot change stays.
            state.resume_timeout = old.resume_timeout;
            state.known_to_slurm = old.known_to_slurm;
            state.anchors = std::mem::take(&mut old.anchors);
            if old.config.rungs == config.rungs && old.config.datasets == config.datasets {
                state.boot_times = std::mem::take(&mut old.boot_times);
            }
            state.breaker = std::mem::take(&mut old.breaker);
            (state.upkeep, state.capped) = (std::mem::take(&mut old.upkeep), old.capped.take());
            let ladder_changed = old.config.rungs != config.rungs;
            let cores_changed = !same_cores(&old.config, config);
            *old = state;
            self.touch_pool(id);
            if cores_changed {
                self.outdate_vms(id);
            }
            if ladder_changed {
                self.restart_ladders(id);
            }
        } else {
            self.pools.push(state);
            self.touch_pool(id);
        }
        self.touch_upkeep(id);
        for index in 0..config.size() {
            self.add_node(id, index);
        }
    }

    pub(super) fn add_node(&mut self, pool: PoolId, index: u32) -> NodeId {
        let id = self.fleet.add_node(pool, index);
        if id.0 as usize == self.nodes.len() {
            self.nodes.push(Node::new(pool, self.pools[pool].role_of(index)));
        }
        id
    }
}
