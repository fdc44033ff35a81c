//! The service's life: it stands by or it acts, and it begins each term of acting as it would after a restart.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedReceiver;

use super::election::{Duty, Term};
use super::listener::Reply;
use super::prologs::Waiter;
use super::startup::reread;
use super::web::metrics::Counters;
use super::web::overview::Overview;
use super::{Message, Sender, Service, Watchdog, answers};
use crate::control::{PolicyStatus, Request, Role, Status};
use crate::policy::Policy;
use crate::store::journal::Journal;
use crate::store::lease::Lease;
use crate::time::Time;

/// By then Slurm's own sweep starts a job whose nodes are up.
const PROLOG_PATIENCE: Duration = Duration::from_secs(30);

/// What outlasts a term.
pub(super) struct Host {
    pub policy_path: PathBuf,
    pub policy: Arc<Policy>,
    pub sender: Sender,
    pub inbox: UnboundedReceiver<Message>,
    pub counters: Counters,
    /// Prologs that began between slurmctld's take-over and ours.
    pub early: VecDeque<(Instant, Waiter)>,
}

impl Host {
    pub fn run(mut self, mut duty: Duty) -> anyhow::Result<()> {
        loop {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let next = match &duty {
                Duty::Act(term) => runtime.block_on(self.act(term)),
                Duty::StandBy(reason) => Ok(runtime.block_on(self.stand_by(reason))),
            };
            // This ends every call and command of the term, and only then may another service begin.
            runtime.shutdown_background();
            if let Duty::Act(Term { shared_dir, controller: Some(name), .. }) = &duty {
                let _ = Lease::release(shared_dir, name);
            }
            let Some(next) = next? else { return Ok(()) };
            duty = next;
            self.forget_results();
            let _ = self.reload();
        }
    }

    /// Results speak in the ids of the engine that asked for them.
    fn forget_results(&mut self) {
        let queued: Vec<Message> = std::iter::from_fn(|| self.inbox.try_recv().ok()).collect();
        for message in queued {
            if matches!(
                message,
                Message::Stop
                    | Message::Duty(_)
                    | Message::Control(..)
                    | Message::Overview(_)
                    | Message::Prolog(_)
            ) {
                let _ = self.sender.send(message);
            }
        }
    }

    fn reload(&mut self) -> Result<(), String> {
        self.policy = Arc::new(reread(&self.policy_path, &self.policy)?.policy);
        Ok(())
    }

    /// Returns the next duty, or `None` when told to stop.
    async fn act(&mut self, term: &Term) -> anyhow::Result<Option<Duty>> {
        let mut service = Service::start(self, term)?;
        if let Some((controller, until)) = &term.predecessor {
            service.succeed(controller, *until);
        }
        for (_, waiter) in self.early.drain(..) {
            service.receive(Message::Prolog(waiter));
        }
        service.act();
        let next = service.run(&mut self.inbox).await;
        let news = match &next {
            None => "stopped; VMs and jobs carry on".into(),
            Some(Duty::StandBy(reason)) => format!("stood down: {reason}"),
            Some(Duty::Act(_)) => "starting afresh".into(),
        };
        service.log("service", news);
        service.act();
        self.policy = service.policy;
        Ok(next)
    }

    async fn stand_by(&mut self, reason: &str) -> Option<Duty> {
        tracing::info!(kind = "standby", "on standby: {reason}");
        let mut watchdog = Watchdog::ready();
        loop {
            self.early.retain(|(since, _)| since.elapsed() < PROLOG_PATIENCE);
            let message = tokio::select! {
                message = self.inbox.recv() => message?,
                () = watchdog.feed() => continue,
                () = tokio::time::sleep(Duration::from_secs(1)), if !self.early.is_empty() => continue,
            };
            match message {
                Message::Stop => return None,
                Message::Duty(duty) => return Some(duty),
                Message::Prolog(waiter) => self.early.push_back((Instant::now(), waiter)),
                Message::Control(call, reply) => drop(reply.send(self.answer(call.request, reason))),
                Message::Overview(reply) => drop(
                    reply.send(Box::new(Overview { status: self.status(reason), ..Overview::default() })),
                ),
                Message::Reload => drop(self.reload()),
                _ => {}
            }
        }
    }

    fn answer(&mut self, request: Request, reason: &str) -> Reply {
        match request {
            Request::Status => answers::json(&self.status(reason)),
            Request::Events(query) => {
                let events = Journal::open(&self.policy.state_dir).and_then(|journal| journal.events(&query));
                answers::json(&events.map_err(|error| format!("{error:#}"))?)
            }
            // Anyone may ask: the file is read before a take-over in any case.
            Request::Reload => self.reload().and_then(|()| answers::json(&self.policy.digest)),
            _ => Err(format!("the service here is on standby ({reason}); run this beside the active one")),
        }
    }

    fn status(&self, reason: &str) -> Status {
        Status {
            cluster: self.policy.cluster.clone(),
            role: Role::Standby,
            standby_reason: Some(reason.to_owned()),
            policy: PolicyStatus::of(&self.policy_path, &self.policy, None),
            ..Status::default()
        }
    }
}

impl Service {
    /// Drops what this machine kept from before the other's term. That service has dealt with it.
    fn succeed(&mut self, controller: &str, until: Time) {
        let spool = &self.spool;
        let is_stale = |file: &PathBuf| spool.read(file).is_ok_and(|request| request.at <= until);
        let stale: Vec<PathBuf> = spool.pending().unwrap_or_default().into_iter().filter(is_stale).collect();
        stale.iter().for_each(|file| drop(fs::remove_file(file)));
        let intents = self.journal.intents().unwrap_or_default();
        self.batch.closed.extend(intents.iter().map(|intent| intent.serial));
        let (hooks, requests) = (stale.len(), intents.len());
        self.log(
            "service",
            format!(
                "took over from {controller}; dropped as out of date: {hooks} hook calls, {requests} requests"
            ),
        );
    }
}
