//! The agent of a running node: refreshes, lost datasets, health, and the warnings that the VM is stopping.
//!
//! Each has its own thread, so a warning never waits for a transfer. Only our own drain is ever lifted.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

use super::drain::DATASET_MISSING;
use super::fault::{Cause, Result, warn_of};
use super::journal::Priority;
use super::metadata::Metadata;
use super::node::Node;
use super::shutdown::{Warning, report_shutdowns, report_termination};
use super::stage::{self, Outcome};
use crate::policy::metadata::{Config, REFRESH_KEY};
use crate::policy::stage::Dataset;
use crate::slurm::Author;

const TICK: Duration = Duration::from_secs(1);
const RESTAGE_PAUSE: Duration = Duration::from_secs(60);

/// What one thread does, given the node, its metadata server and its name.
type Task = Box<dyn FnOnce(&Node, &Metadata, &str) + Send>;

impl Node {
    /// Runs until it is killed. SIGHUP refreshes every dataset.
    pub fn watch(self, in_pod: bool) -> Result<Infallible> {
        let (warn, warnings) = mpsc::channel();
        let on_shutdown = warn.clone();
        if !in_pod {
            let on_shutdown = on_shutdown.clone();
            std::thread::spawn(move || report_shutdowns(&on_shutdown));
        }
        let (metadata, node) = (self.metadata()?, Arc::new(self));
        let hangups = metadata.http.wait(async { signal(SignalKind::hangup()) });
        let mut hangups = hangups.map_err(|error| Cause::Other.because(error))?;
        let name = node.name(&metadata)?;
        // One waiting order stands for any number.
        let (order, orders) = mpsc::sync_channel(1);
        let spawn = |work: Task| {
            let (node, metadata, name) = (node.clone(), metadata.clone(), name.clone());
            std::thread::spawn(move || work(&node, &metadata, &name));
        };
        spawn(Box::new(move |node, metadata, name| node.heed(metadata, name, &warnings)));
        spawn(Box::new(move |node, metadata, name| node.keep_fresh(metadata, name, &orders)));
        spawn(Box::new(|node, _, name| node.keep_healthy(&node.await_boot(), name)));
        spawn(Box::new(|node, _, name| {
            warn_of(node.make_up_prologs(&node.await_boot(), name));
        }));
        spawn(match in_pod {
            true => Box::new(move |_, metadata, _| report_termination(metadata, &on_shutdown)),
            // A Pod's log has slurmd's errors already.
            false => Box::new(|node, _, _| node.copy_slurmd_errors()),
        });
        let on_hangup = order.clone();
        spawn(Box::new(move |_, metadata, _| {
            while metadata.http.wait(hangups.recv()).is_some() {
                let _ = on_hangup.try_send(());
            }
        }));
        if node.has_metadata_server() {
            spawn(Box::new(move |_, metadata, _| {
                follow(metadata, "preempted", |value| value.trim() != "TRUE");
                let _ = warn.send(Warning::Preemption);
            }));
            spawn(Box::new(move |_, metadata, _| relay_orders(metadata, &order)));
        }
        tracing::info!("watching {name}");
        loop {
            node.publish(&metadata, Priority::Routine);
            std::thread::sleep(TICK);
        }
    }

    /// Refreshes the datasets named, or all, at once. Running jobs keep the versions that they have.
    pub fn refresh(&self, names: &[String], dry_run: bool) -> Result<Vec<(String, Result<Outcome>)>> {
        let (config, metadata) = (self.booted_config()?, self.metadata()?);
        if let Some(name) = names.iter().find(|&name| config.datasets.iter().all(|each| each.name != *name)) {
            return Err(
                Cause::Config.because(format!("no dataset is named {name:?}; see `ebbtide-agent status`"))
            );
        }
        let chosen = config.datasets.iter().filter(|each| names.is_empty() || names.contains(&each.name));
        let refresh = |dataset: &Dataset| {
            if dry_run {
                let directory = self.dataset_dir(&config, &dataset.name);
                return stage::preview(&dataset.source, &directory, &self.options(&config, &metadata)?);
            }
            self.refresh_one(&config, &metadata, dataset, false)
                .inspect(|_| self.publish(&metadata, Priority::Urgent))
        };
        let outcomes = chosen.map(|each| (each.name.clone(), refresh(each))).collect();
        Ok(outcomes)
    }

    fn refresh_one(
        &self,
        config: &Config,
        metadata: &Metadata,
        dataset: &Dataset,
        stagger: bool,
    ) -> Result<Outcome> {
        // The disk may have gone, and nothing must be staged onto the boot disk beneath it.
        self.prepare_disks(config)?;
        let mut options = self.options(config, metadata)?;
        options.delay *= u32::from(stagger);
        self.stage((config, metadata), dataset, &mut options)
    }

    fn await_boot(&self) -> Config {
        loop {
            let state = self.journal.read();
            match state.config.filter(|_| state.report.is_ready()) {
                Some(config) => break config,
                None => std::thread::sleep(TICK),
            }
        }
    }

    fn keep_fresh(&self, metadata: &Metadata, name: &str, orders: &Receiver<()>) {
        let config = self.await_boot();
        let is_lost =
            |dataset: &Dataset| self.store(&config, &dataset.name).is_ok_and(|store| !store.is_visible());
        let mut last_tried = vec![(Instant::now(), true); config.datasets.len()];
        // An agent that was restarted in the middle of a repair still has a drain to lift.
        let mut drained = self.journal.read().drained;
        loop {
            let ordered = orders.recv_timeout(TICK).is_ok();
            if !drained && config.datasets.iter().any(is_lost) {
                let noted = self.journal.update(|state| state.drained = true);
                drained =
                    warn_of(noted.and_then(|()| self.drain(name, Author::Agent, DATASET_MISSING))).is_some();
            }
            for (dataset, (at, succeeded)) in config.datasets.iter().zip(&mut last_tried) {
                let due = dataset.refresh.is_some_and(|interval| at.elapsed() >= interval.to_std());
                if ordered || due || is_lost(dataset) && (*succeeded || at.elapsed() >= RESTAGE_PAUSE) {
                    let outcome = warn_of(self.refresh_one(&config, metadata, dataset, true));
                    (*at, *succeeded) = (Instant::now(), outcome.is_some());
                    if outcome.is_none_or(|outcome| outcome.changed) {
                        self.publish(metadata, Priority::Urgent);
                    }
                }
            }
            if drained && !config.datasets.iter().any(is_lost) {
                let lifted = self.undrain(name, Author::Agent, DATASET_MISSING);
                drained = warn_of(lifted.and_then(|()| self.journal.update(|state| state.drained = false)))
                    .is_none();
            }
        }
    }
}

/// Orders a refresh whenever the metadata item for that gets a new value.
fn relay_orders(metadata: &Metadata, order: &SyncSender<()>) {
    let mut seen = None;
    // An item that does not exist yet cannot be waited on, but the list of them can.
    follow(metadata, "attributes/?recursive=true", |text| {
        let value = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default()[REFRESH_KEY].clone();
        if seen.replace(value.clone()).is_some_and(|seen| seen != value) {
            let _ = order.try_send(());
        }
        true
    });
}

/// Shows `go_on` each value of an item, until it returns false.
fn follow(metadata: &Metadata, path: &str, mut go_on: impl FnMut(&str) -> bool) {
    let mut etag: Option<String> = None;
    loop {
        match metadata.http.wait(metadata.poll(path, etag.as_deref())) {
            Ok(Some(found)) if !go_on(&found.text) => return,
            Ok(Some(found)) if etag.as_ref() != Some(&found.etag) => etag = Some(found.etag),
            // The poll ran out, or the server is away, as it is for a moment during live migration.
            _ => std::thread::sleep(TICK / 4),
        }
    }
}
