//! Carries out the engine's actions. What is about to be done is on disk before it is done.

use std::mem::take;

use tokio::time::Instant;

use super::Service;
use super::slurm_worker::{Order, Work, reservation_prefix};
use crate::engine::{
    Action, AttemptDetail, Command, EventKind, JobOrder, NodeId, Outcome, Record, RecordKind,
    ReservationPurpose, SlurmReservation, UNWANTED,
};
use crate::report::{AttemptEntry, Entry};
use crate::slurm::{Reservation, conf, hostlist};
use crate::time::Time;

/// Each deletion ends by itself, but those of one turn make one event.
fn join_deletions(actions: &mut Vec<Action>) {
    actions.dedup_by(|next, kept| match (next, kept) {
        (Action::Record(next), Action::Record(kept)) if kept.kind == RecordKind::Deleted => {
            let alike = (&next.kind, next.pool, &next.jobs) == (&kept.kind, kept.pool, &kept.jobs);
            if alike {
                kept.nodes.append(&mut next.nodes);
            }
            alike
        }
        _ => false,
    });
    for action in actions {
        if let Action::Record(Record { kind: RecordKind::Deleted, nodes, .. }) = action {
            nodes.sort_unstable();
        }
    }
}

impl Service {
    pub(super) fn act(&mut self) {
        let mut actions = take(&mut self.actions);
        self.drop_repeats(&mut actions);
        join_deletions(&mut actions);
        for action in &actions {
            match action {
                Action::Record(record) => self.record(record),
                Action::Delete(targets) => self.account_for_deletions(targets),
                Action::Create(crate::engine::Create { request, .. }) | Action::Resolve(request) => {
                    self.batch.closed.retain(|id| *id != request.id);
                    let provider = self.engine.fleet().provider_of(request.location);
                    self.batch.opened.push(self.intent(provider, self.request_of(request)));
                }
                _ => {}
            }
        }
        self.notifier.consider(&self.policy, &self.batch.entries, |job| self.upkeep.owner_of(job));
        self.await_hits();
        self.store();
        actions.into_iter().for_each(|action| self.perform(action));
        let hurry = self.prologs.holds_a_ready_job()
            || self.boots.under_way().chain(self.prologs.nodes()).any(|node| self.engine.is_booting(node));
        if std::mem::replace(&mut self.prologs.hurried, hurry) != hurry {
            self.slurm.send(Work::Hurry(hurry));
        }
    }

    fn perform(&mut self, action: Action) {
        let Some(action) = self.withhold(action) else { return };
        match action {
            Action::Record(_) => {}
            Action::Slurm(mut command, nodes) => {
                if let Command::Fail { reason, .. } = &mut command {
                    *reason = self.with_cause(reason, nodes.iter().map(|(node, _)| *node)).into();
                }
                let nodes = nodes.into_iter().map(|(node, premise)| (self.name(node), premise)).collect();
                self.slurm.send(Work::Order(self.order(command), nodes, Instant::now()));
            }
            Action::SetAddresses(addresses) => {
                let named = addresses.into_iter().map(|(node, address)| {
                    (self.name(node), address.unwrap_or_else(|| self.placeholder(node)))
                });
                self.slurm.send(Work::Addresses(named.collect()));
            }
            Action::SlurmReservations(reservations) => self.slurm.send(Work::Reservations(
                reservations.iter().map(|reservation| self.reservation(reservation)).collect(),
            )),
            Action::ReadSlurm { details } => self.slurm.send(Work::Read { details: self.names(&details) }),
            Action::ReadJobs { watched } => {
                self.slurm.send(Work::ReadJobs(watched.iter().map(|job| job.0).collect()))
            }
            Action::Job(job, JobOrder::Warn(text)) => {
                self.slurm.send(Work::Job(job.0, JobOrder::Warn(self.zone().dated_in(&text).into())))
            }
            Action::Job(job, order) => self.slurm.send(Work::Job(job.0, order)),
            Action::Create(create) => self.create(&create),
            Action::Resolve(open) => self.resolve(&open),
            Action::Withdraw(serial) => {
                self.withdrawals.entry(serial).and_modify(|sender| _ = sender.send_replace(true));
            }
            Action::Delete(targets) => targets.into_iter().for_each(|target| self.delete(target)),
            Action::Inspect(target) => self.inspect(target),
            Action::Act(target, verb) => self.act_on(target, verb),
            Action::ReadConsole(target) => self.read_console(target),
            Action::CollectGarbage { provider, before, keep } => self.collect_garbage(provider, before, keep),
        }
    }

    fn order(&self, command: Command) -> Order {
        let local = |reason: &str| self.zone().dated_in(reason);
        let set = |state, reason: Option<&str>| Order::SetState { state, reason: reason.map(local) };
        match command {
            Command::Drain(reason) => set("drain", Some(&reason)),
            Command::RestoreDrain(note) => Order::RestoreDrain(self.notes.text(note).to_owned()),
            Command::Resume => set("resume", None),
            Command::Reopen => set("idle", None),
            Command::PowerUp => set("power_up", None),
            Command::PowerDown => set("power_down", None),
            Command::Retire(reason) => set("power_down_asap", Some(&reason)),
            Command::Down(reason) => Order::Down(local(&reason)),
            Command::Fail { reason, not_before, rescue, for_job, .. } => {
                Order::Fail { reason: local(&reason), not_before, rescue, for_job }
            }
        }
    }

    /// The node's name in Slurm.
    fn name(&self, node: NodeId) -> String {
        self.slurm_names.get(&node).cloned().unwrap_or_else(|| self.engine.fleet().node_name(node))
    }

    pub(super) fn names(&self, nodes: &[NodeId]) -> Vec<String> {
        nodes.iter().map(|node| self.name(*node)).collect()
    }

    fn placeholder(&self, node: NodeId) -> std::net::Ipv4Addr {
        let (pool, index) = self.engine.fleet().place_of(node);
        let name = self.engine.fleet().pool_name(pool);
        conf::placeholder(self.policy.pools.iter().take_while(|pool| pool.name != name).count(), index)
    }

    fn reservation(&self, reservation: &SlurmReservation) -> Reservation {
        let from = reservation.from.secs();
        let name = match reservation.purpose {
            ReservationPurpose::Expiry => format!("expiry_{from}"),
            ReservationPurpose::Maintenance => format!("maintenance_{from}_{}", reservation.until.secs()),
            ReservationPurpose::Site(id) => format!("window{id}_{from}"),
            ReservationPurpose::Withdrawn => "withdrawn".to_owned(),
        };
        let name = reservation_prefix(&self.policy) + &name;
        Reservation {
            name,
            from: reservation.from,
            until: reservation.until,
            nodes: self.names(&reservation.nodes),
        }
    }

    fn record(&mut self, record: &Record) {
        self.follow_boots(record);
        self.account_for(record);
        let fleet = self.engine.fleet();
        let attempt = if let RecordKind::Attempt(step) = &record.kind { Some(step) } else { None };
        let entry = Entry {
            at: Time::now(),
            kind: self.kind_of(&record.kind),
            pool: Some(fleet.pool_name(record.pool).to_owned()),
            nodes: record.nodes.iter().map(|node| fleet.node_name(*node)).collect(),
            jobs: record.jobs.iter().map(|job| job.0).collect(),
            reason: self.reason_for(record),
            attempt: attempt.map(|step| AttemptEntry {
                serial: step.request,
                capacity: step.label,
                provider: self.provider_in(step.location),
                zone: fleet.location_name(step.location).to_owned(),
                outcome: step.outcome.name().to_owned(),
            }),
        };
        self.annotate(&record.kind, &entry);
        self.counters.count(&record.kind, &entry);
        if record.kind.is_trouble() {
            tracing::warn!(
                kind = entry.kind,
                pool = entry.pool,
                nodes = hostlist::compress(&entry.nodes),
                "{}",
                entry.reason
            );
            self.batch.entries.push(entry);
        } else {
            self.enter(entry);
        }
    }

    /// Puts the gist in the jobs' comments. A job whose first request simply works gets none.
    fn annotate(&mut self, what: &RecordKind, entry: &Entry) {
        let jobs: Vec<u32> = match what {
            RecordKind::Attempt(step) if step.outcome == Outcome::Created => {
                entry.jobs.iter().copied().filter(|job| self.annotated.remove(job)).collect()
            }
            RecordKind::Attempt(step)
                if step.outcome == Outcome::Pending && step.detail == AttemptDetail::None =>
            {
                return;
            }
            // The job that has left the nodes may be pending again, or waiting for others.
            RecordKind::Event(EventKind::Withdrawn, why) if **why == *UNWANTED => return,
            RecordKind::Attempt(_) | RecordKind::Event(EventKind::Waiting | EventKind::Withdrawn, _) => {
                // Jobs that were cancelled are never removed.
                if self.annotated.len() > 100_000 {
                    self.annotated.clear();
                }
                self.annotated.extend(&entry.jobs);
                entry.jobs.clone()
            }
            _ => return,
        };
        if !jobs.is_empty() && !self.policy.serving.shadow {
            self.slurm.send(Work::Annotate(jobs, self.zone().dated_in(&entry.reason)));
        }
    }

    pub(super) fn enter(&mut self, entry: Entry) {
        let nodes = Some(hostlist::compress(&entry.nodes)).filter(|list| !list.is_empty());
        tracing::info!(kind = entry.kind, pool = entry.pool, nodes, "{}", entry.reason);
        self.batch.entries.push(entry);
    }

    /// Records something that concerns no node.
    pub(super) fn log(&mut self, kind: &str, reason: String) {
        let (nodes, jobs) = (Vec::new(), Vec::new());
        self.enter(Entry {
            at: Time::now(),
            kind: kind.to_owned(),
            pool: None,
            nodes,
            jobs,
            reason,
            attempt: None,
        });
    }
}
