//! Compact placement policies, and the sweep that removes them and flex-start's groups once unused.

use std::collections::BTreeMap;

use super::action::Action;
use super::demand::Demand;
use super::fleet::{PoolId, Serial, ZoneId};
use super::{Engine, Timer};
use crate::machines::Capacity;
use crate::policy::{Pool, Rung};
use crate::time::Span;

/// Lets the VMs of one job go before a single sweep follows them all.
const SWEEP_DELAY: Span = Span::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Placements {
    /// Those that hold a VM or are about to. An empty one is never used again.
    in_use: BTreeMap<Serial, Members>,
    sweep: Sweep,
    failed_sweeps: u32,
}

#[derive(Debug)]
struct Members {
    pool: PoolId,
    zone: ZoneId,
    count: u32,
    /// Flex-start's groups take a workload policy, which nothing else can share.
    shareable: bool,
}

#[derive(Debug, Default, PartialEq)]
enum Sweep {
    #[default]
    Done,
    Scheduled,
    Running {
        again: bool,
    },
}

impl Placements {
    pub fn join(&mut self, serial: Serial, pool: PoolId, zone: ZoneId, capacity: Capacity, count: u32) {
        let shareable = capacity != Capacity::FlexStart;
        self.in_use.entry(serial).or_insert(Members { pool, zone, count: 0, shareable }).count += count;
    }
}

impl Engine {
    /// Picks a policy with room for `count` more VMs, and holds that room.
    pub(super) fn choose_placement(
        &mut self,
        demand: &Demand,
        config: &Pool,
        rung: &Rung,
        zone: ZoneId,
        count: u32,
    ) -> Option<Serial> {
        let per_pool = config.placement?.per_pool;
        let limit = config.placement_limit(rung)?;
        if !per_pool && !demand.atomic {
            return None;
        }
        let has_room = |serial: &Serial| {
            let members = self.placements.in_use.get(serial);
            members.is_some_and(|m| {
                m.shareable && m.pool == demand.pool && m.zone == zone && m.count + count <= limit
            })
        };
        let job = self.nodes[demand.nodes[0]].job.as_ref().filter(|_| demand.atomic);
        let siblings = job.into_iter().flat_map(|job| &job.nodes);
        let of_job = siblings.filter_map(|id| self.nodes[*id].live_vm()?.fact.placement);
        let of_pool = self.placements.in_use.keys().copied().filter(|_| per_pool);
        let found = of_job.chain(of_pool).find(has_room).filter(|_| rung.kind != Capacity::FlexStart);
        let serial = found.unwrap_or_else(|| self.next_serial());
        self.placements.join(serial, demand.pool, zone, rung.kind, count);
        Some(serial)
    }

    /// VMs, or a request for them, have gone. What they used may now be litter.
    pub(super) fn leave_placement(&mut self, placement: Option<Serial>, count: u32, capacity: Capacity) {
        let mut litter = capacity == Capacity::FlexStart;
        if let Some((serial, members)) =
            placement.and_then(|serial| Some((serial, self.placements.in_use.get_mut(&serial)?)))
        {
            members.count = members.count.saturating_sub(count);
            if members.count == 0 {
                self.placements.in_use.remove(&serial);
                litter = true;
            }
        }
        if litter {
            self.schedule_sweep();
        }
    }

    pub(super) fn schedule_sweep(&mut self) {
        match self.placements.sweep {
            Sweep::Done => {
                self.placements.sweep = Sweep::Scheduled;
                let pause = SWEEP_DELAY * (1 << self.placements.failed_sweeps.min(9));
                self.set_timer(self.now + pause, Timer::Sweep);
            }
            Sweep::Scheduled => {}
            Sweep::Running { .. } => self.placements.sweep = Sweep::Running { again: true },
        }
    }

    pub(super) fn sweep(&mut self) {
        if self.paused_since.is_some() {
            self.placements.sweep = Sweep::Done;
            return;
        }
        self.placements.sweep = Sweep::Running { again: false };
        let keep = self.attempts.keys().chain(self.placements.in_use.keys()).copied().collect();
        let before = self.next_serial();
        self.out.others.push(Action::Sweep { before, keep });
    }

    pub(super) fn take_sweep(&mut self, clean: bool) {
        let again = std::mem::take(&mut self.placements.sweep) == Sweep::Running { again: true };
        self.placements.failed_sweeps = if clean { 0 } else { self.placements.failed_sweeps + 1 };
        if again || !clean {
            self.schedule_sweep();
        }
    }
}
