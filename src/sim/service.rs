//! The service: it hands the engine facts and carries out its actions, and decides nothing.
//!
//! It polls on the same beats as the live one, but skips a poll that could show nothing new.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use super::agenda::Agenda;
use super::client::{Answer, Call, Verb};
use super::cluster::{Hook, Scheduler, next_beat};
use super::noise::Glitch;
use super::simulation::{Setup, Simulation};
use crate::cloud::FailureClass;
use crate::engine::{
    Action, Engine, Event, Job, JobOrder, Memory, NodeId, NodeView, Note, OpenAttempt, Reading,
    ReservationId, Serial, What,
};
use crate::policy::Policy;
use crate::time::{Span, Time};
use crate::world;

/// The engine acts on no absence that it has seen in fewer listings.
const LISTINGS_AFTER_SURPRISE: u32 = 3;
const MAX_HOOK_DELAY: Span = Span::from_mins(3);
const MAX_CALL_DELAY: Span = Span::from_secs(20);
/// Past the age at which the engine still acts on a reading.
const STALE_AFTER: Span = Span::from_secs(21);

enum Message {
    Hook(Hook),
    Answer(Answer),
    ReadJobs,
    StaleReading { as_of: Time, views: Vec<(NodeId, NodeView)>, jobs: Vec<Arc<Job>> },
}

/// What outlives a crash.
#[derive(Default)]
struct Journal {
    open: BTreeMap<Serial, OpenAttempt>,
    memory: Memory,
    spool: Vec<Hook>,
}

pub(super) struct Service {
    pub engine: Engine,
    /// The one in force.
    pub policy: Arc<Policy>,
    /// Polls on every beat, reads every node and keeps the journal, as the live service does.
    pub thorough: bool,
    /// When it next tries to start; `None` while it runs.
    starts_at: Option<Time>,
    journal: Journal,
    inbox: Agenda<Message>,
    slurm_interval: Span,
    read_at: Time,
    details: Vec<NodeId>,
    cloud_poll_at: Time,
    last_read_at: Time,
    cloud_polled_at: Time,
    listings_owed: u32,
    reservations: Vec<ReservationId>,
    /// Times at which a reservation changes and no VM does.
    reservation_changes: Agenda<()>,
    actions: Vec<Action>,
    views: Vec<(NodeId, NodeView)>,
}

impl Service {
    pub fn new(engine: Engine, setup: &Setup, start: Time) -> Service {
        let mut reservation_changes = Agenda::default();
        let terms = setup.cloud.reservation.iter().flat_map(|entry| [entry.begins, entry.ends]).flatten();
        let resizes =
            setup.cloud.event.iter().filter(|timed| matches!(timed.event, world::Event::Reservation { .. }));
        terms.chain(resizes.map(|timed| timed.at)).for_each(|at| reservation_changes.add(start + at, ()));
        let textbook = setup.scheduler != Scheduler::Slurm;
        Service {
            reservations: engine.reservations_in_use(),
            engine,
            policy: setup.policy.clone(),
            thorough: false,
            starts_at: Some(start),
            journal: Journal::default(),
            inbox: Agenda::default(),
            slurm_interval: if textbook { Span::ZERO } else { setup.policy.slurm.poll_interval },
            read_at: Time::NEVER,
            details: Vec::new(),
            cloud_poll_at: Time::NEVER,
            last_read_at: Time::LONG_AGO,
            cloud_polled_at: Time::LONG_AGO,
            listings_owed: 0,
            reservation_changes,
            actions: Vec::new(),
            views: Vec::new(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.starts_at.is_none()
    }

    pub fn next_wake(&self) -> Time {
        self.starts_at.unwrap_or_else(|| {
            let polls = self.read_at.min(self.cloud_poll_at).min(self.reservation_changes.next());
            polls.min(self.inbox.next()).min(self.engine.next_deadline().unwrap_or(Time::NEVER))
        })
    }

    /// Something has changed in the cloud; a `surprise` was not at our request.
    pub fn notice_cloud(&mut self, now: Time, surprise: bool) {
        if surprise {
            self.listings_owed = LISTINGS_AFTER_SURPRISE;
        }
        if surprise || self.thorough || !self.reservations.is_empty() {
            let at = next_poll(now, self.cloud_polled_at, self.policy.cloud.poll_interval);
            self.cloud_poll_at = self.cloud_poll_at.min(at);
        }
    }
}

/// A beat at this very instant counts, unless the poll has just been made.
fn next_poll(now: Time, last: Time, interval: Span) -> Time {
    next_beat(if last == now { now } else { now - Span::from_millis(1) }, interval).max(now)
}

impl Simulation {
    pub(super) fn spool(&mut self, hook: Hook) {
        if self.noise.strikes(Glitch::LostHook) {
            return;
        }
        if !self.service.is_running() {
            return self.service.journal.spool.push(hook);
        }
        if self.noise.strikes(Glitch::RepeatedHook) {
            self.service.inbox.add(self.now + self.noise.up_to(MAX_HOOK_DELAY), Message::Hook(hook.clone()));
        }
        self.service
            .inbox
            .add(self.now + self.noise.delay(Glitch::LateHook, MAX_HOOK_DELAY), Message::Hook(hook));
    }

    /// One round of the service's loop. What it asks of Slurm is read in the next, once Slurm has moved.
    pub(super) fn serve(&mut self) {
        let now = self.now;
        if self.service.starts_at.is_some_and(|at| at > now || !self.start_service()) {
            return;
        }
        while self.service.reservation_changes.pop(now).is_some() {
            self.service.notice_cloud(now, false);
        }
        if self.service.cloud_poll_at <= now {
            self.poll_cloud();
        }
        for answer in self.client.answers.drain(..) {
            let at = now + self.noise.delay(Glitch::LateAnswer, MAX_CALL_DELAY);
            self.service.inbox.add(at, Message::Answer(answer));
        }
        while let Some(message) = self.service.inbox.pop(now) {
            self.deliver(message);
        }
        self.plan_reading();
        if self.service.read_at <= now {
            self.read_slurm();
        } else if self.service.engine.next_deadline().is_some_and(|at| at <= now) {
            self.tell(Event::Tick);
        }
        self.plan_reading();
    }

    fn plan_reading(&mut self) {
        let service = &mut self.service;
        if service.read_at == Time::NEVER && (self.cluster.has_changed() || service.thorough) {
            let interval =
                if service.thorough { service.policy.slurm.poll_interval } else { service.slurm_interval };
            service.read_at = next_poll(self.now, service.last_read_at, interval);
        }
    }

    fn start_service(&mut self) -> bool {
        let (service, now) = (&mut self.service, self.now);
        let Some((vms, queued)) = self.client.inventory(now) else {
            service.starts_at = Some(now + service.policy.cloud.poll_interval);
            return false;
        };
        (service.starts_at, service.read_at) = (None, now);
        for attempt in queued {
            service.journal.open.entry(attempt.serial).or_insert(attempt);
        }
        service.engine.restore(&service.journal.memory);
        let open: Vec<_> = service.journal.open.values().cloned().collect();
        self.tell(Event::Inventory { vms: &vms, open: &open });
        self.poll_cloud();
        self.cluster.node_ids().for_each(|id| self.cluster.mark_changed(id));
        for hook in take(&mut self.service.journal.spool) {
            self.service.inbox.add(now, Message::Hook(hook));
        }
        true
    }

    /// Kills the service. A new one starts after `downtime`, with or without what the old one stored.
    pub(super) fn crash(&mut self, downtime: Span, keeps_journal: bool) {
        let service = &mut self.service;
        self.client.forget();
        // Slurm knows every node of the first policy, and the numbers must stay as they were.
        let old = std::mem::replace(&mut service.engine, Engine::new(self.setup.policy.clone()));
        old.fleet().templates().for_each(|name| _ = service.engine.template_named(name));
        if !Arc::ptr_eq(&service.policy, &self.setup.policy) {
            service.engine.step(self.now, Event::Reload(service.policy.clone()), &mut service.actions);
        }
        (service.starts_at, service.inbox) = (Some(self.now + downtime), Agenda::default());
        service.details.clear();
        if !keeps_journal {
            service.journal = Journal::default();
        }
    }

    /// The new policy must differ from the first only in settings, or in having fewer nodes.
    pub(super) fn reload(&mut self, policy: Arc<Policy>) {
        self.service.policy = policy.clone();
        self.tell(Event::Reload(policy));
    }

    fn poll_cloud(&mut self) {
        let (service, now) = (&mut self.service, self.now);
        let mut again = false;
        service.cloud_polled_at = now;
        for &id in &service.reservations {
            again |= !self.client.read_reservation(now, service.engine.fleet(), id);
        }
        if (service.thorough || service.listings_owed > 0) && self.client.list(now) {
            service.listings_owed = service.listings_owed.saturating_sub(1);
        }
        again |= service.thorough || service.listings_owed > 0;
        service.cloud_poll_at =
            if again { next_beat(now, service.policy.cloud.poll_interval) } else { Time::NEVER };
    }

    fn read_slurm(&mut self) {
        let (as_of, named) = (self.now, take(&mut self.service.details));
        (self.service.read_at, self.service.last_read_at) = (Time::NEVER, as_of);
        if self.noise.strikes(Glitch::FailedReading) {
            return;
        }
        if self.service.thorough {
            self.cluster.node_ids().for_each(|id| self.cluster.mark_changed(id));
        }
        let details: Vec<_> = named.iter().map(|&id| (id, self.cluster.detail(id))).collect();
        let mut views = take(&mut self.service.views);
        let jobs = self.cluster.read(&mut views);
        if self.noise.strikes(Glitch::StaleReading) {
            let at = as_of + STALE_AFTER + self.noise.up_to(MAX_CALL_DELAY);
            return self.service.inbox.add(at, Message::StaleReading { as_of, views, jobs: jobs.to_vec() });
        }
        if let Some(audit) = &mut self.audit {
            audit.see_reading(as_of, &views);
        }
        let reading = Reading { as_of, nodes: &views, jobs, details: &details };
        self.service.engine.step(as_of, Event::Slurm(reading), &mut self.service.actions);
        self.service.views = views;
        self.carry_out();
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::Hook(Hook::Resume { at, nodes, jobs }) => {
                // The engine takes a hook's word until a reading says otherwise.
                nodes.iter().for_each(|&id| self.cluster.mark_changed(id));
                self.tell(Event::Resume { at, nodes: &nodes, jobs: &jobs });
            }
            Message::Hook(Hook::Suspend { at, nodes }) => self.tell(Event::Suspend { at, nodes: &nodes }),
            Message::ReadJobs => {
                let jobs = self.cluster.running();
                self.tell(Event::Jobs { as_of: self.now, jobs: &jobs });
            }
            Message::StaleReading { as_of, views, jobs } => {
                if let Some(audit) = &mut self.audit {
                    audit.see_reading(as_of, &views);
                }
                self.tell(Event::Slurm(Reading { as_of, nodes: &views, jobs: &jobs, details: &[] }));
            }
            Message::Answer(Answer::Created { attempt, vms, failure, taken }) => {
                if failure.as_ref().is_none_or(|failure| failure.class != FailureClass::Unknown) {
                    self.service.journal.open.remove(&attempt);
                }
                self.service.notice_cloud(self.now, false);
                self.tell(Event::Created { attempt, vms: &vms, failure, taken: &taken });
            }
            Message::Answer(Answer::Deleted { node, zone, failure }) => {
                self.tell(Event::Deleted { node, zone, failure })
            }
            Message::Answer(Answer::Listing { as_of, vms, unreachable }) => {
                self.tell(Event::Listing { as_of, vms: &vms, unreachable: &unreachable });
            }
            Message::Answer(Answer::Inspected { node, vm, found }) => {
                self.tell(Event::Inspected { node, vm, found })
            }
            Message::Answer(Answer::Reservation { as_of, id, state }) => {
                self.tell(Event::Reservation { as_of, id, state })
            }
            Message::Answer(Answer::Swept { clean }) => self.tell(Event::Swept { clean }),
        }
    }

    pub(super) fn tell(&mut self, event: Event<'_>) {
        self.service.engine.step(self.now, event, &mut self.service.actions);
        self.carry_out();
    }

    fn carry_out(&mut self) {
        if self.service.thorough
            && let Some(memory) = self.service.engine.take_memory()
        {
            self.service.journal.memory = memory;
        }
        let mut actions = take(&mut self.service.actions);
        for action in actions.drain(..) {
            if let Some(audit) = &mut self.audit {
                audit.see_action(self.now, &action, &self.service.engine, &self.cluster, &self.client);
            }
            self.perform(action);
        }
        self.service.actions = actions;
    }

    fn perform(&mut self, action: Action) {
        let (service, now) = (&mut self.service, self.now);
        let mut soon = || now + self.noise.delay(Glitch::SlowCall, MAX_CALL_DELAY);
        match action {
            Action::Record(record) => {
                if matches!(record.what, What::Note(Note::Orphan, _)) {
                    service.notice_cloud(now, true);
                }
                if let Some(log) = &mut self.log {
                    log.push((now, record));
                }
            }
            Action::Slurm(command, nodes) => {
                for (id, _) in nodes.into_iter().filter(|_| !self.noise.strikes(Glitch::LostCommand)) {
                    self.cluster.obey(&command, id);
                }
            }
            Action::SetAddresses(addresses) => {
                addresses.into_iter().for_each(|(id, address)| self.cluster.set_address(id, address));
            }
            Action::Fences(fences) => self.cluster.set_fences(&fences),
            Action::ReadSlurm { details } => {
                service.read_at = now;
                service.details.extend(details);
            }
            Action::Create(create) => {
                if service.thorough {
                    service.journal.open.insert(create.attempt.serial, create.attempt.clone());
                }
                let pool = service.engine.pool(create.pool);
                let template = service.engine.fleet().template(&pool.rungs[create.rung].template);
                self.client.create(now, soon(), create, pool, template);
            }
            Action::Follow(attempt) => self.client.follow(soon(), attempt),
            Action::Withdraw(serial) => self.client.withdraw(soon(), serial),
            Action::Delete(targets) => self.client.call(soon(), Call::Delete(targets)),
            Action::Inspect(target) => self.client.call(soon(), Call::Inspect(target)),
            Action::Reset(target) => self.client.call(soon(), Call::Act(Verb::Reset, target)),
            Action::Start(target) => self.client.call(soon(), Call::Act(Verb::Start, target)),
            Action::StartMaintenance(target) => {
                self.client.call(soon(), Call::Act(Verb::StartMaintenance, target))
            }
            Action::ReportFaulty(target) => self.client.call(soon(), Call::Act(Verb::ReportFaulty, target)),
            Action::ReadJobs => {
                if !self.noise.strikes(Glitch::FailedReading) {
                    service.inbox.add(now, Message::ReadJobs);
                }
            }
            Action::Job(job, order) => {
                if order == JobOrder::Requeue && !self.noise.strikes(Glitch::LostCommand) {
                    self.cluster.requeue(job.0);
                }
            }
            Action::Sweep { before, keep } => self.client.call(soon(), Call::Sweep { before, keep }),
            Action::ReadConsole(_) => {}
        }
    }
}
