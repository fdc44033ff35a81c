//! Finds the project's automatically consumed reservations that the policy would leave empty and paid for.
//!
//! Either a pool's VMs would fit one that no rung names, or a rung names one that its VMs do not fit.

use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::Value;

use super::api::Call;
use super::automatic::MATCH_IT;
use super::describe::attached_gpus;
use super::errors::Kind;
use super::wire::Long;
use super::{Client, Finding};
use crate::names::bare_name;
use crate::policy::Rung;

const FIELDS: &str = "name,status,specificReservationRequired,specificReservation";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    name: String,
    status: String,
    specific_reservation_required: bool,
    specific_reservation: Held,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Held {
    count: Long,
    in_use_count: Long,
    instance_properties: Value,
}

/// A rung in the zone of a reservation.
struct Candidate<'a> {
    pool: &'a str,
    rung: &'a Rung,
    names_it: bool,
    fits: bool,
}

/// Google demands the same machine type, minimum CPU platform, GPUs and Local SSD.
fn matches(held: &Value, rung: &Rung, template: &Value) -> bool {
    let platform = |properties: &Value| {
        let named = properties["minCpuPlatform"].as_str().unwrap_or_default().to_lowercase();
        Some(named).filter(|named| !matches!(named.as_str(), "" | "automatic" | "any cpu platform"))
    };
    let disks = template["disks"].as_array().into_iter().flatten();
    let attached_ssds = disks.filter(|disk| disk["type"] == "SCRATCH").count();
    let held_ssds = held["localSsds"].as_array().map_or(0, Vec::len);
    held["machineType"].as_str().map(bare_name) == Some(&rung.machine_type)
        && platform(held) == platform(template)
        // What comes with a machine type need not be listed.
        && (!rung.machine_type.starts_with("n1-") || attached_gpus(held) == attached_gpus(template))
        && (rung.machine.local_ssds > 0 || held_ssds == attached_ssds)
}

impl Client {
    pub(crate) async fn review_unused(&self) -> Vec<Finding> {
        let reviews: Vec<_> = self.zones().into_iter().map(|zone| self.unused_in(zone)).collect();
        let mut findings: Vec<Finding> = join_all(reviews).await.into_iter().flatten().collect();
        findings.dedup();
        findings
    }

    async fn unused_in(&self, zone: &str) -> Vec<Finding> {
        let warning = |pool: &str, cause, cure| Finding {
            topic: "reservations",
            error: false,
            pool: pool.into(),
            cause,
            cure,
        };
        let listed =
            match self.list_all::<Listed>(Call::list(self.zone_path(zone, "reservations")), FIELDS).await {
                Ok(listed) => listed,
                Err(error) if error.kind == Kind::Denied => {
                    let cause =
                        "cannot list reservations, so one that the policy leaves empty would go unnoticed";
                    return vec![warning("", cause.into(), "grant compute.reservations.list".into())];
                }
                // The review of the pools reports an outage, or a zone that does not exist.
                Err(_) => return Vec::new(),
            };
        let mut findings = Vec::new();
        for Listed { name, status, specific_reservation_required, specific_reservation: held } in listed {
            if specific_reservation_required || matches!(&*status, "DELETING" | "INVALID") {
                continue;
            }
            let mut candidates = self.candidates(zone, &name, &held.instance_properties).await;
            if candidates.iter().any(|one| one.names_it) {
                // The review of the pool reports another machine type.
                let is_of_type = |rung: &Rung| held.instance_properties["machineType"] == *rung.machine_type;
                candidates.retain(|one| one.names_it && !one.fits && is_of_type(one.rung));
                findings.extend(candidates.iter().map(|Candidate { pool, rung, .. }| {
                    let cause = format!(
                        "VMs of template {} do not match reservation {name} in {zone}",
                        rung.template
                    );
                    warning(pool, cause, MATCH_IT.into())
                }));
                continue;
            }
            let Some(Candidate { pool, rung, .. }) = candidates.into_iter().find(|one| one.fits) else {
                continue;
            };
            // A VM that other tooling made for the cluster leaves its slot empty when it is replaced.
            let ours =
                self.list_labelled(zone, super::names::ROLE_LABEL, "compute").await.unwrap_or_default();
            let ours = ours.iter().filter(|vm| vm.reservation.as_ref() == Some(&name)).count() as u64;
            let empty = held.count.0.saturating_sub(held.in_use_count.0.saturating_sub(ours));
            if empty > 0 {
                let cause = format!(
                    "reservation {name} in {zone} is paid for and would hold {empty} of its {} VMs, but the policy \
                     leaves it empty",
                    rung.machine_type
                );
                let cure = format!(
                    "put {{ kind = \"reservation\", name = \"{name}\" }} first in the pool's capacity"
                );
                findings.push(warning(pool, cause, cure));
            }
        }
        findings
    }

    /// The zone's rungs, but for those whose templates cannot be read.
    async fn candidates(&self, zone: &str, name: &str, held: &Value) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::new();
        for pool in &self.policy.pools {
            for rung in pool.rungs.iter().filter(|rung| rung.zones.iter().any(|one| one == zone)) {
                let Ok(template) = self.template(&rung.template).await else { continue };
                let names_it =
                    match rung.reservation.as_ref().filter(|one| one.project == self.policy.cloud.project) {
                        Some(future) if future.future => self
                            .known_reservation(future, zone)
                            .await
                            .is_ok_and(|reading| reading.name == name),
                        named => named.is_some_and(|named| named.name == name),
                    };
                let fits = matches(held, rung, &template.properties);
                candidates.push(Candidate { pool: &pool.name, rung, names_it, fits });
            }
        }
        candidates
    }
}
