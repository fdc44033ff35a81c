//! Turns messages, which speak in names, into the engine's events, which speak in ids.

use std::sync::Arc;

use super::control::{self, Call};
use super::slurm_worker::{Snapshot, Work};
use super::views::view_of;
use super::{Message, Service};
use crate::cloud::FailureClass;
use crate::engine::{Detail, Event, Job, JobId, NodeId, NodeView, OpenAttempt, Reading, Terms, VmFact};
use crate::gce;
use crate::machines::Capacity;
use crate::slurm::{Settings, hostlist, resume_file};
use crate::store::journal::{Entry, Intent, Query};
use crate::store::spool::{Hook, Request};
use crate::time::{Span, Time};

const RECALLED_DELETIONS: u32 = 1000;

impl Service {
    pub(super) fn receive(&mut self, message: Message) {
        self.meter(&message);
        match message {
            Message::Spool => self.read_spool(),
            Message::Prolog(waiter) => {
                let nodes = self.nodes_in(&waiter.hostlist);
                if self.prologs.admit(waiter, nodes) {
                    self.slurm.send(Work::Read { details: Vec::new() });
                }
            }
            Message::Control(Call { request: control::Request::Staging, .. }, reply) => {
                self.ask_for_reports(reply)
            }
            Message::Report(node, report) => self.take_report(node, report),
            Message::Control(call, reply) => drop(reply.send(self.answer(call))),
            Message::Reload => drop(self.reload()),
            Message::Stop | Message::Duty(_) => {}
            Message::Overview(reply) => drop(reply.send(self.overview())),
            Message::Slurm(Ok(snapshot)) => self.take_snapshot(&snapshot),
            Message::Slurm(Err(error)) => {
                self.prologs.release_all();
                self.set_health("Slurm", Some(error));
            }
            Message::SlurmSettings(settings) => self.take_settings(&settings),
            Message::Requeued(jobs) => self.prologs.release(&jobs),
            Message::RunningJobs(as_of, jobs) => self.take_running_jobs(as_of, jobs),
            Message::Inventory(inventory) => self.take_inventory(inventory),
            Message::Listing(as_of, Ok(mut listing)) => {
                self.watch_cloud(&mut listing.vms, &listing.unreachable);
                self.set_health("Compute Engine", None);
                let vms = self.facts(&listing.vms);
                let unreachable: Vec<_> =
                    listing.unreachable.iter().map(|zone| self.engine.zone_named(zone)).collect();
                self.step(Event::Listing { as_of, vms: &vms, unreachable: &unreachable });
                self.look_in_on_boots();
            }
            Message::Listing(_, Err(failure)) => {
                self.set_health("Compute Engine", Some(failure.message.to_string()))
            }
            Message::Inspected(target, vm) => {
                let found = vm.and_then(|vm| self.fact(&vm));
                self.step(Event::Inspected { node: target.node, vm: target.id, found });
            }
            Message::Created(serial, outcome) => {
                if outcome.failure.as_ref().is_none_or(|failure| failure.class != FailureClass::Unknown) {
                    self.withdrawals.remove(&serial);
                    self.batch.closed.push(serial);
                }
                let vms = self.facts(&outcome.vms);
                self.boots.arrivals.extend(vms.iter().map(|fact| (fact.node, *fact)));
                let taken: Vec<NodeId> =
                    outcome.taken.iter().filter_map(|name| self.engine.node_named(name)).collect();
                self.step(Event::Created {
                    attempt: serial,
                    vms: &vms,
                    failure: outcome.failure,
                    taken: &taken,
                });
            }
            Message::Deleted(target, failure) => {
                self.step(Event::Deleted { node: target.node, zone: target.zone, failure })
            }
            Message::Reservation(as_of, id, state) => self.step(Event::Reservation { as_of, id, state }),
            Message::Money(message) => self.take_money(message),
            Message::Swept(clean) => self.step(Event::Swept { clean }),
            Message::Console(pool, console) => {
                self.log("console", format!("the last lines of {}:\n{}", console.node, console.text));
                self.consoles.insert(pool, console);
            }
        }
    }

    /// Logs a change, not every failed poll.
    fn set_health(&mut self, what: &str, error: Option<String>) {
        let slot = if what == "Slurm" { &mut self.health.slurm_error } else { &mut self.health.cloud_error };
        match (std::mem::replace(slot, error.clone()), error) {
            (None, Some(error)) => {
                tracing::error!(%error, "{what} cannot be read");
                self.log(
                    "unreachable",
                    format!("{what} cannot be read, so nothing is deleted on its account: {error}"),
                );
            }
            (Some(_), None) => self.log("reachable", format!("{what} can be read again")),
            _ => {}
        }
    }

    /// Our nodes in a hostlist. Slurm may have others.
    pub(super) fn nodes_in(&mut self, list: &str) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        let _ = hostlist::for_each(list, |name| nodes.extend(self.engine.node_named(name)));
        nodes
    }

    fn read_spool(&mut self) {
        // A suspension says something only about a VM that the engine already knows.
        if !self.health.has_inventory {
            return;
        }
        let files = self.spool.pending().unwrap_or_default();
        for file in &files {
            match self.spool.read(file) {
                Ok(request) => self.take_hook(&request),
                Err(error) => tracing::error!(%error, "{} is set aside", file.display()),
            }
        }
        self.act();
        files.iter().for_each(|file| drop(std::fs::remove_file(file)));
    }

    fn take_hook(&mut self, request: &Request) {
        let nodes = self.nodes_in(&request.nodes);
        let listed =
            request.resume_file.as_deref().and_then(|text| resume_file::parse(text).ok()).unwrap_or_default();
        let job = |job: &resume_file::ResumedJob| {
            Arc::new(Job { id: JobId(job.job_id), nodes: self.nodes_in(&job.nodes), terms: None })
        };
        let jobs: Vec<Arc<Job>> = listed.iter().map(job).collect();
        let foreign = if nodes.is_empty() { ", for nodes of no pool" } else { "" };
        self.enter(Entry {
            at: request.at,
            kind: "hook".into(),
            pool: None,
            nodes: hostlist::expand(&request.nodes).unwrap_or_default(),
            jobs: listed.iter().map(|job| job.job_id).collect(),
            reason: format!("Slurm called {}{foreign}", request.hook.program()),
            attempt: None,
        });
        match request.hook {
            Hook::Resume => self.step(Event::Resume { at: request.at, nodes: &nodes, jobs: &jobs }),
            Hook::Suspend | Hook::ResumeFail => self.step(Event::Suspend { at: request.at, nodes: &nodes }),
        }
    }

    fn take_snapshot(&mut self, snapshot: &Snapshot) {
        let mut views = vec![NodeView::default(); self.engine.fleet().node_count()];
        for row in &snapshot.rows {
            let view = view_of(row, &mut self.notes);
            let listed = hostlist::for_each(&row.nodes, |name| {
                let Some(node) = self.engine.node_named(name) else { return };
                views.resize(views.len().max(node.0 as usize + 1), NodeView::default());
                views[node.0 as usize] = view;
                if name.contains('.') {
                    self.slurm_names.insert(node, name.to_owned());
                }
            });
            if let Err(error) = listed {
                return self.set_health("Slurm", Some(error.to_string()));
            }
        }
        self.set_health("Slurm", None);
        let mut jobs = Vec::new();
        for job in &snapshot.jobs {
            let exclusive =
                self.policy.partition(&job.partition).is_some_and(|partition| partition.exclusive);
            let terms = Some(Terms { exclusive, requeueable: job.requeueable, limit: job.limit });
            jobs.push(Arc::new(Job { id: JobId(job.id), nodes: self.nodes_in(&job.nodes), terms }));
        }
        let detail = |found: &crate::slurm::NodeDetail| {
            Some((
                self.engine.fleet().node(&found.name)?,
                Detail { last_busy: found.last_busy, booted_at: found.boot_time, address: found.address },
            ))
        };
        let details: Vec<(NodeId, Detail)> = snapshot.details.iter().filter_map(detail).collect();
        for found in &snapshot.details {
            if let Some((node, at)) = self.engine.fleet().node(&found.name).zip(found.boot_time) {
                self.amend(node, |boot| _ = boot.kernel_at.get_or_insert(at));
            }
        }
        let nodes: Vec<(NodeId, NodeView)> = (0..).map(NodeId).zip(views.iter().copied()).collect();
        self.prologs.review(snapshot.as_of, views, &snapshot.jobs);
        // The engine starts with its first reading, and by then it must have heard what the last run left.
        if !self.health.has_inventory {
            return;
        }
        self.watch_slurm(snapshot.as_of, &nodes);
        self.step(Event::Slurm(Reading {
            as_of: snapshot.as_of,
            nodes: &nodes,
            jobs: &jobs,
            details: &details,
        }));
        // In case a hook could not wake us.
        self.read_spool();
    }

    fn take_settings(&mut self, settings: &Settings) {
        let policy = self.policy.clone();
        for pool in &policy.pools {
            let (Some(id), Some(timeout)) = (self.engine.fleet().pool(&pool.name), settings.resume_timeout())
            else {
                continue;
            };
            if timeout <= pool.boot_allowance() {
                let (name, boot) = (&pool.name, pool.boot_allowance());
                self.warn_once(format!("pool `{name}` may take {boot} to boot, but Slurm gives up after {timeout}; run `ebbtide slurm-conf --apply`"));
            }
            self.step(Event::ResumeTimeout { pool: id, timeout });
        }
        let limit = settings.get("PrologEpilogTimeout").and_then(|text| text.parse::<i64>().ok());
        // One more poll may pass before the prolog is let go. 65534 means that there is no limit.
        let patience = |secs| Span::from_secs(secs) * 4 / 5 - policy.slurm.poll_interval;
        self.prologs.patience = limit.filter(|secs| *secs < 65_534).map(patience);
        // Hooks run as Slurm's user, who must be able to write to the spool of a service that runs as root.
        let uid = settings
            .get("SlurmUser")
            .and_then(|user| user.rsplit_once('(')?.1.trim_end_matches(')').parse().ok());
        if uid.is_some() && rustix::process::geteuid().is_root() {
            let _ = std::os::unix::fs::chown(self.spool.dir(), uid, None);
        }
        self.health.slurm_uid = uid;
    }

    fn take_inventory(&mut self, mut inventory: gce::Inventory) {
        self.watch_cloud(&mut inventory.vms, &[]);
        let mut intents = self.journal.intents().unwrap_or_default();
        for found in inventory.queued {
            if intents.iter().all(|intent| intent.serial != found.serial) {
                intents.push(Intent::from(found));
            }
        }
        // Of two for one node, the newer stands.
        intents.sort_by_key(|intent| std::cmp::Reverse(intent.serial));
        self.batch.closed.extend(intents.iter().map(|intent| intent.serial));
        let open = |intent: &Intent| OpenAttempt {
            serial: intent.serial,
            nodes: intent.nodes.iter().filter_map(|name| self.engine.node_named(name)).collect(),
            zone: self.engine.zone_named(&intent.zone),
            capacity: intent.capacity,
            sent_at: intent.sent_at,
        };
        let open: Vec<OpenAttempt> = intents.iter().map(open).collect();
        let vms = self.facts(&inventory.vms);
        self.set_health("Compute Engine", None);
        self.health.has_inventory = true;
        self.step(Event::Inventory { vms: &vms, open: &open });
        for fact in &vms {
            if let Ok(Some(boot)) = self.journal.boot(fact.id) {
                self.track(fact.node, boot);
            }
        }
        self.recall_boot_times();
        self.recall_deletions();
        self.read_spool();
        self.slurm.send(Work::Read { details: Vec::new() });
    }

    /// A VM that the last run had let go of need not sit out an orphan's grace period.
    fn recall_deletions(&mut self) {
        for kind in ["power_down", "delete"] {
            let query = Query { kind: Some(kind.into()), limit: RECALLED_DELETIONS, ..Query::default() };
            let query = Query { since: Some(Time::now() - Span::from_hours(1)), ..query };
            for entry in self.journal.events(&query).unwrap_or_default() {
                let nodes: Vec<NodeId> =
                    entry.nodes.iter().filter_map(|name| self.engine.node_named(name)).collect();
                self.step(Event::Suspend { at: entry.at, nodes: &nodes });
            }
        }
    }

    fn facts(&mut self, vms: &[gce::Vm]) -> Vec<VmFact> {
        vms.iter().filter_map(|vm| self.fact(vm)).collect()
    }

    pub(super) fn fact(&mut self, vm: &gce::Vm) -> Option<VmFact> {
        let Some(node) = self.engine.node_named(&vm.name) else {
            self.warn_once(format!(
                "VM {} has this cluster's labels but is of no pool, so it is left alone",
                vm.name
            ));
            return None;
        };
        let zone = self.engine.zone_named(&vm.zone);
        if vm.block.as_ref() != self.blocks.get(&node) {
            self.blocks.remove(&node);
            self.blocks.extend(vm.block.clone().map(|block| (node, block)));
        }
        let pool = self.engine.fleet().place_of(node).0;
        let rungs = &self.engine.pool(pool).rungs;
        // The label says which rung made it, unless the policy has changed since; then the name must do.
        let suits = |rung: &usize| {
            let reference = rungs.get(*rung).and_then(|rung| rung.reservation.as_ref());
            reference.is_some_and(|wanted| {
                wanted.future || vm.reservation.as_ref().is_none_or(|name| *name == wanted.name)
            })
        };
        let candidates = vm.rung.map(usize::from).into_iter().chain(0..rungs.len()).filter(suits);
        let reservation = candidates
            .filter(|_| vm.capacity == Capacity::Reservation)
            .find_map(|rung| self.engine.reservation_of(pool, rung, zone));
        Some(VmFact {
            node,
            zone,
            id: vm.id,
            status: vm.status,
            address: vm.address,
            capacity: vm.capacity,
            reservation,
            placement: vm.placement,
            created_at: vm.created_at.min(Time::now()),
            started_at: vm.started_at,
            expires_at: vm.expires_at,
            template: vm.template.as_deref().map(|name| self.engine.template_named(name)),
            maintenance: vm.maintenance,
        })
    }
}

impl From<gce::Attempt> for Intent {
    fn from(attempt: gce::Attempt) -> Intent {
        let gce::Attempt { serial, names, zone, capacity, sent_at, .. } = attempt;
        Intent { serial, nodes: names, zone, capacity, sent_at }
    }
}
