//! Serial consoles: saves a failed VM's before the VM is deleted, and shows them to root and Slurm's user.
//!
//! A start-up script may print a secret, so a console's text reaches no event, log or file that others can read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use super::answers::json;
use super::listener::Reply;
use super::{Message, Service};
use crate::control::console::{MAX_NODES, NOT_TRUSTED, NodeConsole, Source, withheld};
use crate::engine::{InstanceTarget, PoolId};
use crate::provider::Provider;
use crate::report::Entry;
use crate::store::consoles::{Consoles, Saved};
use crate::store::memory::Console;
use crate::time::{Span, Time};

/// The longest that a delete waits for its VM's console.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);
const LIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// Half of the connections for routine reads, so that other reads still pass.
const SAVES_AT_ONCE: usize = 16;
/// For each pool. VMs that fail together fail alike, so the rest are deleted unread.
const SAVES_PER_MINUTE: u32 = 100;
const PRUNE_EVERY: Span = Span::from_hours(1);

pub(super) struct ConsoleReads {
    /// By VM id. The sender is dropped when the read has ended.
    under_way: HashMap<u64, oneshot::Receiver<()>>,
    /// When each pool's current minute began, and the reads since then.
    minutes: HashMap<PoolId, (Time, u32)>,
    turns: Arc<Semaphore>,
    pruned_at: Time,
}

impl Default for ConsoleReads {
    fn default() -> ConsoleReads {
        ConsoleReads {
            under_way: HashMap::new(),
            minutes: HashMap::new(),
            turns: Arc::new(Semaphore::new(SAVES_AT_ONCE)),
            pruned_at: Time::LONG_AGO,
        }
    }
}

impl ConsoleReads {
    fn admit(&mut self, pool: PoolId, now: Time) -> bool {
        let minute = self.minutes.entry(pool).or_insert((now, 0));
        if now - minute.0 >= Span::from_mins(1) {
            *minute = (now, 0);
        }
        minute.1 += 1;
        minute.1 <= SAVES_PER_MINUTE
    }

    /// Ready at once, unless this VM's console is being saved.
    pub fn ended(&mut self, vm: u64) -> impl Future<Output = ()> + use<> {
        let read = self.under_way.remove(&vm);
        async move {
            if let Some(read) = read {
                let _ = read.await;
            }
        }
    }
}

async fn fetch(client: &dyn Provider, zone: String, node: &str) -> Result<Saved, String> {
    let text =
        client.console(&zone, node, usize::MAX).await.map_err(|failure| failure.message.to_string())?;
    Ok(Saved::new(zone, Time::now(), &text))
}

fn no_answer<T>(limit: Duration) -> Result<T, String> {
    Err(format!("no answer in {}s", limit.as_secs()))
}

impl Service {
    fn console_store(&self) -> Consoles {
        Consoles::new(&self.policy.state_dir)
    }

    pub(super) fn read_console(&mut self, target: InstanceTarget) {
        let (fleet, store) = (self.engine.fleet(), self.console_store());
        let pool = fleet.place_of(target.node).0;
        if !self.console_reads.admit(pool, Time::now()) {
            return;
        }
        let (client, crate::provider::InstanceRef { location: zone, name: node, .. }) = self.locate(target);
        let (reading, ended) = oneshot::channel();
        self.console_reads.under_way.insert(target.id, ended);
        let (turns, deadline) = (self.console_reads.turns.clone(), Instant::now() + SAVE_TIMEOUT);
        self.spawn(async move {
            let save = async {
                let _turn = turns.acquire().await;
                let (console, name) = (fetch(&*client, zone, &node).await?, node.clone());
                let stored = spawn_blocking(move || store.save(&name, &console)).await;
                stored
                    .unwrap_or_else(|error| Err(error.into()))
                    .map_err(|error| format!("cannot write it: {error}"))
            };
            let result = timeout_at(deadline, save).await.unwrap_or_else(|_| no_answer(SAVE_TIMEOUT));
            drop(reading);
            Some(Message::Console(target, result))
        });
    }

    pub(super) fn take_console(&mut self, target: InstanceTarget, result: Result<(), String>) {
        self.console_reads.under_way.remove(&target.id);
        let fleet = self.engine.fleet();
        let (pool, node) = (fleet.place_of(target.node).0, fleet.node_name(target.node));
        let (reason, text) = match &result {
            Ok(()) => (
                format!("the end of its console is saved; see `ebbtide console --saved {node}`"),
                withheld(&node),
            ),
            Err(why) => (format!("its console could not be saved: {why}"), format!("(not available: {why})")),
        };
        self.enter(Entry {
            at: Time::now(),
            kind: "console".into(),
            pool: Some(fleet.pool_name(pool).to_owned()),
            nodes: vec![node.clone()],
            jobs: Vec::new(),
            reason,
            attempt: None,
        });
        if result.is_ok() || !self.consoles.contains_key(&pool) {
            self.consoles.insert(pool, Console { node, text });
        }
    }

    /// Lets saved consoles expire also while no VM fails.
    pub(super) fn prune_consoles(&mut self) {
        if Time::now() - self.console_reads.pruned_at >= PRUNE_EVERY {
            self.console_reads.pruned_at = Time::now();
            let store = self.console_store();
            spawn_blocking(move || store.prune());
        }
    }

    pub(super) fn show_consoles(
        &self,
        names: Vec<String>,
        only_saved: bool,
        uid: u32,
        reply: oneshot::Sender<Reply>,
    ) {
        if !self.trusts(uid) {
            return drop(reply.send(Err(NOT_TRUSTED.into())));
        } else if names.len() > MAX_NODES {
            return drop(reply.send(Err(format!("name at most {MAX_NODES} nodes"))));
        }
        let fleet = self.engine.fleet();
        let show = |name: String| {
            let node = fleet.node(&name);
            let instance =
                node.and_then(|node| self.engine.node_status(node).instance).filter(|_| !only_saved);
            let live =
                instance.map(|target| self.locate(target)).map(|(provider, at)| (provider, at.location));
            show_console(self.console_store(), name, node.is_some(), live)
        };
        let consoles = join_all(names.into_iter().map(show));
        tokio::spawn(async move { reply.send(json(&consoles.await)) });
    }
}

/// The live console if the node has a VM that answers, and else the saved one.
async fn show_console(
    store: Consoles,
    node: String,
    known: bool,
    live: Option<(Arc<dyn Provider>, String)>,
) -> NodeConsole {
    let name = node.clone();
    let stored = spawn_blocking(move || store.load(&name)).await.unwrap_or_else(|error| Err(error.into()));
    let mut shown = NodeConsole::from_store(node, stored);
    shown.known |= known;
    let Some((client, zone)) = live else { return shown };
    match timeout(LIVE_TIMEOUT, fetch(&*client, zone, &shown.node))
        .await
        .unwrap_or_else(|_| no_answer(LIVE_TIMEOUT))
    {
        Ok(Saved { zone, read_at, text, .. }) => NodeConsole {
            source: Some(Source::Live),
            zone: Some(zone),
            read_at: Some(read_at),
            text: Some(text),
            ..shown
        },
        Err(why) => NodeConsole { error: Some(format!("its VM's console cannot be read: {why}")), ..shown },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_failures_cost_a_hundred_reads_and_starve_no_other_pool() {
        let (mut reads, now) = (ConsoleReads::default(), Time::EPOCH);
        assert_eq!((0..5000).filter(|_| reads.admit(PoolId(0), now)).count(), 100);
        assert!(reads.admit(PoolId(1), now));
        assert!(!reads.admit(PoolId(0), now + Span::from_secs(59)));
        assert!(reads.admit(PoolId(0), now + Span::from_secs(60)));
    }
}
