//! The service: it hands the engine facts and carries out its actions, and decides nothing.
//!
//! It polls on the same beats as the live one, but skips a poll that could show nothing new.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use super::agenda::Agenda;
use super::cluster::{Hook, next_beat};
use super::provider::{Answer, Call};
use super::simulation::{Setup, Simulation};
use super::slurm_link::{SlurmLink, TakenReading};
use super::transport::TransportFault;
use crate::engine::{
    Action, Engine, Event, EventKind, InstanceFact, OpenRequest, PersistentState, RecordKind, RequestId,
    StockId,
};
use crate::policy::Policy;
use crate::provider::{FailureClass, ProviderId, VmStatus};
use crate::time::{Span, Time};
use crate::world;

/// The engine acts on no absence that it has seen in fewer listings.
const LISTINGS_AFTER_SURPRISE: u32 = 3;
const MAX_HOOK_DELAY: Span = Span::from_mins(3);
pub(super) const MAX_CALL_DELAY: Span = Span::from_secs(20);

pub(super) enum Message {
    Hook(Hook),
    Answer(Answer),
    Reading(TakenReading),
}

/// What outlives a crash.
#[derive(Default)]
struct Journal {
    open: BTreeMap<RequestId, OpenRequest>,
    state: PersistentState,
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
    pub inbox: Agenda<Message>,
    pub slurm: SlurmLink,
    cloud_poll_at: Time,
    cloud_polled_at: Time,
    listings_owed: u32,
    stocks: Vec<StockId>,
    /// Times at which a reservation changes and no VM does.
    stock_changes: Agenda<()>,
    pub actions: Vec<Action>,
}

impl Service {
    pub fn new(engine: Engine, setup: &Setup, start: Time) -> Service {
        let mut stock_changes = Agenda::default();
        let bounds = setup.cloud.reservation.iter().flat_map(|entry| [entry.begins, entry.ends]).flatten();
        let resizes =
            setup.cloud.event.iter().filter(|timed| matches!(timed.event, world::Event::Reservation { .. }));
        bounds.chain(resizes.map(|timed| timed.at)).for_each(|at| stock_changes.add(start + at, ()));
        Service {
            stocks: engine.stocks_in_use(),
            engine,
            policy: setup.policy.clone(),
            thorough: false,
            starts_at: Some(start),
            journal: Journal::default(),
            inbox: Agenda::default(),
            slurm: SlurmLink::new(setup),
            cloud_poll_at: Time::NEVER,
            cloud_polled_at: Time::LONG_AGO,
            listings_owed: 0,
            stock_changes,
            actions: Vec::new(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.starts_at.is_none()
    }

    pub fn next_wake(&self) -> Time {
        self.starts_at.unwrap_or_else(|| {
            let polls = self.slurm.next_wake().min(self.cloud_poll_at).min(self.stock_changes.next());
            polls.min(self.inbox.next()).min(self.engine.next_deadline().unwrap_or(Time::NEVER))
        })
    }

    /// Something has changed in the cloud; a `surprise` was not at our request.
    pub fn notice_cloud(&mut self, now: Time, surprise: bool) {
        if surprise {
            self.listings_owed = LISTINGS_AFTER_SURPRISE;
        }
        if surprise || self.thorough || !self.stocks.is_empty() {
            let at = next_poll(now, self.cloud_polled_at, self.policy.cloud.poll_interval);
            self.cloud_poll_at = self.cloud_poll_at.min(at);
        }
    }
}

/// A beat at this very instant counts, unless the poll has just been made.
pub(super) fn next_poll(now: Time, last: Time, interval: Span) -> Time {
    next_beat(if last == now { now } else { now - Span::from_millis(1) }, interval).max(now)
}

impl Simulation {
    pub(super) fn spool(&mut self, hook: Hook) {
        if self.transport.strikes(TransportFault::LostHook) {
            return;
        }
        if !self.service.is_running() {
            return self.service.journal.spool.push(hook);
        }
        if self.transport.strikes(TransportFault::RepeatedHook) {
            self.service
                .inbox
                .add(self.now + self.transport.up_to(MAX_HOOK_DELAY), Message::Hook(hook.clone()));
        }
        let at = self.now + self.transport.delay(TransportFault::LateHook, MAX_HOOK_DELAY);
        self.service.inbox.add(at, Message::Hook(hook));
    }

    /// One round of the service's loop. What it asks of Slurm is read in the next, once Slurm has moved.
    pub(super) fn serve(&mut self) {
        let now = self.now;
        if self.service.starts_at.is_some_and(|at| at > now || !self.start_service()) {
            return;
        }
        if self.land_delayed() {
            return;
        }
        while self.service.stock_changes.pop(now).is_some() {
            self.service.notice_cloud(now, false);
        }
        if self.service.cloud_poll_at <= now {
            self.poll_providers();
        }
        for answer in self.client.answers.drain(..) {
            let at = now + self.transport.delay(TransportFault::LateAnswer, MAX_CALL_DELAY);
            self.service.inbox.add(at, Message::Answer(answer));
        }
        while let Some(message) = self.service.inbox.pop(now) {
            match message {
                Message::Hook(hook) => self.deliver_hook(hook),
                Message::Answer(answer) => self.deliver_answer(answer),
                Message::Reading(reading) => self.deliver_reading(reading),
            }
        }
        self.plan_reading();
        if self.service.slurm.next_wake() <= now {
            self.read_slurm();
        } else if self.service.engine.next_deadline().is_some_and(|at| at <= now) {
            self.tell(Event::Tick);
        }
        self.plan_reading();
    }

    fn start_service(&mut self) -> bool {
        let providers = self.service.engine.provider_ids();
        let inventories: Vec<_> = providers.map(|id| (id, self.client.inventory(self.now, id))).collect();
        let service = &mut self.service;
        if inventories.iter().all(|(_, inventory)| inventory.is_none()) {
            service.starts_at = Some(self.now + service.policy.cloud.poll_interval);
            return false;
        }
        service.starts_at = None;
        service.slurm.read_now(self.now, Vec::new());
        service.engine.restore(&service.journal.state);
        inventories.into_iter().for_each(|(provider, inventory)| self.take_inventory(provider, inventory));
        self.poll_providers();
        self.cluster.node_ids().for_each(|id| self.cluster.mark_changed(id));
        for hook in take(&mut self.service.journal.spool) {
            self.service.inbox.add(self.now, Message::Hook(hook));
        }
        true
    }

    fn take_inventory(
        &mut self,
        provider: ProviderId,
        inventory: Option<(Vec<InstanceFact>, Vec<OpenRequest>)>,
    ) {
        let Some((mut instances, queued)) = inventory else { return self.tell(Event::Unreachable(provider)) };
        let Service { journal, engine, .. } = &mut self.service;
        for request in queued {
            journal.open.entry(request.id).or_insert(request);
        }
        // The Compute Engine client knows of such a VM only from its operation, and takes it for the first rung's.
        for fact in instances.iter_mut().filter(|fact| fact.status == VmStatus::Starting) {
            if self.transport.strikes(TransportFault::GuessedInventory) {
                let pool = engine.fleet().place_of(fact.node).0;
                let class = engine.catalog().class(provider, engine.pool(pool).rungs[0].kind);
                let stock = engine.stock_of(pool, 0, fact.location);
                *fact =
                    InstanceFact { class, stock, address: None, placement: None, revision: None, ..*fact };
            }
        }
        let is_its = |request: &&OpenRequest| engine.fleet().provider_of(request.location) == provider;
        let open: Vec<_> = journal.open.values().filter(is_its).cloned().collect();
        self.tell(Event::Inventory { provider, instances: &instances, open: &open });
    }

    /// Kills the service. A new one starts after `downtime`, with or without what the old one stored.
    pub(super) fn crash(&mut self, downtime: Span, keeps_journal: bool) {
        let service = &mut self.service;
        self.client.forget();
        // Slurm knows every node of the first policy, and the numbers must stay as they were.
        let new = Engine::new(self.setup.policy.clone(), service.engine.catalog().clone());
        let old = std::mem::replace(&mut service.engine, new);
        old.fleet().revisions().for_each(|name| _ = service.engine.revision_named(name));
        if !Arc::ptr_eq(&service.policy, &self.setup.policy) {
            service.engine.step(self.now, Event::Reload(service.policy.clone()), &mut service.actions);
        }
        (service.starts_at, service.inbox) = (Some(self.now + downtime), Agenda::default());
        service.slurm.forget();
        if !keeps_journal {
            service.journal = Journal::default();
        }
        if let Some(audit) = &mut self.audit {
            audit.see_crash(keeps_journal);
        }
    }

    /// The controller's clock is set back by `span`, or forward if that is negative. Simulated time is the new
    /// clock's, so all that was stamped by the old one moves. Like the live service, this one starts a new engine.
    pub(super) fn step_clock(&mut self, span: Span) {
        self.crash(Span::ZERO, true);
        self.service.journal.open.values_mut().for_each(|request| request.sent_at += span);
        for Hook::Resume { at, .. } | Hook::Suspend { at, .. } in &mut self.service.journal.spool {
            *at += span;
        }
        self.cluster.shift_stamps(span);
    }

    /// The new policy must have the first one's pools, and no node, zone or reservation that the first lacks.
    pub(super) fn reload(&mut self, policy: Arc<Policy>) {
        self.service.policy = policy.clone();
        self.tell(Event::Reload(policy));
    }

    fn poll_providers(&mut self) {
        let (service, now) = (&mut self.service, self.now);
        let (mut again, mut listed) = (false, true);
        service.cloud_polled_at = now;
        for &id in &service.stocks {
            again |= !self.client.read_reservation(now, service.engine.fleet(), id);
        }
        for provider in self.service.engine.provider_ids() {
            if !self.service.engine.has_inventory(provider) {
                let inventory = self.client.inventory(now, provider);
                self.take_inventory(provider, inventory);
                again = true;
            } else if self.service.thorough || self.service.listings_owed > 0 {
                listed &= self.client.list(now, provider);
            }
        }
        let service = &mut self.service;
        service.listings_owed = service.listings_owed.saturating_sub(u32::from(listed));
        again |= service.thorough || service.listings_owed > 0;
        service.cloud_poll_at =
            if again { next_beat(now, service.policy.cloud.poll_interval) } else { Time::NEVER };
    }

    fn deliver_hook(&mut self, hook: Hook) {
        match hook {
            Hook::Resume { at, nodes, jobs } => {
                // The engine takes a hook's word until a reading says otherwise.
                nodes.iter().for_each(|&id| self.cluster.mark_changed(id));
                self.tell(Event::Resume { at, nodes: &nodes, jobs: &jobs });
            }
            Hook::Suspend { at, nodes } => self.tell(Event::Suspend { at, nodes: &nodes }),
        }
    }

    fn deliver_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Created { request, instances, failure, taken } => {
                if failure.as_ref().is_none_or(|failure| failure.class != FailureClass::Unknown) {
                    self.service.journal.open.remove(&request);
                }
                self.service.notice_cloud(self.now, false);
                self.tell(Event::Created { request, instances: &instances, failure, taken: &taken });
            }
            Answer::Deleted { target, failure } => self.tell(Event::Deleted { target, failure }),
            Answer::Listing { provider, as_of, instances, unreachable } => {
                self.tell(Event::Listing {
                    provider,
                    as_of,
                    instances: &instances,
                    unreachable: &unreachable,
                });
            }
            Answer::Unreachable(provider) => self.tell(Event::Unreachable(provider)),
            Answer::Inspected { target, as_of, found } => {
                self.tell(Event::Inspected { target, as_of, found })
            }
            Answer::Stock { as_of, id, state } => self.tell(Event::Stock { as_of, id, state }),
            Answer::Collected { provider, clean } => self.tell(Event::Collected { provider, clean }),
        }
    }

    pub(super) fn tell(&mut self, event: Event<'_>) {
        if let Some(audit) = &mut self.audit {
            audit.see_event(self.now, &event);
        }
        self.service.engine.step(self.now, event, &mut self.service.actions);
        self.carry_out();
    }

    pub(super) fn carry_out(&mut self) {
        if self.service.thorough
            && let Some(state) = self.service.engine.take_persistent_state()
        {
            self.service.journal.state = state;
        }
        let mut actions = take(&mut self.service.actions);
        if let Some(audit) = &mut self.audit {
            audit.see_step(self.now, &actions, &self.service.engine);
        }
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
        let mut soon = || now + self.transport.delay(TransportFault::SlowCall, MAX_CALL_DELAY);
        match action {
            Action::Record(record) => {
                if matches!(record.kind, RecordKind::Event(EventKind::Orphan, _)) {
                    service.notice_cloud(now, true);
                }
                if let Some(log) = &mut self.log {
                    log.push((now, record));
                }
            }
            Action::ReadSlurm { details } => service.slurm.read_now(now, details),
            Action::ReadJobs { watched } => service.slurm.read_jobs(now, watched),
            Action::Slurm(..) | Action::SetAddresses(_) | Action::SlurmReservations(_) | Action::Job(..) => {
                self.send_to_slurm(action)
            }
            Action::Create(create) => {
                if service.thorough {
                    service.journal.open.insert(create.request.id, create.request.clone());
                }
                let pool = service.engine.pool(create.pool);
                let revision = service.engine.fleet().revision(&pool.rungs[create.rung].template);
                self.client.create(now, soon(), create, pool, revision);
            }
            Action::Resolve(request) => self.client.follow(soon(), request),
            Action::Withdraw(id) => self.client.withdraw(soon(), id),
            Action::Delete(targets) => self.client.call(soon(), Call::Delete(targets)),
            Action::Inspect(target) => self.client.call(soon(), Call::Inspect(target)),
            Action::Act(target, verb) => self.client.call(soon(), Call::Act(verb, target)),
            Action::CollectGarbage { provider, before, keep } => {
                self.client.call(soon(), Call::CollectGarbage { provider, before, keep })
            }
            Action::ReadConsole(_) => {}
        }
    }
}
