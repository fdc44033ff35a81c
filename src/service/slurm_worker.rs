//! The one task that talks to Slurm. Commands go in order, and a reading begins only after all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};

use super::job_orders::JobOrders;
use super::{Message, Sender};
use crate::engine::JobOrder;
use crate::policy::Policy;
use crate::slurm::{Client, Error, JobRow, NodeDetail, NodeRow, Reservation};
use crate::time::{Span, Time};

/// A command that has waited this long rests on a reading that is too old. The engine asks again.
const STALE_AFTER: Duration = Duration::from_secs(5);
const HURRIED_POLL: Duration = Duration::from_millis(400);
/// The most that a stream of requests for readings is slowed to.
const MAX_READ_GAP: Duration = Duration::from_millis(300);
const SETTINGS_EVERY: Duration = Duration::from_secs(60);
/// After this long, Slurm's own wait for a requeued job is over anyway.
const RESTART_PATIENCE: Span = Span::from_mins(2);

pub(super) struct Snapshot {
    pub as_of: Time,
    pub rows: Vec<NodeRow>,
    pub jobs: Vec<JobRow>,
    pub details: Vec<NodeDetail>,
}

pub(super) enum Order {
    SetState { state: &'static str, reason: Option<String> },
    RestoreDrain(String),
    Down(String),
    Fail { reason: String, not_before: Option<Time> },
}

pub(super) enum Work {
    Order(Order, Vec<String>, Instant),
    Addresses(Vec<(String, Ipv4Addr)>),
    Reservations(Vec<Reservation>),
    Annotate(Vec<u32>, String),
    ReadJobs,
    Job(u32, JobOrder),
    Read {
        details: Vec<String>,
    },
    /// Whether VMs may register at any moment.
    Hurry(bool),
    Reconfigure(Client, Duration),
}

pub(super) struct Handle(mpsc::UnboundedSender<Work>);

/// Starts the names of our Slurm reservations.
pub(super) fn reservation_prefix(policy: &Policy) -> String {
    format!("ebbtide_{}_", policy.cluster)
}

impl Handle {
    pub fn start(policy: &Policy, service: Sender) -> Handle {
        let (sender, inbox) = mpsc::unbounded_channel();
        let worker = Worker {
            client: Client::new(policy),
            prefix: reservation_prefix(policy),
            interval: policy.slurm.poll_interval.to_std(),
            service,
            patient: policy.serving.shadow,
            hurry: false,
            details: None,
            addresses: BTreeMap::new(),
            reservations: None,
            comments: BTreeMap::new(),
            restarts: BTreeMap::new(),
            jobs_wanted: false,
            job_orders: JobOrders::default(),
            settings_due: Instant::now(),
        };
        tokio::spawn(worker.run(inbox));
        Handle(sender)
    }

    pub fn send(&self, work: Work) {
        let _ = self.0.send(work);
    }

    pub fn reconfigure(&self, policy: &Policy) {
        self.send(Work::Reconfigure(Client::new(policy), policy.slurm.poll_interval.to_std()));
    }
}

struct Worker {
    client: Client,
    prefix: String,
    interval: Duration,
    service: Sender,
    /// A shadow only polls: its commands have no effect, so it would ask for readings without end.
    patient: bool,
    hurry: bool,
    /// Present while a reading is wanted.
    details: Option<BTreeSet<String>>,
    /// These four are kept until Slurm has taken them.
    addresses: BTreeMap<String, Ipv4Addr>,
    reservations: Option<Vec<Reservation>>,
    comments: BTreeMap<u32, String>,
    /// Requeued jobs: when they may start, and when we stop trying to say so.
    restarts: BTreeMap<u32, (Time, Time)>,
    jobs_wanted: bool,
    job_orders: JobOrders,
    settings_due: Instant,
}

impl Worker {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Work>) {
        let (mut last_read, mut cost, mut gap) = (None::<Instant>, Duration::ZERO, Duration::ZERO);
        loop {
            // A large cluster's reading is dear, so hurrying never takes more than a fifth of the time.
            let hurried = self.hurry || !self.restarts.is_empty();
            let interval =
                if hurried { HURRIED_POLL.max(cost * 4).min(self.interval) } else { self.interval };
            let wanted = if self.details.is_some() { gap } else { interval };
            let pause = if self.patient { self.interval } else { wanted };
            let due = last_read.map_or_else(Instant::now, |at| at + pause);
            match timeout_at(due, inbox.recv()).await {
                Ok(Some(work)) => {
                    self.take(work).await;
                    if inbox.is_empty() {
                        self.push_addresses().await;
                    }
                    continue;
                }
                Ok(None) => return,
                Err(_) => {}
            }
            let started = Instant::now();
            let eager = last_read.is_some_and(|at| started < at + MAX_READ_GAP * 2);
            gap = if eager { (gap + Duration::from_millis(10)).min(MAX_READ_GAP) } else { Duration::ZERO };
            let reading = self.read().await;
            (last_read, cost) = (Some(Instant::now()), started.elapsed());
            let known = reading.as_ref().ok().map(|snapshot| snapshot.rows.clone());
            let _ = self.service.send(Message::Slurm(reading.map_err(|error| error.to_string())));
            let Some(rows) = known else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            // What the engine makes of the reading goes before the chores.
            tokio::task::yield_now().await;
            while let Ok(work) = inbox.try_recv() {
                self.take(work).await;
            }
            self.chores(&rows).await;
        }
    }

    async fn take(&mut self, work: Work) {
        match work {
            Work::Order(_, _, queued) if queued.elapsed() > STALE_AFTER => {}
            Work::Order(order, names, _) => report(self.obey(order, &names).await),
            Work::Addresses(addresses) => self.addresses.extend(addresses),
            Work::Reservations(wanted) => {
                self.reservations = Some(wanted);
                self.details.get_or_insert_default();
            }
            Work::Annotate(jobs, text) => {
                self.comments.extend(jobs.into_iter().map(|job| (job, text.clone())));
                self.details.get_or_insert_default();
            }
            Work::ReadJobs => {
                self.jobs_wanted = true;
                self.details.get_or_insert_default();
            }
            Work::Job(job, order) => {
                self.job_orders.queue.push((job, order));
                self.details.get_or_insert_default();
            }
            Work::Read { details } => self.details.get_or_insert_default().extend(details),
            Work::Hurry(hurry) => self.hurry = hurry,
            Work::Reconfigure(client, interval) => {
                (self.client, self.interval, self.settings_due) = (client, interval, Instant::now());
                self.details.get_or_insert_default();
            }
        }
    }

    async fn obey(&mut self, order: Order, names: &[String]) -> Result<(), Error> {
        match order {
            Order::SetState { state, reason } => self.client.set_state(names, state, reason.as_deref()).await,
            Order::RestoreDrain(reason) => self.client.restore_drain(names, &reason).await,
            Order::Down(reason) => {
                let jobs = self.client.down(names, &reason).await?;
                self.follow_evicted(&jobs, None);
                Ok(())
            }
            Order::Fail { reason, not_before } => {
                let jobs = self.client.fail(names, &reason).await?;
                self.follow_evicted(&jobs, not_before);
                Ok(())
            }
        }
    }

    fn follow_evicted(&mut self, jobs: &[JobRow], not_before: Option<Time>) {
        for job in jobs {
            self.comments.remove(&job.id);
            if job.requeueable {
                self.restart_soon(job.id, not_before);
            }
        }
        let _ = self.service.send(Message::Requeued(jobs.iter().map(|job| job.id).collect()));
    }

    fn restart_soon(&mut self, job: u32, not_before: Option<Time>) {
        let now = Time::now();
        // A launch in the same second as the kill would be taken for the old one.
        self.restarts.insert(job, (not_before.unwrap_or(now + Span::from_secs(1)), now + RESTART_PATIENCE));
    }

    async fn read(&mut self) -> Result<Snapshot, Error> {
        let wanted: Vec<String> = self.details.take().unwrap_or_default().into_iter().collect();
        let as_of = Time::now();
        let details = self.client.node_details(&wanted).await?;
        let rows = self.client.nodes().await?;
        let waits = |row: &NodeRow| {
            row.state.has("powering_up")
                || (row.state.has("powered_down") && row.state.base() == crate::slurm::Base::Busy)
        };
        let jobs = if rows.iter().any(waits) { self.client.configuring_jobs().await? } else { Vec::new() };
        Ok(Snapshot { as_of, rows, jobs, details })
    }

    async fn push_addresses(&mut self) {
        let pending: Vec<(String, Ipv4Addr)> =
            self.addresses.iter().map(|(name, address)| (name.clone(), *address)).collect();
        match self.client.set_addresses(&pending).await {
            Ok(()) => self.addresses.clear(),
            Err(error) => tracing::debug!(%error, "node addresses will be set after the next reading"),
        }
    }

    async fn chores(&mut self, rows: &[NodeRow]) {
        if !self.addresses.is_empty() {
            // One name that Slurm does not know would spoil every call.
            let known: BTreeSet<String> = rows
                .iter()
                .flat_map(|row| crate::slurm::hostlist::expand(&row.nodes).unwrap_or_default())
                .collect();
            self.addresses.retain(|name, _| known.contains(name));
            self.push_addresses().await;
        }
        report(self.restart_jobs().await);
        if let Some(wanted) = self.reservations.take() {
            let result = self.client.keep_reservations(&self.prefix, &wanted).await;
            self.reservations = result.is_err().then_some(wanted);
            report(result);
        }
        // After the reservations, so that no job starts unseen behind the reading, or returns to where it was.
        for job in self.job_orders.carry_out(&self.client).await {
            self.restart_soon(job, None);
        }
        if std::mem::take(&mut self.jobs_wanted) {
            let as_of = Time::now();
            report(
                self.client
                    .running_jobs()
                    .await
                    .map(|jobs| _ = self.service.send(Message::RunningJobs(as_of, jobs))),
            );
        }
        let mut by_text: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for (job, text) in std::mem::take(&mut self.comments) {
            by_text.entry(text).or_default().push(job);
        }
        for (text, jobs) in by_text {
            // A job may have ended meanwhile.
            let _ = self.client.annotate(&jobs, &text).await;
        }
        if self.settings_due <= Instant::now()
            && let Ok(settings) = self.client.settings().await
        {
            self.settings_due = Instant::now() + SETTINGS_EVERY;
            let _ = self.service.send(Message::SlurmSettings(settings));
        }
    }

    /// Slurm imposes its wait when a requeued job has finished completing, so ours is set after that.
    async fn restart_jobs(&mut self) -> Result<(), Error> {
        let now = Time::now();
        self.restarts.retain(|_, (_, give_up)| *give_up > now);
        if self.restarts.is_empty() {
            return Ok(());
        }
        let jobs = self.client.jobs_among(&self.restarts.keys().copied().collect::<Vec<_>>()).await?;
        let mut ready: BTreeMap<Time, Vec<u32>> = BTreeMap::new();
        self.restarts.retain(|id, (start, _)| match jobs.iter().find(|job| job.id == *id) {
            Some(job) if job.state == "COMPLETING" => true,
            Some(job) if job.state == "PENDING" => {
                ready.entry((*start).max(now).to_second()).or_default().push(*id);
                false
            }
            _ => false,
        });
        for (start, ids) in ready {
            self.client.start_jobs_at(&ids, start).await?;
        }
        Ok(())
    }
}

fn report(result: Result<(), Error>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a command to Slurm failed; it is sent again if it is still needed");
    }
}
