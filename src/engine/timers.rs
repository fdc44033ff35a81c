//! Wake-ups. A `poll_…` method says whether something has come, and otherwise arranges to be asked again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Engine;
use super::capacity::{Demand, DemandId};
use super::fleet::{NodeId, PoolId, RequestId};
use crate::provider::ProviderId;
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Node(NodeId),
    Demand(DemandId),
    /// Ask again how a request ended.
    Request(RequestId),
    Pool(PoolId),
    Disruptions(PoolId),
    SiteWindows,
    /// Read the running jobs.
    Jobs,
    Collection(ProviderId),
}

pub(super) type Timers = BinaryHeap<Reverse<(Time, Timer)>>;

/// The earliest time at which its owner wants to wake. Later timers of that owner are stale, and are skipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Alarm(Time);

impl Default for Alarm {
    fn default() -> Alarm {
        Alarm(Time::NEVER)
    }
}

impl Alarm {
    pub fn at(self) -> Option<Time> {
        (self.0 != Time::NEVER).then_some(self.0)
    }

    pub fn set(&mut self, at: Time, timer: Timer, timers: &mut Timers) {
        if at < self.0 {
            self.0 = at;
            timers.push(Reverse((at, timer)));
        }
    }
}

impl Engine {
    /// When to send [`Event::Tick`](super::Event::Tick), if no other event comes first.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.peek().filter(|_| self.is_ready()).map(|Reverse((at, _))| *at)
    }

    pub(super) fn set_timer(&mut self, at: Time, timer: Timer) {
        self.timers.push(Reverse((at, timer)));
    }

    /// Whether `at` has come. If not, the node is reconciled when it does.
    pub(super) fn poll_time(&mut self, id: NodeId, at: Time) -> bool {
        if at > self.now {
            self.nodes[id].schedule.alarm.set(at, Timer::Node(id), &mut self.timers);
        }
        at <= self.now
    }

    /// Whether `at` has come. If not, the demand advances when it does.
    pub(super) fn poll_demand_time(&mut self, demand: &mut Demand, at: Time) -> bool {
        if at > self.now {
            demand.alarm.set(at, Timer::Demand(demand.id), &mut self.timers);
        }
        at <= self.now
    }

    /// Whether `at` has come. If not, the pool's disruptions are reconciled when it does.
    pub(super) fn poll_disruption_time(&mut self, pool: PoolId, at: Time) -> bool {
        if at > self.now {
            self.pools[pool].disruptions.alarm.set(at, Timer::Disruptions(pool), &mut self.timers);
        }
        at <= self.now
    }

    fn is_current(&self, at: Time, timer: Timer) -> bool {
        match timer {
            Timer::Node(id) => self.nodes[id].schedule.alarm.0 == at,
            Timer::Demand(id) => self.demands.get(&id).is_some_and(|demand| demand.alarm.0 == at),
            Timer::Disruptions(id) => self.pools[id].disruptions.alarm.0 == at,
            Timer::Jobs => self.jobs.watch.alarm.0 == at,
            Timer::Request(_) | Timer::Pool(_) | Timer::SiteWindows | Timer::Collection(_) => true,
        }
    }

    pub(super) fn fire_timers(&mut self) {
        while let Some(&Reverse((at, timer))) = self.timers.peek().filter(|Reverse((at, _))| *at <= self.now)
        {
            self.timers.pop();
            if !self.is_current(at, timer) {
                continue;
            }
            match timer {
                Timer::Node(id) => {
                    self.nodes[id].schedule.alarm = Alarm::default();
                    self.mark_dirty(id);
                }
                Timer::Demand(id) => {
                    self.demands.entry(id).and_modify(|demand| demand.alarm = Alarm::default());
                    self.mark_demand_dirty(id);
                }
                Timer::Request(id) => self.resolve_request(id),
                Timer::Pool(id) => self.mark_pool_dirty(id),
                Timer::Disruptions(id) => {
                    self.pools[id].disruptions.alarm = Alarm::default();
                    self.mark_disruptions_dirty(id);
                }
                Timer::SiteWindows => self.reconcile_site_windows(),
                Timer::Jobs => self.ask_for_jobs(),
                Timer::Collection(provider) => self.collect_garbage(provider),
            }
        }
    }

    pub(super) fn drop_stale_timers(&mut self) {
        while self.timers.peek().is_some_and(|&Reverse((at, timer))| !self.is_current(at, timer)) {
            self.timers.pop();
        }
    }
}
