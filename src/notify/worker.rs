//! The thread that owns the outbox. Its caller never waits for a disk, a server or a command.
//!
//! Each destination is sent one notice at a time, and none waits for another destination.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::deliver::Undelivered;
use super::outbox::Outbox;
use super::{Notice, Output, deliver};
use crate::policy::notify::{Channel, Destination};
use crate::time::Time;

const MAX_BATCHES: usize = 1024;
/// How long a service that is stopping waits for tries under way, which would otherwise be made again.
const LAST_WAIT: Duration = Duration::from_secs(3);

type Batch = (Vec<Destination>, Vec<Notice>);
type Try = (Channel, Notice, Result<(), Undelivered>);

pub struct Worker {
    /// `None` only while it is dropped.
    batches: Option<mpsc::Sender<Batch>>,
    ended: std::sync::mpsc::Receiver<()>,
}

impl Worker {
    pub fn start(file: PathBuf) -> Worker {
        let ((batches, inbox), (running, ended)) = (mpsc::channel(MAX_BATCHES), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(work(file, inbox)),
                Err(error) => tracing::error!(%error, "cannot send notifications"),
            }
            running.send(())
        });
        Worker { batches: Some(batches), ended }
    }

    /// `destinations` replace those given before.
    pub fn send(&self, destinations: Vec<Destination>, notices: Vec<Notice>) {
        if self.batches.as_ref().is_some_and(|batches| batches.try_send((destinations, notices)).is_err()) {
            tracing::warn!("notifications are being dropped; is the state directory's disk stuck?");
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.batches = None;
        let _ = self.ended.recv_timeout(LAST_WAIT);
    }
}

async fn work(file: PathBuf, mut inbox: mpsc::Receiver<Batch>) {
    let (mut outbox, mut destinations) = (Outbox::load(&file), Vec::<Destination>::new());
    let (mut tries, mut busy, mut open) = (JoinSet::<Try>::new(), HashSet::new(), true);
    while open || !tries.is_empty() {
        let (now, mut wake) = (Time::now(), Time::NEVER);
        for destination in destinations.iter().filter(|_| open) {
            match outbox.next_for(&destination.channel).filter(|_| !busy.contains(&destination.channel)) {
                Some((due, notice)) if due <= now => {
                    let (destination, notice) = (destination.clone(), notice.clone());
                    busy.insert(destination.channel.clone());
                    tries.spawn(async move {
                        let result = deliver(&destination, &notice, Output::Dropped).await;
                        (destination.channel, notice, result)
                    });
                }
                Some((due, _)) => wake = wake.min(due),
                None => {}
            }
        }
        tokio::select! {
            batch = inbox.recv(), if open => match batch {
                Some((latest, notices)) => {
                    destinations = latest;
                    outbox.take(Time::now(), &destinations, notices);
                }
                None => open = false,
            },
            Some(Ok(done)) = tries.join_next() => {
                busy.remove(&done.0);
                settle(&mut outbox, done);
            }
            () = tokio::time::sleep((wake - now).to_std()), if wake < Time::NEVER => continue,
            else => continue,
        }
        if let Err(error) = outbox.save(&file) {
            tracing::warn!(%error, "cannot write {}, so a restart may repeat notifications", file.display());
        }
    }
}

fn settle(outbox: &mut Outbox, (channel, Notice { id, kind, .. }, result): Try) {
    match result {
        Ok(()) => {
            outbox.delivered(&channel, &id);
            tracing::info!(kind, "notified {channel}");
        }
        Err(error) => {
            let again = outbox.failed(Time::now(), &channel, &id, error.retry_after);
            let next = if again { "it will be tried again" } else { "it is given up" };
            tracing::warn!(kind, "cannot notify {channel}: {error}; {next}");
        }
    }
}
