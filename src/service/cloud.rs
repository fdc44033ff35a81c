//! Polls the cloud, and runs each of the engine's cloud actions as a task.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;

use super::{Message, Sender, Service};
use crate::engine::{Create, OpenAttempt, ReservationId, Serial, VmTarget};
use crate::gce::{self, Found};
use crate::policy::{Policy, ReservationRef};
use crate::time::Time;

/// What the polling task works from.
#[derive(Clone)]
pub(super) struct Poll {
    client: gce::Client,
    interval: Duration,
    reservations: Vec<(ReservationId, ReservationRef, String)>,
}

impl Poll {
    pub fn new(
        client: &gce::Client,
        policy: &Policy,
        reservations: Vec<(ReservationId, ReservationRef, String)>,
    ) -> Poll {
        Poll { client: client.clone(), interval: policy.cloud.poll_interval.to_std(), reservations }
    }

    async fn read_reservations(&self, service: &Sender) {
        let read = async |(id, reference, zone): &(ReservationId, ReservationRef, String)| {
            let as_of = Time::now();
            if let Ok(state) = self.client.reservation(reference, zone).await {
                let _ = service.send(Message::Reservation(as_of, *id, state));
            }
        };
        join_all(self.reservations.iter().map(read)).await;
    }
}

pub(super) async fn poll(mut settings: watch::Receiver<Poll>, service: Sender) {
    let mut has_inventory = false;
    loop {
        let poll = settings.borrow_and_update().clone();
        let as_of = Time::now();
        if has_inventory {
            let (listing, ()) = tokio::join!(poll.client.list(), poll.read_reservations(&service));
            let _ = service.send(Message::Listing(as_of, listing));
        } else {
            let (inventory, (), ()) =
                tokio::join!(poll.client.inventory(), poll.read_reservations(&service), poll.client.warm());
            has_inventory = inventory.is_ok();
            let _ = service.send(
                inventory.map_or_else(|failure| Message::Listing(as_of, Err(failure)), Message::Inventory),
            );
        }
        if let Ok(Ok(())) = tokio::time::timeout(poll.interval, settings.changed()).await {
            let client = settings.borrow().client.clone();
            client.warm().await;
        }
    }
}

/// For a call that the engine expects no answer to.
fn complain(node: &str, what: &str, result: Result<(), crate::cloud::Failure>) -> Option<Message> {
    let failure = result.err()?;
    tracing::warn!(node, "{what}: {}", failure.message);
    None
}

impl Service {
    pub(super) fn aim_cloud_poll(&mut self) {
        let fleet = self.engine.fleet();
        let describe = |id| {
            let (reference, zone) = fleet.reservation(id);
            (id, reference.clone(), fleet.zone_name(zone).to_owned())
        };
        let reservations = self.engine.reservations_in_use().into_iter().map(describe).collect();
        self.cloud_poll.send_replace(Poll::new(&self.cloud, &self.policy, reservations));
    }

    pub(super) fn spawn<F>(&self, task: impl FnOnce(gce::Client) -> F)
    where
        F: Future<Output = Option<Message>> + Send + 'static,
    {
        let (task, service) = (task(self.cloud.clone()), self.sender.clone());
        tokio::spawn(async move { task.await.map(|message| service.send(message).is_ok()) });
    }

    /// Runs a call about one VM, which is given its zone and name.
    fn spawn_for<F>(&self, target: VmTarget, task: impl FnOnce(gce::Client, String, String) -> F)
    where
        F: Future<Output = Option<Message>> + Send + 'static,
    {
        let fleet = self.engine.fleet();
        self.spawn(|client| {
            task(client, fleet.zone_name(target.zone).to_owned(), fleet.node_name(target.node))
        });
    }

    pub(super) fn attempt_of(&self, open: &OpenAttempt) -> gce::Attempt {
        let fleet = self.engine.fleet();
        gce::Attempt {
            serial: open.serial,
            pool: fleet.pool_name(fleet.place_of(open.nodes[0]).0).to_owned(),
            zone: fleet.zone_name(open.zone).to_owned(),
            capacity: open.capacity,
            names: open.nodes.iter().map(|node| fleet.node_name(*node)).collect(),
            sent_at: open.sent_at,
        }
    }

    fn withdrawal(&mut self, serial: Serial) -> watch::Receiver<bool> {
        self.withdrawals.entry(serial).or_insert_with(|| watch::Sender::new(false)).subscribe()
    }

    pub(super) fn create(&mut self, create: &Create) {
        let request = gce::Create {
            attempt: self.attempt_of(&create.attempt),
            pool: self.engine.pool(create.pool).as_ref().clone(),
            rung: create.rung,
            min_count: create.min_count,
            placement: create.placement,
            run_for: create.run_for,
            queue_for: create.queue_for,
        };
        let (serial, withdraw) = (create.attempt.serial, self.withdrawal(create.attempt.serial));
        self.spawn(async move |client| {
            Some(Message::Created(serial, client.create(&request, withdraw).await))
        });
    }

    pub(super) fn follow(&mut self, open: &OpenAttempt) {
        let (attempt, withdraw) = (self.attempt_of(open), self.withdrawal(open.serial));
        self.spawn(async move |client| {
            Some(Message::Created(attempt.serial, client.follow(&attempt, withdraw).await))
        });
    }

    pub(super) fn delete(&mut self, target: VmTarget) {
        let console_saved = self.console_reads.ended(target.id);
        self.spawn_for(target, async move |client, zone, name| {
            console_saved.await;
            Some(Message::Deleted(target, client.delete(&zone, &name, target.capacity).await.err()))
        });
    }

    /// If the read fails, the next listing prompts another.
    pub(super) fn inspect(&self, target: VmTarget) {
        self.spawn_for(target, async move |client, zone, name| {
            match client.get(&zone, &name).await.ok()? {
                Found::Ours(vm) => Some(Message::Inspected(target, Some(vm))),
                Found::Foreign | Found::Absent => Some(Message::Inspected(target, None)),
            }
        });
    }

    /// If it fails, the node runs into its boot timeout.
    pub(super) fn reset(&self, target: VmTarget) {
        self.spawn_for(target, async move |client, zone, name| {
            complain(&name, "the VM could not be reset", client.reset(&zone, &name).await)
        });
    }

    pub(super) fn start_maintenance(&self, target: VmTarget) {
        self.spawn_for(target, async move |client, zone, name| {
            complain(
                &name,
                "its maintenance could not be started",
                client.perform_maintenance(&zone, &name).await,
            )
        });
    }

    pub(super) fn report_faulty(&self, target: VmTarget) {
        self.spawn_for(target, async move |client, zone, name| {
            let reported = client.report_faulty(&zone, &name, "The node failed its health check.").await;
            complain(&name, "its host could not be reported", reported)
        });
    }

    pub(super) fn start_vm(&self, target: VmTarget) {
        self.spawn_for(target, async move |client, zone, name| {
            complain(&name, "the VM could not be started", client.start(&zone, &name).await)
        });
    }

    pub(super) fn sweep(&self, before: Serial, keep: Vec<Serial>) {
        self.spawn(async move |client| {
            let swept = client.sweep(before, &keep).await;
            let swept =
                swept.inspect_err(|failure| tracing::warn!("cleaning up failed: {}", failure.message));
            Some(Message::Swept(swept.unwrap_or(false)))
        });
    }
}
