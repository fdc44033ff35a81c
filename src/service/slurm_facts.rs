//! Turns hook calls and readings of Slurm, which speak in names, into the engine's events, which speak in ids.

use std::sync::Arc;

use super::Service;
use super::slurm_worker::Snapshot;
use super::views::view_of;
use crate::engine::{Detail, Event, Job, JobId, NodeId, NodeView, Reading, Terms};
use crate::report::Entry;
use crate::slurm::{Settings, hostlist, resume_file};
use crate::store::spool::{Hook, Request};
use crate::time::Span;

impl Service {
    /// Our nodes in a hostlist. Slurm may have others.
    pub(super) fn nodes_in(&mut self, list: &str) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        let _ = hostlist::for_each(list, |name| nodes.extend(self.engine.node_named(name)));
        nodes
    }

    pub(super) fn read_spool(&mut self) {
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

    pub(super) fn take_snapshot(&mut self, snapshot: &Snapshot) {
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

    pub(super) fn take_settings(&mut self, settings: &Settings) {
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
}
