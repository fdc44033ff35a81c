//! Several flex-start VMs, granted together, as a resize request on a managed instance group.
//!
//! An attempt has one group with one request, and both are named for its serial.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::api::Call;
use super::create::{Ending, Withdrawal, preparing};
use super::errors::{ApiError, Errors, Kind};
use super::names::{self, Step};
use super::operations::{MAX_OPERATION_TIME, overdue};
use super::properties::{self, Policies, SchedulingOptions};
use super::wire::timestamp;
use super::{Attempt, Client, Create};
use crate::machines::{self, Capacity};
use crate::provider::Failure;
use crate::time::Time;

const GROUP_FIELDS: &str = "name,description,instanceTemplate,targetSize,currentActions,resourcePolicies";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Group {
    name: String,
    description: String,
    pub instance_template: String,
    pub target_size: u32,
    /// How many members are being created, being deleted, left alone and so on.
    pub current_actions: BTreeMap<String, u32>,
    pub resource_policies: GroupPolicies,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct GroupPolicies {
    pub workload_policy: String,
}

pub(super) struct OurGroup {
    pub path: String,
    pub zone: String,
    pub pool: String,
    pub serial: u64,
    pub group: Group,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ResizeRequest {
    pub name: String,
    state: String,
    pub instances: Vec<Named>,
    status: RequestStatus,
    #[serde(deserialize_with = "timestamp")]
    pub creation_timestamp: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Named {
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestStatus {
    error: Option<Errors>,
    last_attempt: LastAttempt,
}

/// Why Google last passed over a request that is still queued.
#[derive(Default, Deserialize)]
#[serde(default)]
struct LastAttempt {
    error: Option<Errors>,
}

/// The last attempt's error of each resize request that is being followed, by serial.
#[derive(Default)]
pub(super) struct Obstacles(Mutex<BTreeMap<u64, Failure>>);

impl Obstacles {
    pub fn all(&self) -> Vec<(u64, Failure)> {
        self.0.lock().expect("no holder panics").clone().into_iter().collect()
    }

    fn set(&self, serial: u64, obstacle: Option<ApiError>) {
        let mut all = self.0.lock().expect("no holder panics");
        all.remove(&serial);
        all.extend(obstacle.map(|error| (serial, error.into())));
    }
}

impl ResizeRequest {
    pub fn is_open(&self) -> bool {
        !matches!(self.state.as_str(), "SUCCEEDED" | "FAILED" | "CANCELLED")
    }
}

impl Client {
    pub(super) async fn create_group(
        &self,
        request: &Create,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        let attempt = &request.attempt;
        self.prepare_group(request).await.map_err(preparing)?;
        if withdrawal.is_asked() {
            return Ok(Ending::withdrawn());
        }
        let name = self.group_name(attempt);
        let instances: Vec<Value> = attempt.names.iter().map(|name| json!({"name": name})).collect();
        let body =
            json!({"name": name, "instances": instances, "requestedRunDuration": request.run_duration()});
        let call =
            self.vms_call(attempt, &format!("instanceGroupManagers/{name}/resizeRequests")).body(&body);
        let operation = self.send(&call).await?;
        // The request is in the queue by now, so an outage must not end the wait.
        match self.wait_for(&call.scope(), operation).await {
            Ok(finished) => finished.error().map_or(Ok(()), Err)?,
            Err(error) => {
                tracing::warn!(group = name, cause = error.message, "cannot follow a resize request")
            }
        }
        self.follow_request(attempt, withdrawal).await
    }

    async fn prepare_group(&self, request: &Create) -> Result<(), ApiError> {
        let (cluster, attempt) = (&self.policy.cluster, &request.attempt);
        // Not from the cache: all of it is copied, and a wait of hours follows.
        let template = self.read_template(&request.rung().template).await?;
        Client::check_shape(request, &template)?;
        let mut body = json!({
            "name": self.group_name(attempt),
            "description": names::description(cluster, &attempt.pool),
            "baseInstanceName": format!("{cluster}-{}", attempt.pool),
            "targetSize": 0,
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
        });
        let mut terms = SchedulingOptions::default();
        if let Some(serial) =
            request.placement.filter(|_| machines::takes_workload_policy(&request.rung().machine_type))
        {
            let name = self.ensure_placement(request, serial, true).await?;
            let link = format!("{}/{name}", self.policies_path(&attempt.zone));
            body["resourcePolicies"] = json!({"workloadPolicy": link});
            terms.policies = Policies::Ours(serial, name);
        }
        let mut patch = properties::patch(cluster, request, &template, &terms);
        // Placement belongs to the group, and its template may name none.
        patch["resourcePolicies"] = Value::Null;
        let mut derived = template.properties.clone();
        properties::apply(&mut derived, &patch);

        let _no_sweep = self.shared.flex_templates.read().await;
        body["instanceTemplate"] = json!(self.ensure_template(attempt, derived).await?);
        let id = names::request_id(cluster, attempt.serial, Step::Group);
        self.perform_now(Call::post(self.zone_path(&attempt.zone, "instanceGroupManagers"), id).body(&body))
            .await
    }

    pub(super) async fn follow_group(
        &self,
        attempt: &Attempt,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        if self.fetch::<ResizeRequest>(&Call::get(self.request_path(attempt))).await?.is_none() {
            // A request sent just before a crash may still be on its way.
            sleep(self.short_pause()).await;
        }
        self.follow_request(attempt, withdrawal).await
    }

    async fn follow_request(
        &self,
        attempt: &Attempt,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        let ending = self.poll_request(attempt, withdrawal).await;
        self.shared.obstacles.set(attempt.serial, None);
        ending
    }

    /// The queue has no limit of its own: the caller ends the wait by withdrawing.
    async fn poll_request(&self, attempt: &Attempt, withdrawal: &mut Withdrawal) -> Result<Ending, ApiError> {
        let mut deadline = None;
        loop {
            match self.look_at_request(attempt, withdrawal).await {
                Ok(Some(ending)) => return Ok(ending),
                Ok(None) => {}
                Err(error) if error.is_transient() => {
                    tracing::warn!(
                        serial = attempt.serial,
                        cause = error.message,
                        "cannot follow a resize request"
                    );
                }
                Err(error) => return Err(error.in_doubt()),
            }
            if !withdrawal.is_asked() {
                withdrawal.pause(self.policy.cloud.poll_interval.to_std()).await;
            } else if Instant::now() < *deadline.get_or_insert(Instant::now() + MAX_OPERATION_TIME) {
                sleep(self.short_pause()).await;
            } else {
                return Err(overdue("the withdrawal of the flex-start request"));
            }
        }
    }

    async fn look_at_request(
        &self,
        attempt: &Attempt,
        withdrawal: &Withdrawal,
    ) -> Result<Option<Ending>, ApiError> {
        let path = self.request_path(attempt);
        let call = Call::get(path.clone()).with("fields", "state,status(error,lastAttempt/error)");
        let Some(request) = self.fetch::<ResizeRequest>(&call).await? else {
            return Ok(Some(Ending::no_trace()));
        };
        let cause = |errors: Errors| errors.cause(0).into_final();
        let obstacle = request.status.last_attempt.error.filter(|_| request.state == "ACCEPTED");
        self.shared.obstacles.set(attempt.serial, obstacle.map(cause));
        match request.state.as_str() {
            "SUCCEEDED" => {
                let call = Call::get(self.group_path(attempt)).with("fields", "currentActions");
                let actions = self.fetch::<Group>(&call).await?.unwrap_or_default().current_actions;
                let creating =
                    actions.iter().any(|(action, count)| action.starts_with("creating") && *count > 0);
                Ok((!creating).then(|| Ending::granted(attempt)))
            }
            "FAILED" => {
                let silent = || ApiError::new(Kind::Refused, "the resize request failed, and gave no reason");
                Ok(Some(Ending::of(None, request.status.error.map_or_else(silent, cause).into())))
            }
            "CANCELLED" => Ok(Some(Ending::withdrawn())),
            "ACCEPTED" if withdrawal.is_asked() => self.cancel_request(&path).await.map(|()| None),
            _ => Ok(None),
        }
    }

    /// A grant may win the race, so only the request's state tells whether this worked.
    pub(super) async fn cancel_request(&self, path: &str) -> Result<(), ApiError> {
        match self.perform_now(Call::post(format!("{path}/cancel"), Uuid::new_v4())).await {
            Err(error) if error.is_transient() || error.kind == Kind::Denied => Err(error),
            Ok(()) | Err(_) => Ok(()),
        }
    }

    /// Our groups in every zone, and the zones that did not answer.
    pub(super) async fn list_groups(&self) -> Result<(Vec<OurGroup>, Vec<String>), ApiError> {
        let filter = names::filter(&self.policy.cluster, names::GROUP);
        let found = match self.list_everywhere::<Group>("instanceGroupManagers", filter, GROUP_FIELDS).await {
            Err(error) if error.kind == Kind::Denied && !self.uses_flex_start() => {
                return Ok(Default::default());
            }
            result => result?,
        };
        let ours = found.resources.into_iter().filter_map(|(scope, group)| {
            let (pool, serial) = names::owner(&self.policy, names::GROUP, &group.name, &group.description)?;
            let zone = scope.strip_prefix("zones/")?.to_owned();
            let path = self.zone_path(&zone, format_args!("instanceGroupManagers/{}", group.name));
            Some(OurGroup { path, zone, pool: pool.name.clone(), serial, group })
        });
        Ok((ours.collect(), self.with_zones_of_regions(found.unreachable)))
    }

    /// A cluster without flex-start needs no permission to list groups or templates.
    pub(super) fn uses_flex_start(&self) -> bool {
        self.policy.pools.iter().any(|pool| pool.has(Capacity::FlexStart))
    }

    pub(super) async fn list_requests(&self, group: &OurGroup) -> Result<Vec<ResizeRequest>, ApiError> {
        let call = Call::list(format!("{}/resizeRequests", group.path));
        match self.list_all(call, "name,state,instances/name,creationTimestamp").await {
            Err(error) if error.kind == Kind::NotFound => Ok(Vec::new()),
            result => result,
        }
    }

    fn group_name(&self, attempt: &Attempt) -> String {
        names::resource(&self.policy.cluster, &attempt.pool, names::GROUP, attempt.serial)
    }

    fn group_path(&self, attempt: &Attempt) -> String {
        self.zone_path(&attempt.zone, format_args!("instanceGroupManagers/{}", self.group_name(attempt)))
    }

    fn request_path(&self, attempt: &Attempt) -> String {
        format!("{}/resizeRequests/{}", self.group_path(attempt), self.group_name(attempt))
    }
}
