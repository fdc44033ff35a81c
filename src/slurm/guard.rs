//! Keeps new jobs off nodes while a command that could harm one is checked and sent.
//!
//! Slurm has no compare-and-set, and a drain requeues a job that waits for the node to power up. A maintenance
//! reservation with `ignore_jobs` bars new jobs, and does nothing to those that the node holds.

use std::collections::HashMap;

use super::client::{Client, Error, field};
use super::{Settings, hostlist};
use crate::names::split_node;
use crate::time::Span;

/// By then a guard that nobody has lifted ends by itself.
pub const BRIEF: Span = Span::from_mins(2);

const UNTIL_RESTART: Span = Span::from_hours(360 * 24);

/// Starts the names of the guards that last until slurmctld restarts.
pub fn restart_prefix(cluster: &str) -> String {
    format!("ebbtide-restart_{cluster}_")
}

/// The reservations that make up one guard.
#[must_use]
#[derive(Default)]
pub struct Guard(Vec<String>);

/// By node: each job that it holds, and whether that job still waits for its nodes to boot.
pub type Holders = HashMap<String, Vec<(u32, bool)>>;

impl Client {
    /// The reservations' names begin with `stem`.
    pub(crate) async fn guard(&self, stem: &str, nodes: &[String], lasts: Span) -> Result<Guard, Error> {
        let mut guard = Guard::default();
        for (list, _) in hostlist::arguments(nodes) {
            let name = format!("{stem}_{}", &uuid::Uuid::new_v4().simple().to_string()[..8]);
            let (named, nodes) = (format!("reservationname={name}"), format!("nodes={list}"));
            let minutes = format!("duration={}", lasts.secs() / 60);
            let args = ["create", "reservation", &named, &nodes, "starttime=now", &minutes];
            let created =
                self.run("scontrol", &[&args[..], &["users=root", "flags=maint,ignore_jobs"]].concat()).await;
            guard.0.push(name);
            if let Err(error) = created {
                let _ = self.lift(guard).await;
                return Err(error);
            }
        }
        Ok(guard)
    }

    /// Like [`Self::holders`], and fails if the guard has gone meanwhile.
    pub(crate) async fn holders_behind(&self, guard: &Guard) -> Result<Holders, Error> {
        let holders = self.holders().await?;
        self.check_guard(guard).await.map(|()| holders)
    }

    /// Fails if the guard has gone, as it does in a crash of slurmctld.
    pub(crate) async fn check_guard(&self, guard: &Guard) -> Result<(), Error> {
        let held = self.reservations("").await?;
        match guard.0.iter().find(|name| held.iter().all(|(other, _)| other != *name)) {
            Some(name) => {
                Err(Error::Failed { program: "scontrol".into(), message: format!("Slurm has lost {name}") })
            }
            None => Ok(()),
        }
    }

    pub(crate) async fn lift(&self, guard: Guard) -> Result<(), Error> {
        let mut result = Ok(());
        for name in guard.0 {
            result = result.and(self.delete_reservation(&name).await);
        }
        result
    }

    /// Keeps jobs off nodes whose lines are about to change, until the controller that has `settings` restarts.
    pub(crate) async fn guard_until_restart(
        &self,
        cluster: &str,
        settings: &Settings,
        nodes: &[String],
    ) -> Result<Guard, Error> {
        self.guard(&(restart_prefix(cluster) + settings.boot_time()), nodes, UNTIL_RESTART).await
    }

    /// Whether nodes are guarded until the running controller restarts.
    pub(crate) async fn awaits_restart(&self, cluster: &str) -> Result<bool, Error> {
        let stem = format!("{}{}_", restart_prefix(cluster), self.settings().await?.boot_time());
        Ok(!self.reservations(&stem).await?.is_empty())
    }

    /// Lifts the guards that waited for a restart which has now happened.
    pub(crate) async fn lift_restart_guards(&self, cluster: &str, settings: &Settings) -> Result<(), Error> {
        let prefix = restart_prefix(cluster);
        let waiting = format!("{prefix}{}_", settings.boot_time());
        let names = self.reservations(&prefix).await?.into_iter().map(|(name, _)| name);
        self.lift(Guard(names.filter(|name| !name.starts_with(&waiting)).collect())).await
    }

    /// Takes the `maint` flag off the cluster's nodes if no reservation accounts for it.
    ///
    /// Slurm clears the flag only if it remembers having set it, which a restart or a reconfiguration makes it forget.
    /// An update of any reservation has it work the flag out afresh.
    pub(crate) async fn clear_stale_flags(&self, cluster: &str, stem: &str) -> Result<(), Error> {
        let reservations = self.run("scontrol", &["-a", "-o", "show", "reservations"]).await?;
        let is_maintenance = |line: &str| {
            field(line, "State") == Some("ACTIVE")
                && field(line, "Flags").is_some_and(|flags| flags.split(',').any(|flag| flag == "MAINT"))
        };
        if reservations.lines().any(is_maintenance) {
            return Ok(());
        }
        let flagged = self.nodes().await?.into_iter().filter(|row| row.state.has("maintenance"));
        let mut nodes = flagged.flat_map(|row| hostlist::expand(&row.nodes).unwrap_or_default());
        let Some(node) = nodes.find(|node| split_node(cluster, node).is_some()) else { return Ok(()) };
        let guard = self.guard(stem, &[node], BRIEF).await?;
        let named = format!("reservationname={}", guard.0.concat());
        let updated = self.run("scontrol", &["update", &named, "duration=1"]).await;
        self.lift(guard).await.and(updated.map(drop))
    }

    /// A job that has ended, and is only completing, holds no node.
    pub(crate) async fn holders(&self) -> Result<Holders, Error> {
        let mut holders = Holders::new();
        for job in self.queue().await?.iter().filter(|job| job.state != "COMPLETING") {
            let hold =
                |node: &str| holders.entry(node.to_owned()).or_default().push((job.id, job.is_configuring()));
            hostlist::for_each(&job.nodes, hold).map_err(|_| Error::Output {
                program: "squeue",
                line: job.nodes.chars().take(120).collect(),
            })?;
        }
        Ok(holders)
    }
}
