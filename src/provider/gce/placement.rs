//! Placement policies: compact ones for VMs made directly, and workload policies for groups.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::api::Call;
use super::errors::{ApiError, Kind};
use super::names::{self, Step};
use super::{Client, Create};
use crate::machines::region_of;
use crate::retry::Retry;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Existing {
    description: String,
    status: String,
    workload_policy: Option<IgnoredAny>,
    group_placement_policy: Compact,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Compact {
    max_distance: Option<u8>,
}

impl Client {
    pub(super) fn policies_path(&self, zone: &str) -> String {
        self.project_path(format_args!("regions/{}/resourcePolicies", region_of(zone)))
    }

    /// Makes sure that the policy exists, and returns its name. A serial has two if it serves both groups and other
    /// VMs, which cannot share one, or if `max_distance` has been edited since its first VMs were made.
    pub(super) async fn ensure_placement(
        &self,
        request: &Create,
        serial: u64,
        for_group: bool,
    ) -> Result<String, ApiError> {
        let (cluster, attempt) = (&self.policy.cluster, &request.attempt);
        let distance = request.pool.placement.and_then(|placement| placement.max_distance);
        let description = names::description(cluster, &attempt.pool);
        let mut body = json!({"description": description});
        if for_group {
            body["workloadPolicy"] = json!({"type": "HIGH_THROUGHPUT"});
            if let Some(distance) = distance {
                body["workloadPolicy"]["maxTopologyDistance"] = json!(match distance {
                    1 => "SUBBLOCK",
                    2 => "BLOCK",
                    _ => "CLUSTER",
                });
            }
        } else {
            body["groupPlacementPolicy"] = json!({"collocation": "COLLOCATED"});
            if let Some(distance) = distance {
                body["groupPlacementPolicy"]["maxDistance"] = json!(distance);
            }
        }
        // Only the beta API has `maxDistance`.
        let beta = !for_group && distance.is_some();
        let collection = self.policies_path(&attempt.zone);
        let plain = names::resource(cluster, &attempt.pool, names::PLACEMENT, serial);
        for (name, step) in
            [(plain.clone(), Step::Placement), (plain.clone() + names::TWIN, Step::TwinPlacement)]
        {
            body["name"] = json!(name);
            let id = names::request_id(cluster, attempt.serial, step);
            match self.perform_now(Call::post(collection.clone(), id).beta(beta).body(&body)).await {
                Err(error) if error.kind == Kind::Exists => {}
                result => return result.map(|()| name),
            }
            let existing = self.ready_policy(format!("{collection}/{name}"), !for_group).await?;
            let has_other_distance = !for_group && existing.group_placement_policy.max_distance != distance;
            let is_ours =
                existing.description == description && existing.workload_policy.is_some() == for_group;
            // Google refuses VMs that do not suit the distance, so the second name is tried while there is one.
            if is_ours && !(has_other_distance && name == plain) {
                return Ok(name);
            }
        }
        Err(ApiError::new(
            Kind::Invalid,
            format!("resource policy {plain} exists and is not ours; delete it"),
        ))
    }

    /// Another create may be making it at this moment.
    async fn ready_policy(&self, path: String, beta: bool) -> Result<Existing, ApiError> {
        let call = Call::get(path.clone()).beta(beta).urgent();
        let mut retry = Retry::new(self.shared.options.retry_throttled_for);
        loop {
            match self.fetch::<Existing>(&call).await? {
                Some(existing) if !matches!(existing.status.as_str(), "CREATING" | "DELETING") => {
                    return Ok(existing);
                }
                _ if retry.pause().await => {}
                _ => return Err(ApiError::new(Kind::Busy, format!("{path} is not ready"))),
            }
        }
    }
}
