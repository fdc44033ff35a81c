//! Counts reservations' free slots, and gets waiting jobs onto them before anything is paid for.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Engine;
use super::attempt::Order;
use super::demand::{Demand, DemandId};
use super::event::{Exemption, Mark, Power};
use super::fleet::{NodeId, PoolId, ReservationId, ZoneId, index_by};
use super::node::{Node, Role};
use super::pool::Source;
use super::record::{Note, Remark, StopReason, What};
use crate::cloud::{FailureClass, ReservationState};
use crate::time::{Span, Time};

/// How long a job waits for idle VMs to give up their slots.
const FREEING_PATIENCE: Span = Span::from_mins(5);
/// A reservation that seems to have room and refuses must not cost a job its place in the queue for ever.
const MAX_QUEUE_EXITS: u8 = 3;

#[derive(Debug)]
pub(super) struct Slots {
    /// As last read, adjusted by what we have done since.
    pub state: ReservationState,
    /// Nodes whose VMs are in it.
    pub members: BTreeSet<NodeId>,
    /// It has given us a VM or said that it is full, which tells where a reading may not.
    exists: bool,
    earmarked: u32,
    /// Slots asked for by open attempts. A reading cannot tell whether they are counted.
    in_flight: u32,
    changed_at: Time,
}
index_by!(ReservationId, Slots);

impl Default for Slots {
    fn default() -> Slots {
        let (state, members) = (ReservationState::Unknown, BTreeSet::new());
        Slots { state, members, exists: false, earmarked: 0, in_flight: 0, changed_at: Time::LONG_AGO }
    }
}

impl Slots {
    pub fn free(&self) -> Option<u32> {
        if let ReservationState::Ready { free, .. } = self.state { Some(free) } else { None }
    }

    fn set_free(&mut self, change: impl FnOnce(u32) -> u32, now: Time) {
        if let ReservationState::Ready { free, total, .. } = &mut self.state {
            *free = change(*free).min(*total);
        }
        self.changed_at = now;
    }
}

/// What a reservation holds out to a demand.
pub(super) enum Prospect {
    /// Only asking will tell.
    Unknown,
    Free(u32),
    /// VMs of ours are giving up enough slots.
    Soon,
    /// Enough reserved nodes have fallen idle, and only a requeue moves the job onto them.
    IdleNodes(Arc<str>),
    None(Remark),
}

fn is_idle(node: &Node) -> bool {
    let view = node.view;
    view.power == Power::On
        && !view.busy
        && !view.stopping
        && view.mark == Mark::None
        && !view.rebooting
        && view.exemption == Exemption::None
        && node.held_until.is_none()
}

impl Engine {
    pub(super) fn take_reservation(&mut self, as_of: Time, id: ReservationId, mut state: ReservationState) {
        let slots = &mut self.reservations[id];
        match (slots.state, state) {
            (ReservationState::Ready { .. }, ReservationState::Ready { .. })
                if slots.in_flight > 0 || as_of < slots.changed_at =>
            {
                return;
            }
            // One that has run its course is deleted, which is no typo.
            (ReservationState::Ready { ends_at: Some(end), .. }, ReservationState::Missing)
                if end <= self.now =>
            {
                state = ReservationState::Inactive;
            }
            (ReservationState::Inactive, ReservationState::Missing) => return,
            _ => {}
        }
        if std::mem::replace(&mut slots.state, state) != state {
            self.slots_changed();
        }
    }

    pub(super) fn take_slots(&mut self, id: ReservationId, count: u32) {
        let slots = &mut self.reservations[id];
        slots.in_flight += count;
        slots.set_free(|free| free.saturating_sub(count), self.now);
    }

    pub(super) fn settle_slots(&mut self, id: ReservationId, asked: u32, created: u32) {
        self.reservations[id].in_flight -= asked;
        self.reservations[id].exists |= created > 0;
        self.return_slots(id, asked.saturating_sub(created));
    }

    pub(super) fn return_slots(&mut self, id: ReservationId, count: u32) {
        self.reservations[id].set_free(|free| free + count, self.now);
        self.slots_changed();
    }

    pub(super) fn learn_from_refusal(&mut self, id: ReservationId, class: FailureClass, asked: u32) {
        let slots = &mut self.reservations[id];
        if class == FailureClass::ReservationFull {
            slots.exists = true;
            slots.set_free(|free| free.min(asked - 1), self.now);
        } else if class == FailureClass::ReservationMissing {
            (slots.state, slots.exists) = (ReservationState::Missing, false);
        }
    }

    fn slots_changed(&mut self) {
        self.look_again();
        for index in 0..self.pools.len() {
            let pool = PoolId(index as u16);
            if self.is_closed(pool) {
                self.touch_pool(pool);
            }
        }
    }

    /// Lets every waiting demand reconsider its reservations.
    pub(super) fn look_again(&mut self) {
        let waiting = |demand: &&Demand| {
            !demand.dirty && demand.attempt.is_none_or(|serial| self.attempts[&serial].is_queued())
        };
        for id in self.demands.values().filter(waiting).map(|demand| demand.id).collect::<Vec<DemandId>>() {
            self.touch_demand(id);
        }
    }

    pub(super) fn set_earmarks(&mut self, demand: &mut Demand, earmarks: Vec<(ReservationId, u32)>) {
        for &(id, count) in &earmarks {
            self.reservations[id].earmarked += count;
        }
        for (id, count) in std::mem::replace(&mut demand.earmarks, earmarks) {
            self.reservations[id].earmarked -= count;
        }
    }

    /// Free slots in all of a pool's reservations.
    pub(super) fn free_slots(&self, pool: PoolId) -> u32 {
        self.pools[pool].reservations().filter_map(|id| self.reservations[id].free()).sum()
    }

    /// Slots that others have a claim to: other demands' earmarks, and static nodes without a VM.
    fn promised(&self, demand: &Demand, id: ReservationId) -> u32 {
        let own: u32 = demand.earmarks.iter().filter(|(other, _)| *other == id).map(|(_, count)| count).sum();
        let pool = &self.pools[demand.pool];
        let first =
            pool.reservations().find(|other| self.reservations[*other].free().is_some_and(|free| free > 0));
        let mut statics = 0;
        if first == Some(id) && self.nodes[demand.nodes[0]].role != Role::Static {
            let waiting = |node: &&Node| {
                node.vm.is_none()
                    && node.attempt.is_none()
                    && node.kept_drain.is_none()
                    && node.view.power != Power::Unknown
            };
            let nodes = self.fleet.nodes_of(demand.pool).take(pool.config.static_count as usize);
            statics = nodes.map(|node| &self.nodes[node]).filter(waiting).count() as u32;
        }
        self.reservations[id].earmarked - own + statics
    }

    /// Free slots that the demand may take, if its job ends before the reservation does.
    fn available(&self, demand: &Demand, id: ReservationId) -> u32 {
        let free = self.reservations[id].free().filter(|_| !self.outlasts(demand, id)).unwrap_or(0);
        if free == 0 { 0 } else { free.saturating_sub(self.promised(demand, id)) }
    }

    fn outlasts(&self, demand: &Demand, id: ReservationId) -> bool {
        let ReservationState::Ready { ends_at: Some(end), .. } = self.reservations[id].state else {
            return false;
        };
        let limit = self.terms_of(demand).and_then(|terms| terms.limit).unwrap_or(Span::ZERO);
        self.now + self.pools[demand.pool].config.boot_allowance() + limit > end
    }

    /// Slots on earlier rungs, in the order's zone, that the job takes once the rest has been bought.
    ///
    /// Buying comes first because it is the part that can fail, and then nothing has to be undone.
    pub(super) fn spare_slots(&self, demand: &Demand, order: &Order) -> Vec<(ReservationId, u32)> {
        let pool = &self.pools[demand.pool];
        let mut spare = Vec::new();
        if !demand.atomic || pool.config.placement.is_some() {
            return spare;
        }
        let mut room = demand.nodes.len() as u32 - 1;
        for (index, plan) in pool.rungs[..order.rung].iter().enumerate() {
            for (slot, source) in plan.sources.iter().enumerate().filter(|(_, s)| s.zone == order.source.zone)
            {
                let Some(id) = source.reservation.filter(|_| demand.progress.tried[index] & (1 << slot) == 0)
                else {
                    continue;
                };
                let count = self.available(demand, id).min(room);
                if count > 0 && spare.iter().all(|(other, _)| *other != id) {
                    spare.push((id, count));
                    room -= count;
                }
            }
        }
        spare
    }

    /// The error, if none of a rung's zones has the reservation that it names. `absent` has a bit for each
    /// zone that told the demand so.
    pub(super) fn missing_reservation(
        &self,
        sources: &[Source],
        absent: u16,
        pin: Option<ZoneId>,
    ) -> Option<Arc<str>> {
        let reference = self.fleet.reservation(sources[0].reservation?).0;
        let (mut missing, mut unasked) = (Vec::new(), false);
        for (slot, source) in sources.iter().enumerate() {
            let slots = &self.reservations[source.reservation?];
            let unknown = slots.state == ReservationState::Unknown;
            if slots.state == ReservationState::Missing || (unknown && absent & (1 << slot) != 0) {
                missing.push(self.fleet.zone_name(source.zone));
            } else if unknown
                && !slots.exists
                && slots.members.is_empty()
                && pin.is_some_and(|zone| zone != source.zone)
            {
                unasked = true;
            } else {
                return None;
            }
        }
        (!missing.is_empty()).then(|| {
            let (project, zones) = (&reference.project, missing.join(" or "));
            let cure = if unasked {
                ", and other zones cannot be read; give its entry the reservation's zone"
            } else {
                ""
            };
            format!(
                "configuration error: project {project} has no reservation `{reference}` in {zones}{cure}"
            )
            .into()
        })
    }

    pub(super) fn prospect(&mut self, demand: &mut Demand, id: ReservationId, needed: u32) -> Prospect {
        let remark = |text: &str| Prospect::None(Remark::Text(text.into()));
        match self.reservations[id].state {
            ReservationState::Unknown => return Prospect::Unknown,
            ReservationState::Missing => return remark("it is not in this zone"),
            ReservationState::Inactive => return remark("it has not begun, or has ended"),
            ReservationState::Ready { .. } if self.outlasts(demand, id) => {
                return remark("it ends before the job would");
            }
            ReservationState::Ready { .. } => {}
        }
        let free = self.available(demand, id);
        if free >= needed {
            Prospect::Free(free)
        } else if self.free_up(demand, id, needed) {
            Prospect::Soon
        } else if self.fits_on_idle_nodes(demand, id) {
            Prospect::IdleNodes("reserved nodes have fallen idle; the job is requeued to use them".into())
        } else {
            Prospect::None(Remark::TooFew { free, needed })
        }
    }

    /// Releases idle VMs if, with those that are going anyway, that makes enough room.
    fn free_up(&mut self, demand: &mut Demand, id: ReservationId, needed: u32) -> bool {
        let slots = &self.reservations[id];
        let (mut leaving, mut idle) = (0, Vec::new());
        for &member in slots.members.iter().filter(|member| self.nodes[**member].role != Role::Static) {
            let node = &self.nodes[member];
            match node.live_vm() {
                Some(vm) if vm.stop.is_none() => idle.extend(is_idle(node).then_some(member)),
                Some(_) if node.view.busy => {}
                _ => leaving += 1,
            }
        }
        let (coming, promised) = (slots.free().unwrap_or(0) + leaving, self.promised(demand, id));
        let supply = (coming + idle.len() as u32).saturating_sub(promised);
        let since = demand.progress.freeing_since;
        if supply < needed || since.is_some_and(|since| since + FREEING_PATIENCE <= self.now) {
            if since.is_some()
                && demand.earmarks.iter().any(|(other, _)| *other == id)
                && demand.attempt.is_none()
            {
                self.set_earmarks(demand, Vec::new());
            }
            return false;
        }
        if !demand.atomic && (supply as usize) < demand.nodes.len() {
            self.split(demand, supply as usize, usize::MAX);
        }
        let wanted = if demand.atomic { needed } else { demand.nodes.len() as u32 };
        for &member in idle.iter().rev().take((wanted + promised).saturating_sub(coming) as usize) {
            self.vm_mut(member).stop = Some(StopReason::SlotWanted);
            self.touch(member);
        }
        self.set_earmarks(demand, vec![(id, wanted)]);
        if since.is_none() {
            let text =
                format!("idle VMs are giving up their slots in reservation {}", self.fleet.reservation(id).0);
            self.record_for(demand.pool, &demand.nodes, What::Note(Note::Waiting, text.into()));
        }
        let since = *demand.progress.freeing_since.get_or_insert(self.now);
        self.demand_due(demand, since + FREEING_PATIENCE);
        true
    }

    /// Nodes that were idle when Slurm placed the job did not suit it, so only later ones count.
    fn fits_on_idle_nodes(&self, demand: &Demand, id: ReservationId) -> bool {
        let first = &self.nodes[demand.nodes[0]];
        let movable = first.terms.is_some_and(|terms| terms.requeueable && !terms.exclusive)
            && first.job_id().is_some_and(|job| !self.requeues.contains(job))
            && (demand.atomic || demand.nodes.len() == 1);
        let suits =
            |node: &&Node| node.pool == demand.pool && is_idle(node) && node.idle_since > demand.since;
        let members = self.reservations[id].members.iter().map(|member| &self.nodes[*member]);
        movable && demand.served.is_empty() && members.filter(suits).count() >= demand.nodes.len()
    }

    /// For a queued demand: whether an earlier rung's slots are there to be taken now.
    pub(super) fn reserved_capacity_is_ready(&mut self, demand: &mut Demand) -> bool {
        let plans = self.pools[demand.pool].rungs.clone();
        let pin = self.pinned_zone(demand);
        for (index, plan) in plans.iter().enumerate().take(demand.progress.rung) {
            for source in plan.sources.iter().filter(|source| pin.is_none_or(|zone| zone == source.zone)) {
                let Some(id) = source.reservation else { continue };
                let needed = demand.nodes.len() as u32;
                match self.prospect(demand, id, needed) {
                    Prospect::Free(_) if demand.progress.queue_exits < MAX_QUEUE_EXITS => {
                        demand.progress.tried[index] = 0;
                        demand.progress.queue_exits += 1;
                        self.set_earmarks(demand, vec![(id, needed)]);
                        return true;
                    }
                    Prospect::IdleNodes(reason) => {
                        self.fail_demand(demand, &reason);
                        return true;
                    }
                    Prospect::Soon => return false,
                    Prospect::Free(_) | Prospect::Unknown | Prospect::None(_) => {}
                }
            }
        }
        false
    }
}
