//! Changing Slurm's state. Each call is safe to repeat.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use super::client::{Client, Error, field, one_line};
use super::{Author, JobRow, MESSAGE_PREFIX, hostlist};
use crate::time::Time;

/// Each has at most 15 characters and a comma.
const ADDRESSES_PER_CALL: usize = hostlist::MAX_ARGUMENT_BYTES / 16;
const JOBS_PER_CALL: usize = 2000;
const MAX_REASON: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub name: String,
    pub from: Time,
    pub until: Time,
    pub nodes: Vec<String>,
}

fn ours(text: &str) -> String {
    format!("{MESSAGE_PREFIX}{}", one_line(text, MAX_REASON))
}

impl Client {
    pub(super) async fn update_nodes(&self, names: &[String], settings: &[&str]) -> Result<(), Error> {
        let mut result = Ok(());
        for (list, _) in hostlist::arguments(names) {
            let nodes = format!("nodename={list}");
            let args = [&["update", nodes.as_str()], settings].concat();
            result = result.and(self.run("scontrol", &args).await.map(drop));
        }
        result
    }

    /// `state` is one of `scontrol`'s words, such as `power_up`.
    pub async fn set_state(&self, names: &[String], state: &str, reason: Option<&str>) -> Result<(), Error> {
        let state = format!("state={state}");
        match reason {
            Some(reason) => {
                let reason = format!("reason={}", Author::Service.sign(&one_line(reason, MAX_REASON)));
                self.update_nodes(names, &[&state, &reason]).await
            }
            None => self.update_nodes(names, &[&state]).await,
        }
    }

    /// Drains with a reason that someone else wrote.
    pub async fn restore_drain(&self, names: &[String], reason: &str) -> Result<(), Error> {
        let reason = if reason.trim().is_empty() { "drained" } else { reason };
        // scontrol drops one pair of outer quotes.
        self.update_nodes(names, &["state=drain", &format!("reason=\"{reason}\"")]).await
    }

    pub async fn set_addresses(&self, nodes: &[(String, Ipv4Addr)]) -> Result<(), Error> {
        let mut addresses = nodes.iter().map(|(_, address)| address.to_string());
        for part in nodes.chunks(ADDRESSES_PER_CALL) {
            for (list, count) in hostlist::arguments(&Vec::from_iter(part.iter().map(|(name, _)| name))) {
                let own = Vec::from_iter(addresses.by_ref().take(count)).join(",");
                self.run("scontrol", &["update", &format!("nodename={list}"), &format!("nodeaddr={own}")])
                    .await?;
            }
        }
        Ok(())
    }

    /// Downs and suspends the nodes. Returns their jobs.
    pub async fn fail(&self, names: &[String], reason: &str) -> Result<Vec<JobRow>, Error> {
        // Down comes first: a forced power-down alone leaves a running job stuck in COMPLETING.
        let jobs = self.down(names, reason).await?;
        self.set_state(names, "power_down_force", Some(reason)).await?;
        Ok(jobs)
    }

    /// Downs the nodes, which requeues their jobs or ends them. Returns those jobs.
    pub async fn down(&self, names: &[String], reason: &str) -> Result<Vec<JobRow>, Error> {
        let mut jobs = Vec::new();
        for (list, _) in hostlist::arguments(names) {
            jobs.extend(self.jobs_on(&list).await?);
        }
        let _ = self.annotate(&jobs.iter().map(|job| job.id).collect::<Vec<_>>(), reason).await;
        // A waiting srun would otherwise hear only "Node failure".
        for job in jobs.iter().filter(|job| !job.batch) {
            let _ = self.run("scontrol", &["notify", &job.id.to_string(), &ours(reason)]).await;
        }
        self.set_state(names, "down", Some(reason)).await?;
        Ok(jobs)
    }

    /// Batch jobs that wait for these nodes to boot, and that Slurm would end rather than requeue.
    pub(crate) async fn unstarted_no_requeue_jobs(&self, names: &[String]) -> Result<Vec<u32>, Error> {
        let mut ids = Vec::new();
        for (list, _) in hostlist::arguments(names) {
            let jobs = self.jobs_on(&list).await?.into_iter();
            ids.extend(
                jobs.filter(|job| job.batch && !job.requeueable && job.is_configuring()).map(|job| job.id),
            );
        }
        Ok(ids)
    }

    pub(crate) async fn allow_requeue(&self, jobs: &[u32], allowed: bool) -> Result<(), Error> {
        self.update_jobs(jobs, &format!("requeue={}", u8::from(allowed))).await
    }

    /// Replaces the two minutes that Slurm makes a requeued job wait.
    pub async fn start_jobs_at(&self, jobs: &[u32], at: Time) -> Result<(), Error> {
        self.update_jobs(jobs, &format!("starttime=uts{}", at.secs())).await
    }

    /// Puts `text` in the jobs' comments. Where the owner has written one, it goes in the admin's comment.
    pub async fn annotate(&self, jobs: &[u32], text: &str) -> Result<(), Error> {
        for part in jobs.chunks(JOBS_PER_CALL) {
            let mut rest = part.to_vec();
            for (field, key) in [("Comment", "comment"), ("Admin_Comment", "admincomment")] {
                if !rest.is_empty() {
                    let taken = self.commented(&rest, field).await?;
                    let free: Vec<u32> = rest.extract_if(.., |job| !taken.contains(job)).collect();
                    self.update_jobs(&free, &format!("{key}={}", ours(text))).await?;
                }
            }
        }
        Ok(())
    }

    async fn update_jobs(&self, jobs: &[u32], setting: &str) -> Result<(), Error> {
        let mut result = Ok(());
        for part in jobs.chunks(JOBS_PER_CALL) {
            let list = part.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            result = result
                .and(self.run("scontrol", &["update", &format!("jobid={list}"), setting]).await.map(drop));
        }
        result
    }

    /// The name and hostlist of each reservation whose name begins with `prefix`.
    pub async fn reservations(&self, prefix: &str) -> Result<Vec<(String, String)>, Error> {
        let text = self.run("scontrol", &["-a", "-o", "show", "reservations"]).await?;
        let all =
            text.lines().filter_map(|line| Some((field(line, "ReservationName")?, field(line, "Nodes")?)));
        Ok(all
            .filter(|(name, _)| name.starts_with(prefix))
            .map(|(name, nodes)| (name.into(), nodes.into()))
            .collect())
    }

    /// Makes the reservations whose names begin with `prefix` exactly `wanted`. No others are touched.
    pub async fn keep_reservations(&self, prefix: &str, wanted: &[Reservation]) -> Result<(), Error> {
        match self.set_reservations(prefix, wanted).await {
            // One node that Slurm has just dropped would leave all the others of its reservation open to jobs.
            Err(error) if error.to_string().contains("Invalid node name") => {
                let details = self.all_node_details().await?;
                let known: HashSet<&String> = details.iter().map(|node| &node.name).collect();
                let mut wanted = wanted.to_vec();
                wanted.iter_mut().for_each(|one| one.nodes.retain(|node| known.contains(node)));
                wanted.retain(|one| !one.nodes.is_empty());
                self.set_reservations(prefix, &wanted).await
            }
            result => result,
        }
    }

    async fn set_reservations(&self, prefix: &str, wanted: &[Reservation]) -> Result<(), Error> {
        let held = self.reservations(prefix).await?;
        let mut result = Ok(());
        for (name, _) in held.iter().filter(|(name, _)| wanted.iter().all(|other| other.name != *name)) {
            result = result.and(self.delete_reservation(name).await);
        }
        let now = Time::now();
        for reservation in wanted.iter().filter(|reservation| reservation.until > now) {
            let list = hostlist::compress(&reservation.nodes);
            let (name, nodes) = (format!("reservationname={}", reservation.name), format!("nodes={list}"));
            let start = format!("starttime=uts{}", reservation.from.max(now).secs());
            let end = format!("endtime=uts{}", reservation.until.secs());
            let args = match held.iter().find(|(name, _)| *name == reservation.name) {
                Some((_, held)) if *held == list => continue,
                Some(_) => vec!["update", &name, &nodes],
                None => vec![
                    "create",
                    "reservation",
                    &name,
                    &nodes,
                    &start,
                    &end,
                    "users=root",
                    "flags=maint,ignore_jobs",
                ],
            };
            result = result.and(self.run("scontrol", &args).await.map(drop));
        }
        result
    }

    /// `state` is one of `scontrol`'s words, such as `drain`.
    pub(crate) async fn set_partition_state(&self, name: &str, state: &str) -> Result<(), Error> {
        self.run("scontrol", &["update", &format!("partitionname={name}"), &format!("state={state}")])
            .await
            .map(drop)
    }

    pub(crate) async fn delete_reservation(&self, name: &str) -> Result<(), Error> {
        self.run("scontrol", &["delete", &format!("reservationname={name}")]).await.map(drop)
    }

    pub async fn reconfigure(&self) -> Result<(), Error> {
        self.run("scontrol", &["reconfigure"]).await.map(drop)
    }
}
