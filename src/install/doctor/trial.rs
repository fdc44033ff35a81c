//! `doctor --live`: one VM is created, booted and deleted, by the calls that the service makes.
//!
//! Its name is no node's, so neither Slurm nor the service has anything to do with it.

use std::io::{self, Write};
use std::sync::Arc;

use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::Report;
use crate::cloud::{Failure, FailureClass};
use crate::gce::{Attempt, Client, Create, Found, TRIAL_INFIX};
use crate::machines::Capacity;
use crate::policy::{FLEX_RUN_RANGE, Policy, Pool, Rung};
use crate::time::{Span, Time};

pub const CHECK: &str = "live";
/// The longest wait in the flex-start queue, and the VM's life beyond its boot.
const MARGIN: Span = Span::from_mins(10);
const CONSOLE_LINES: usize = 1000;
/// What systemd and Google's guest environment print when a boot is through.
const BOOTED: [&str; 3] = ["Started slurmd", "Started Slurm node daemon", "Finished running startup scripts"];

pub struct Trial<'a> {
    policy: &'a Arc<Policy>,
    pool: &'a Pool,
    rung: usize,
    name: String,
}

#[derive(Default, Serialize)]
pub struct Tried {
    vm: String,
    zone: String,
    create_s: Option<f64>,
    boot_s: Option<f64>,
    delete_s: Option<f64>,
}

/// A terminal that has gone must not keep the VM from being deleted, as `eprintln!` would.
fn say(progress: &str) {
    let _ = writeln!(io::stderr(), "{progress}");
}

/// Turns true at the first signal to stop. Later ones are ignored.
fn interruption() -> io::Result<watch::Receiver<bool>> {
    let (sender, receiver) = watch::channel(false);
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()] {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                say("Stopping, as soon as the VM is deleted.");
                sender.send_replace(true);
            }
        });
    }
    Ok(receiver)
}

impl<'a> Trial<'a> {
    /// The pool that is named, or else the cheapest.
    pub fn choose(policy: &'a Arc<Policy>, named: Option<&str>) -> Option<Trial<'a>> {
        // A queue would keep the user waiting.
        let rung_of =
            |pool: &Pool| pool.rungs.iter().position(|rung| rung.kind != Capacity::FlexStart).unwrap_or(0);
        let price = |pool: &Pool| pool.rungs[rung_of(pool)].price.unwrap_or(f64::INFINITY);
        let pools = policy.pools.iter().filter(|pool| named.is_none_or(|name| pool.name == name));
        let pool =
            pools.min_by(|a, b| price(a).total_cmp(&price(b)).then(a.machine.vcpus.cmp(&b.machine.vcpus)))?;
        let name =
            format!("{}-{}{TRIAL_INFIX}{:06x}", policy.cluster, pool.name, Uuid::new_v4().as_fields().0 >> 8);
        Some(Trial { policy, pool, rung: rung_of(pool), name })
    }

    fn rung(&self) -> &Rung {
        &self.pool.rungs[self.rung]
    }

    fn life(&self) -> Span {
        (self.pool.boot_allowance() + MARGIN).min(FLEX_RUN_RANGE.1)
    }

    pub fn offer(&self) -> String {
        let (rung, life) = (self.rung(), self.life());
        let price = match rung.price {
            Some(hourly) => {
                let most = hourly * life.secs_f64() / 3600.0;
                format!(
                    "It costs ${hourly:.2} an hour without its disks, so at most about ${most:.2} in the {life} that it may live."
                )
            }
            None => format!("Its price is not known, since the pool has no `price`. It may live {life}."),
        };
        let (project, zones) = (&self.policy.cloud.project, rung.zones.join(" or "));
        format!(
            "The trial is one {} VM ({}) of pool {} in {zones}, project {project}.\n{price}",
            rung.machine_type, rung.kind, self.pool.name
        )
    }

    pub async fn run(&self, report: &mut Report) -> anyhow::Result<Tried> {
        let (client, mut stop) = (Client::new(self.policy.clone())?, interruption()?);
        let mut tried = Tried { vm: self.name.clone(), ..Tried::default() };
        let mut mark = Time::now();
        let mut lap = |done: &str| {
            let took = Time::now() - std::mem::replace(&mut mark, Time::now());
            say(&format!("{done} in {}.", took.rough()));
            Some(took.secs_f64())
        };
        say(&format!("Creating {}.", self.name));
        let failure = self.create(&client, &stop, &mut tried.zone).await;
        if failure.is_none() {
            tried.create_s = lap("Created");
            tokio::select! {
                biased;
                _ = stop.wait_for(|stop| *stop) => {}
                booted = self.boot(&client, &tried.zone) => match booted {
                    Ok(()) => tried.boot_s = lap("Booted"),
                    Err(cause) => report.error(CHECK, cause, "mend the template's image or start-up script, or raise boot_timeout"),
                },
            }
        }
        let (name, zone, project) = (&self.name, &tried.zone, &self.policy.cloud.project);
        let by_hand = format!("gcloud compute instances delete {name} --zone {zone} --project {project}");
        // Whatever the create said, only the cloud knows whether there is a VM.
        let exists = match &failure {
            None => true,
            Some(failure) => {
                let found = client.get(zone, name).await;
                found.map_or(failure.class == FailureClass::Unknown, |found| matches!(found, Found::Ours(_)))
            }
        };
        if exists {
            match client.delete(zone, name, self.rung().kind).await {
                Ok(()) => tried.delete_s = lap("Deleted"),
                Err(error) => {
                    report.error(CHECK, format!("{name} could not be deleted: {}", error.message), &by_hand)
                }
            }
        }
        if let Some(failure) = failure.filter(|failure| failure.class != FailureClass::Cancelled) {
            let cure = match failure.class {
                FailureClass::Unknown => format!("it may yet appear; if so: {by_hand}"),
                FailureClass::Config | FailureClass::ReservationMissing => {
                    "mend what the message names".into()
                }
                _ => "try again later, or another pool with --pool".into(),
            };
            report.error(CHECK, format!("{name} was not created: {}", failure.message), cure);
        }
        if *stop.borrow() && tried.boot_s.is_none() {
            report.error(CHECK, "the trial was interrupted", "run it again");
        }
        Ok(tried)
    }

    /// Tries each zone while they are short of capacity, and leaves the last in `zone`.
    async fn create(
        &self,
        client: &Client,
        stop: &watch::Receiver<bool>,
        zone: &mut String,
    ) -> Option<Failure> {
        use FailureClass::{ReservationFull, ReservationMissing, Stockout, Unknown};
        let mut failure = None;
        for next in &self.rung().zones {
            zone.clone_from(next);
            let attempt = Attempt {
                serial: Uuid::new_v4().as_u64_pair().1 % (1 << 53),
                pool: self.pool.name.clone(),
                zone: zone.clone(),
                capacity: self.rung().kind,
                names: vec![self.name.clone()],
                sent_at: Time::now(),
            };
            let request = Create {
                attempt,
                pool: self.pool.clone(),
                rung: self.rung,
                min_count: 1,
                placement: None,
                // So Google deletes it even if we are killed.
                run_for: Some(self.life()),
                queue_for: Some(MARGIN),
            };
            failure = client.create(&request, stop.clone()).await.failure;
            if failure.as_ref().is_some_and(|failure| failure.class == Unknown) {
                failure = client.follow(&request.attempt, stop.clone()).await.failure;
            }
            if !failure.as_ref().is_some_and(|failure| {
                matches!(failure.class, Stockout | ReservationFull | ReservationMissing)
            }) {
                break;
            }
        }
        failure
    }

    async fn boot(&self, client: &Client, zone: &str) -> Result<(), String> {
        let mut console = String::new();
        let watch = async {
            loop {
                console = client
                    .console(zone, &self.name, CONSOLE_LINES)
                    .await
                    .unwrap_or_else(|error| error.message.to_string());
                let failed = |line: &str| {
                    line.contains("startup-script") && line.contains("exit status") && !line.ends_with(" 0")
                };
                // The first sign counts: `slurmd` itself will fail, since the VM is no node.
                if let Some(line) =
                    console.lines().find(|line| failed(line) || BOOTED.iter().any(|sign| line.contains(sign)))
                {
                    return !failed(line);
                }
                sleep(self.policy.cloud.poll_interval.to_std() / 2).await;
            }
        };
        let what = match timeout(self.pool.boot_allowance().to_std(), watch).await {
            Ok(true) => return Ok(()),
            Ok(false) => "its start-up script failed".to_owned(),
            Err(_) => format!("it did not finish booting in {}", self.pool.boot_allowance()),
        };
        let lines: Vec<&str> = console.lines().collect();
        let end = lines[lines.len().saturating_sub(10)..].join("\n             ");
        Err(format!("{} was created, but {what}. Its console ends:\n             {end}", self.name))
    }
}
