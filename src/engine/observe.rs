//! Facts from Slurm: readings, and the hooks, which are only hints.

use std::sync::Arc;

use super::Engine;
use super::event::{Job, Mark, NodeView, Power, Reading, Terms};
use super::fleet::{NodeId, PoolId};
use super::node::{Phase, Role};
use super::record::StopReason;
use crate::time::{Span, Time};

/// A reading that took longer than this informs, but nothing is done on the strength of it.
pub(super) const FRESH_FOR: Span = Span::from_secs(20);

impl Engine {
    pub(super) fn read(&mut self, reading: &Reading<'_>) {
        if reading.as_of < self.read_at {
            return;
        }
        self.read_at = reading.as_of;
        self.reading_is_fresh = self.now - reading.as_of <= FRESH_FOR;
        for &(id, view) in reading.nodes {
            let node = &mut self.nodes[id];
            if node.view == view || reading.as_of < node.view_floor {
                continue;
            }
            if node.steady && (NodeView { busy: view.busy, ..node.view }) == view {
                node.view.busy = view.busy;
                node.idle_since = reading.as_of;
                self.notice_load(id);
            } else {
                self.set_view(id, view, reading.as_of);
            }
        }
        self.claim(reading.jobs, true);
        for &(id, detail) in reading.details {
            let node = &mut self.nodes[id];
            node.detailed_at = reading.as_of;
            node.booted_at = detail.booted_at.unwrap_or(Time::LONG_AGO);
            node.idle_since =
                node.idle_since.max(detail.last_busy.unwrap_or(Time::LONG_AGO).min(reading.as_of));
            self.choose_between_duplicates(id, detail.address);
            self.correct_address(id, detail.address);
        }
        while let Some(id) = self.awaiting_reading.pop() {
            self.nodes[id].awaits_reading = false;
            self.touch(id);
        }
        self.review_duplicates();
    }

    fn set_view(&mut self, id: NodeId, view: NodeView, at: Time) {
        let node = &mut self.nodes[id];
        let old = std::mem::replace(&mut node.view, view);
        let first = old.power == Power::Unknown;
        if view.power != old.power {
            node.asked = None;
        }
        // A slurmd has answered, so a job may be running, and what was known against the node is out of date.
        if view.power == Power::On && !view.down && (old.power != Power::On || old.down) && !first {
            node.failing = None;
            node.vm.iter_mut().for_each(|vm| vm.seen_stopped = false);
        }
        if view.power != old.power || view.renewing {
            node.unproven_renewal = None;
        }
        if view.power == Power::PoweringUp && old.power != Power::PoweringUp && !first {
            node.resumed_at = at;
            node.oldest_boot = if node.vm.is_some() { at } else { Time::LONG_AGO };
            node.replacements = 0;
            node.summoned = false;
        }
        // The last run had let this VM go, so Slurm has resumed the node since, and will refuse its boot.
        if first && view.power == Power::PoweringUp && node.has_suspended_vm() {
            node.oldest_boot = node.oldest_boot.max(at);
        }
        node.mended &= view.unresponsive || view.power == Power::PoweringDown;
        if view.unresponsive && (!old.unresponsive || view.power != old.power || old.rebooting) {
            node.unresponsive_since = at;
        }
        if view.stopping && !view.busy && (!old.stopping || old.busy) {
            node.stoppable_since = at;
        }
        // A node that was up before we were has been idle for as long as Slurm says, once it is asked.
        if !first && (old.busy || old.power != Power::On) {
            node.idle_since = at;
        }
        let kept = match view.mark {
            Mark::Admin(note) => Some(note),
            Mark::Ours | Mark::Slurm | Mark::Mismatch | Mark::Reboot => node.kept_drain,
            Mark::None if view.wiped && matches!(old.mark, Mark::Admin(_)) => None,
            // A drain that ends with a suspension was not lifted by a person. The agent overwrites none.
            Mark::None | Mark::Unhealthy => {
                let suspended = matches!(view.power, Power::PoweringDown | Power::Off);
                let suspended_again =
                    old.stopping || (old.power, view.power) == (Power::Off, Power::PoweringDown);
                let was_marked_and_off = old.mark != Mark::None
                    && matches!(old.power, Power::PoweringDown | Power::Off)
                    && !suspended_again;
                // A job may take the node before the drain is back.
                let not_restored_yet = matches!(old.mark, Mark::None | Mark::Unhealthy) && !first;
                // Our failure of it ends in a suspension, which may pass between two readings.
                let failed = old.mark == Mark::Ours && old.down && old.stopping;
                node.kept_drain.filter(|_| not_restored_yet || failed || (suspended && !was_marked_and_off))
            }
        };
        self.memory_changed |= kept.is_some() || node.kept_drain.is_some();
        node.kept_drain = kept;
        let pool = node.pool;
        self.pools[pool].known_to_slurm |= view.power != Power::Unknown;
        if view.power == Power::Unknown {
            let known = self.fleet.nodes_of(pool).any(|other| self.nodes[other].view.power != Power::Unknown);
            self.pools[pool].known_to_slurm = known;
        }
        if view.busy && !old.busy {
            self.call_off_failure(id);
        }
        if view.mark == Mark::Mismatch && view.power == Power::On && old.mark != view.mark {
            self.block_for_mismatch(id);
        }
        self.judge_vm(id, old);
        if self.any_learner && view.busy != old.busy {
            self.learn_load(id);
        }
        if view.mark == Mark::Unhealthy
            && old.mark != view.mark
            && matches!(view.power, Power::On | Power::PoweringUp)
        {
            self.notice_sickness(id);
        }
        if self.pools[pool].config.min_idle.is_some()
            || (self.is_closed(pool) && (view.power != old.power || view.mark != old.mark))
        {
            self.touch_pool(pool);
        }
        self.touch(id);
    }

    /// Notes which job each booting node is for. `complete` says that `jobs` has all jobs of its nodes.
    fn claim(&mut self, jobs: &[Arc<Job>], complete: bool) {
        if jobs.is_empty() {
            return;
        }
        let mut claims: Vec<(NodeId, &Arc<Job>)> =
            jobs.iter().flat_map(|job| job.nodes.iter().map(move |node| (*node, job))).collect();
        if jobs.len() > 1 {
            claims.sort_by_key(|(node, job)| (*node, std::cmp::Reverse(job.nodes.len()), job.id));
        }
        for claims in claims.chunk_by(|a, b| a.0 == b.0) {
            let id = claims[0].0;
            let node = &mut self.nodes[id];
            node.company = Some(claims[0].1).filter(|job| job.nodes.len() > 1).cloned();
            let waiting = matches!(node.view.power, Power::Unknown | Power::Requested | Power::PoweringUp);
            if !waiting || (!complete && node.terms.is_some()) || (complete && self.read_at < node.view_floor)
            {
                continue;
            }
            let job = claims.iter().find(|(_, job)| Some(job.id) == node.job_id()).unwrap_or(&claims[0]).1;
            let terms = claims.iter().filter_map(|(_, job)| job.terms).reduce(strictest);
            let same_job = node.job_id() == Some(job.id);
            if same_job && node.terms == terms {
                continue;
            }
            let was_claimed = node.job.replace(job.clone()).is_some();
            (node.terms, node.claimed) = (terms, true);
            if was_claimed && !same_job {
                self.leave_demand(id);
                self.call_off_failure(id);
            }
            self.touch(id);
        }
    }

    pub(super) fn hear_resume(&mut self, at: Time, nodes: &[NodeId], jobs: &[Arc<Job>]) {
        for &id in nodes {
            let node = &mut self.nodes[id];
            if node.unproven_renewal.take_if(|sent| *sent <= at).is_some() {
                self.touch(id);
            }
            let node = &mut self.nodes[id];
            // A suspension and then a resumption: no reading may ever show that the node was off.
            // Nor does any show that a controller which had crashed resumed it again, under a VM that was booting.
            let overtaken =
                node.vm.as_ref().is_some_and(|vm| matches!(vm.phase, Phase::Booting { since } if since < at));
            if node.has_suspended_vm() || overtaken {
                node.oldest_boot = node.oldest_boot.max(at);
                self.touch(id);
            }
            let view = self.nodes[id].view;
            if at >= self.read_at && matches!(view.power, Power::Off | Power::Requested | Power::PoweringDown)
            {
                // Until a reading says otherwise, take it that a job waits. A spare is started for none, and if it
                // seemed taken, another would be started in its place.
                let busy =
                    view.busy || !self.nodes[id].spare || jobs.iter().any(|job| job.nodes.contains(&id));
                self.set_view(id, NodeView { power: Power::PoweringUp, busy, ..view }, at);
                self.nodes[id].view_floor = at;
            }
        }
        self.claim(jobs, false);
        self.out.read_slurm = true;
    }

    pub(super) fn hear_suspend(&mut self, at: Time, nodes: &[NodeId]) {
        for &id in nodes {
            if let Some(vm) = self.nodes[id].vm.as_mut().filter(|vm| vm.fact.created_at <= at) {
                vm.stop.get_or_insert(StopReason::Suspended);
                self.touch(id);
            }
        }
        self.out.read_slurm = true;
    }

    pub(super) fn set_resume_timeout(&mut self, pool: PoolId, timeout: Span) {
        if std::mem::replace(&mut self.pools[pool].resume_timeout, timeout) != timeout {
            for id in self.fleet.nodes_of(pool).collect::<Vec<_>>() {
                self.touch(id);
            }
        }
    }

    /// A job began or ended on a steady node.
    fn notice_load(&mut self, id: NodeId) {
        if self.any_spares {
            self.touch_spares(id);
        }
        if self.any_learner {
            self.learn_load(id);
        }
        let node = &self.nodes[id];
        if !node.view.busy && (node.role != Role::Static || !self.demands.is_empty()) {
            self.touch(id);
        }
    }
}

pub(super) fn strictest(a: Terms, b: Terms) -> Terms {
    Terms {
        exclusive: a.exclusive || b.exclusive,
        requeueable: a.requeueable && b.requeueable,
        limit: a.limit.zip(b.limit).map(|(a, b)| a.max(b)),
    }
}
