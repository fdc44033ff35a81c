//! The service's one line to Slurm. As in the live service, commands go in order, a reading begins only after all of
//! them, and both take time in which Slurm moves on.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use super::cluster::Scheduler;
use super::service::{MAX_CALL_DELAY, Message, next_poll};
use super::simulation::{Setup, Simulation};
use super::transport::TransportFault;
use crate::engine::{
    Action, Command, Detail, Event, Job, JobId, JobOrder, NodeId, NodeView, Premise, Reading,
};
use crate::time::{Span, Time};
use crate::world::VmId;

/// The engine still acts on a reading that has taken this long.
const MAX_READING_TIME: Span = Span::from_secs(20);
/// The live service drops a command that has waited for longer.
const MAX_COMMAND_DELAY: Span = Span::from_secs(5);

pub(super) struct SlurmLink {
    interval: Span,
    read_at: Time,
    last_read_at: Time,
    /// A slow reading is under way.
    is_reading: bool,
    details: Vec<NodeId>,
    /// Present while a reading of the running jobs is wanted, with when it was asked for.
    watched: Option<(Time, Vec<JobId>)>,
    /// What is on its way, with when it lands and when the reading behind it began.
    delayed: VecDeque<(Time, Time, Action)>,
    /// slurmctld does not answer before this.
    pub down_until: Time,
    /// How often a thorough reading has every node's details, as the live one does on a cluster of some size.
    pub complete_every: Span,
    complete_at: Time,
    views: Vec<(NodeId, NodeView)>,
}

/// A reading on its way to the engine.
pub(super) struct TakenReading {
    as_of: Time,
    views: Vec<(NodeId, NodeView)>,
    jobs: Vec<Arc<Job>>,
    details: Vec<(NodeId, Detail)>,
    /// For the audit: the VMs whose slurmd answered.
    answering: Vec<VmId>,
}

impl SlurmLink {
    pub fn new(setup: &Setup) -> SlurmLink {
        let textbook = setup.scheduler != Scheduler::Slurm;
        SlurmLink {
            interval: if textbook { Span::ZERO } else { setup.policy.slurm.poll_interval },
            read_at: Time::NEVER,
            last_read_at: Time::LONG_AGO,
            is_reading: false,
            details: Vec::new(),
            watched: None,
            delayed: VecDeque::new(),
            down_until: Time::LONG_AGO,
            complete_every: Span::from_mins(5),
            complete_at: Time::LONG_AGO,
            views: Vec::new(),
        }
    }

    pub fn next_wake(&self) -> Time {
        let read_at = self.watched.as_ref().map_or(self.read_at, |(at, _)| self.read_at.min(*at));
        self.delayed.front().map_or(if self.is_reading { Time::NEVER } else { read_at }, |(at, ..)| *at)
    }

    pub fn read_now(&mut self, now: Time, details: Vec<NodeId>) {
        self.read_at = now;
        self.details.extend(details);
    }

    pub fn read_jobs(&mut self, now: Time, watched: Vec<JobId>) {
        self.watched = Some((now, watched));
    }

    /// The service has died.
    pub fn forget(&mut self) {
        (self.is_reading, self.watched, self.complete_at) = (false, None, Time::LONG_AGO);
        self.details.clear();
        self.delayed.clear();
    }
}

impl Simulation {
    pub(super) fn plan_reading(&mut self) {
        let service = &mut self.service;
        let link = &mut service.slurm;
        if link.read_at == Time::NEVER && (self.cluster.has_changed() || service.thorough) {
            let interval = if service.thorough { service.policy.slurm.poll_interval } else { link.interval };
            link.read_at = next_poll(self.now, link.last_read_at, interval);
        }
    }

    fn reading_fails(&mut self) -> bool {
        self.now < self.service.slurm.down_until || self.transport.strikes(TransportFault::FailedReading)
    }

    pub(super) fn read_slurm(&mut self) {
        if let Some((_, watched)) = self.service.slurm.watched.take() {
            return self.read_jobs(&watched);
        }
        let (as_of, mut named) = (self.now, take(&mut self.service.slurm.details));
        (self.service.slurm.read_at, self.service.slurm.last_read_at) = (Time::NEVER, as_of);
        if self.reading_fails() {
            return;
        }
        let link = &mut self.service.slurm;
        if self.service.thorough {
            self.cluster.node_ids().for_each(|id| self.cluster.mark_changed(id));
            if link.complete_at + link.complete_every <= as_of || link.complete_at < link.down_until {
                (named, link.complete_at) = (self.cluster.node_ids().collect(), as_of);
            }
        }
        let details: Vec<_> = named.iter().map(|&id| (id, self.cluster.detail(id))).collect();
        let mut views = take(&mut link.views);
        if self.audit.is_none() {
            let reading =
                Reading { as_of, jobs: self.cluster.read(&mut views), nodes: &views, details: &details };
            self.service.engine.step(as_of, Event::Slurm(reading), &mut self.service.actions);
            self.service.slurm.views = views;
            return self.carry_out();
        }
        let jobs = self.cluster.read(&mut views).to_vec();
        let answering = self.cluster.node_ids().filter_map(|id| self.cluster.node(id).slurmd()).collect();
        let reading = TakenReading { as_of, views, jobs, details, answering };
        let delay = if self.transport.strikes(TransportFault::StaleReading) {
            MAX_READING_TIME + Span::from_secs(1) + self.transport.up_to(MAX_CALL_DELAY)
        } else {
            self.transport.delay(TransportFault::SlowReading, MAX_READING_TIME)
        };
        if delay == Span::ZERO {
            return self.deliver_reading(reading);
        }
        self.service.slurm.is_reading = true;
        self.service.inbox.add(as_of + delay, Message::Reading(reading));
    }

    pub(super) fn deliver_reading(
        &mut self,
        TakenReading { as_of, views, jobs, details, answering }: TakenReading,
    ) {
        self.service.slurm.is_reading = false;
        if let Some(audit) = &mut self.audit {
            audit.see_reading(self.now, as_of, &views, &answering);
        }
        self.tell(Event::Slurm(Reading { as_of, nodes: &views, jobs: &jobs, details: &details }));
        self.service.slurm.views = views;
    }

    fn read_jobs(&mut self, watched: &[JobId]) {
        if !self.reading_fails() {
            let (running, ended) = (self.cluster.running(), self.cluster.ended(watched));
            self.tell(Event::Jobs { as_of: self.now, running: &running, ended: &ended });
        }
    }

    pub(super) fn send_to_slurm(&mut self, action: Action) {
        let at = self.now + self.transport.delay(TransportFault::SlowCommand, MAX_COMMAND_DELAY);
        let link = &mut self.service.slurm;
        if at == self.now && link.delayed.is_empty() && link.down_until <= at {
            let as_of = link.last_read_at;
            self.land(as_of, action);
        } else {
            link.delayed.push_back((at, link.last_read_at, action));
        }
    }

    /// Returns whether something has landed, so that Slurm must move before it is read.
    pub(super) fn land_delayed(&mut self) -> bool {
        let mut has_landed = false;
        while let Some((_, as_of, action)) =
            self.service.slurm.delayed.pop_front_if(|(at, ..)| *at <= self.now)
        {
            let link = &mut self.service.slurm;
            match action {
                _ if link.down_until <= self.now => self.land(as_of, action),
                // The live service keeps these until Slurm has taken them.
                Action::SetAddresses(_) | Action::SlurmReservations(_) => {
                    link.delayed.push_front((link.down_until, as_of, action))
                }
                _ => {}
            }
            has_landed = true;
        }
        // What has waited behind those rests on a reading that is too old.
        let link = &mut self.service.slurm;
        if has_landed && self.now < link.down_until {
            link.delayed.retain(|(.., action)| {
                matches!(action, Action::SetAddresses(_) | Action::SlurmReservations(_))
            });
        }
        has_landed
    }

    fn land(&mut self, as_of: Time, action: Action) {
        match action {
            Action::Slurm(command, nodes) => self.land_command(as_of, &command, nodes),
            Action::SetAddresses(addresses) => {
                addresses.into_iter().for_each(|(id, address)| self.cluster.set_address(id, address));
            }
            Action::SlurmReservations(reservations) => self.cluster.set_reservations(&reservations),
            Action::Job(job, JobOrder::Requeue) if !self.transport.strikes(TransportFault::LostCommand) => {
                self.cluster.requeue(job.0);
            }
            _ => {}
        }
    }

    fn land_command(&mut self, as_of: Time, command: &Command, mut nodes: Vec<(NodeId, Premise)>) {
        // Unless time has passed since the reading, every premise holds.
        if self.audit.is_some() {
            nodes.retain(|(id, premise)| premise.holds(&self.cluster.jobs_on(*id)));
        }
        for (id, _) in nodes {
            if self.transport.strikes(TransportFault::LostCommand) {
                continue;
            }
            if let Some(audit) = &mut self.audit {
                audit.see_landing(self.now, as_of, command, id, &self.cluster);
            }
            self.cluster.obey(command, id);
        }
    }
}
