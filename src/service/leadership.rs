//! The service's life: it stands by or it acts, and it begins each term of acting as it would after a restart.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedReceiver;

use super::election::{Leadership, Term};
use super::listener::{Call, Reply};
use super::policy_file::PolicyFile;
use super::prologs::Waiter;
use super::queries::{self, Deferred};
use super::state_dir::Finding;
use super::web::metrics::Counters;
use super::web::overview::Overview;
use super::{Message, Sender, Service, Watchdog, answers, storage};
use crate::control::{PolicyStatus, Request, Role, Status};
use crate::policy::Policy;
use crate::store::lease::Lease;
use crate::store::reader::Reader;
use crate::time::Time;

/// By then Slurm's own sweep starts a job whose nodes are up.
const PROLOG_PATIENCE: Duration = Duration::from_secs(30);

/// What outlasts a term.
pub(super) struct Host {
    pub policy_file: PolicyFile,
    pub policy: Arc<Policy>,
    pub sender: Sender,
    pub inbox: UnboundedReceiver<Message>,
    pub counters: Counters,
    /// Prologs that began between slurmctld's take-over and ours.
    pub early: VecDeque<(Instant, Waiter)>,
}

impl Host {
    pub fn run(mut self, mut role: Leadership) -> anyhow::Result<()> {
        // The policy has just been chosen for the first duty.
        let mut is_first = true;
        loop {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let next = match &role {
                Leadership::Act(term) => runtime.block_on(async {
                    if !is_first {
                        self.reload_for(term).await;
                    }
                    self.act(term).await
                }),
                Leadership::StandBy(reason) => Ok(runtime.block_on(self.stand_by(reason))),
            };
            // This ends every call and command of the term, and only then may another service begin.
            runtime.shutdown_background();
            if let Leadership::Act(Term { shared_dir, controller: Some(name), .. }) = &role
                && !matches!(next, Ok(Some(Leadership::Act(_))))
            {
                let _ = Lease::release(shared_dir, name);
            }
            let Some(next) = next? else { return Ok(()) };
            (role, is_first) = (next, false);
            self.forget_results();
        }
    }

    /// Results speak in the ids of the engine that asked for them.
    fn forget_results(&mut self) {
        let queued: Vec<Message> = std::iter::from_fn(|| self.inbox.try_recv().ok()).collect();
        for message in queued {
            if matches!(
                message,
                Message::Stop
                    | Message::Leadership(_)
                    | Message::Control(..)
                    | Message::Query(..)
                    | Message::Overview(_)
                    | Message::Prolog(_)
                    | Message::PrologKilled(_)
            ) {
                let _ = self.sender.send(message);
            }
        }
    }

    /// Returns the next duty, or `None` when told to stop.
    async fn act(&mut self, term: &Term) -> anyhow::Result<Option<Leadership>> {
        let mut service = Service::start(self, term)?;
        if let Some((controller, until)) = &term.predecessor {
            service.succeed(controller, *until);
        }
        for (_, waiter) in self.early.drain(..) {
            service.receive(Message::Prolog(waiter));
        }
        service.act();
        let next = service.run(&mut self.inbox, term).await;
        let news = match &next {
            None => "stopped; VMs and jobs carry on".into(),
            Some(Leadership::StandBy(reason)) => format!("stood down: {reason}"),
            Some(Leadership::Act(_)) => "starting afresh".into(),
        };
        service.log("service", news);
        service.act();
        (self.policy, self.policy_file) = (service.policy, service.policy_file);
        Ok(next)
    }

    async fn stand_by(&mut self, reason: &str) -> Option<Leadership> {
        tracing::info!(kind = "standby", "on standby: {reason}");
        let mut watchdog = Watchdog::ready();
        let mut storage_error = self.keep_state(Finding::Intact);
        loop {
            self.early.retain(|(since, _)| since.elapsed() < PROLOG_PATIENCE);
            let message = tokio::select! {
                message = self.inbox.recv() => message?,
                () = watchdog.feed() => continue,
                () = tokio::time::sleep(Duration::from_secs(1)), if !self.early.is_empty() => continue,
            };
            match message {
                Message::Stop => return None,
                Message::Leadership(role) => return Some(role),
                Message::Prolog(waiter) => self.early.push_back((Instant::now(), waiter)),
                Message::Control(call, reply) => drop(reply.send(self.answer(call, reason).await)),
                Message::Query(request, reply) => drop(reply.send(match request {
                    Request::Status => {
                        queries::status(self.status(reason, &storage_error), self.policy_file.clone())
                    }
                    Request::Events(query) => queries::events(Reader::new(&self.policy.state_dir), query),
                    _ => Deferred::ready(Err(refusal(reason))),
                })),
                Message::Overview(reply) => {
                    let (mut status, file) = (self.status(reason, &storage_error), self.policy_file.clone());
                    let _ = reply.send(Deferred::new(Reader::default(), move |_| {
                        status.policy = file.status(&status.policy.applied);
                        Overview { status, ..Overview::default() }
                    }));
                }
                Message::StateDir(finding) => storage_error = self.keep_state(finding),
                Message::Reload => drop(self.reload_on_standby().await),
                _ => {}
            }
        }
    }

    /// Keeps a standby's copy of the policy. Returns why it cannot.
    fn keep_state(&self, finding: Finding) -> Option<String> {
        let dir = &self.policy.state_dir;
        let kept = match finding {
            Finding::Intact | Finding::Restored => self.policy_file.store(dir, dir),
            Finding::Unusable(error) => {
                storage::restart_if_that_helps(&error, (&self.policy_file, dir), None, &self.sender);
                Err(error)
            }
        };
        kept.err().map(|error| format!("{error:#}"))
    }

    async fn answer(&mut self, Call { request, uid }: Call, reason: &str) -> Reply {
        // Anyone may ask, as the file is read before a take-over in any case. But a check in the cloud takes
        // long enough to delay one.
        let is_trusted = [0, rustix::process::geteuid().as_raw()].contains(&uid);
        match request {
            Request::Reload | Request::CheckReload if !is_trusted && self.reload_needs_the_cloud() => {
                Err("only root and the service's user may have a standby drop a pool".into())
            }
            Request::Reload => {
                self.reload_on_standby().await.and_then(|()| answers::json(&self.policy.digest))
            }
            Request::CheckReload => {
                answers::json(&self.check_reload().await.map_err(|refusal| refusal.reason)?.policy().digest)
            }
            _ => Err(refusal(reason)),
        }
    }

    fn status(&self, reason: &str, storage_error: &Option<String>) -> Status {
        Status {
            cluster: self.policy.cluster.clone(),
            role: Role::Standby,
            standby_reason: Some(reason.to_owned()),
            policy: PolicyStatus { applied: self.policy.digest.clone(), ..PolicyStatus::default() },
            storage_errors: storage_error.iter().cloned().collect(),
            ..Status::default()
        }
    }
}

fn refusal(reason: &str) -> String {
    format!("the service here is on standby ({reason}); run this beside the active one")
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
