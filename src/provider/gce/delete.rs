//! Deleting, resetting and starting VMs. A delete succeeds only when the VM is gone.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use uuid::Uuid;

use super::api::Call;
use super::errors::{ApiError, Kind};
use super::operations::{MAX_OPERATION_TIME, overdue};
use super::{Client, names};
use crate::machines::Capacity;
use crate::provider::{Failure, FailureClass, InstanceRef, Provider};
use crate::retry::Retry;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Member {
    status: String,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    items: Vec<Item>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Item {
    key: String,
    value: String,
}

impl Member {
    /// Its group's path within the project.
    fn group(&self) -> Option<String> {
        let link = &self.metadata.items.iter().find(|item| item.key == "created-by")?.value;
        let name = names::after(link, "instanceGroupManagers")?;
        ["zones", "regions"].into_iter().find_map(|sort| {
            Some(format!("{sort}/{}/instanceGroupManagers/{name}", names::after(link, sort)?))
        })
    }
}

impl Client {
    /// Returns once the VM is gone, which it may be already. The caller vouches that it is ours.
    pub async fn delete(&self, zone: &str, name: &str, capacity: Capacity) -> Result<(), Failure> {
        self.delete_at(zone, name, name, capacity).await.map(drop)
    }

    /// Neither a 404 for an id nor a refusal of it may leak a VM. If its name still has that id, it goes by name.
    pub(super) async fn delete_by_id(&self, vm: &InstanceRef) -> Result<(), Failure> {
        let InstanceRef { location: zone, name, id, capacity } = vm;
        match self.delete_at(zone, &id.to_string(), name, *capacity).await {
            Ok(true) => Ok(()),
            Err(failure) if failure.class != FailureClass::Config => Err(failure),
            Ok(false) | Err(_) if Provider::get(self, vm).await?.is_none() => Ok(()),
            Ok(false) | Err(_) => self.delete(zone, name, *capacity).await,
        }
    }

    /// `key` is the VM's id or its name. Only a group must be told the name. Returns whether the VM was found.
    async fn delete_at(
        &self,
        zone: &str,
        key: &str,
        name: &str,
        capacity: Capacity,
    ) -> Result<bool, Failure> {
        if capacity == Capacity::FlexStart {
            let call = Call::get(self.instance_path(zone, key)).with("fields", "status,metadata/items");
            let Some(member) = self.fetch::<Member>(&call).await? else { return Ok(false) };
            if let Some(group) = member.group() {
                if member.status == "PENDING" {
                    let message =
                        format!("{name} is queued in a group, and goes when its request is withdrawn");
                    return Err(ApiError::new(Kind::Busy, message).into());
                }
                return Ok(self.delete_member(zone, key, name, &group).await.map(|()| true)?);
            }
        }
        Ok(self.delete_if_found(zone, key).await?)
    }

    pub(super) async fn delete_directly(&self, zone: &str, key: &str) -> Result<(), ApiError> {
        self.delete_if_found(zone, key).await.map(drop)
    }

    async fn delete_if_found(&self, zone: &str, key: &str) -> Result<bool, ApiError> {
        match self.persist(|| Call::delete(self.instance_path(zone, key))).await {
            Err(error) if error.kind == Kind::NotFound && !error.doubtful => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn delete_member(&self, zone: &str, key: &str, name: &str, group: &str) -> Result<(), ApiError> {
        let instances = [format!("zones/{zone}/instances/{name}")];
        let body = json!({"instances": instances, "skipInstancesOnValidationError": true});
        let path = self.project_path(format_args!("{group}/deleteInstances"));
        match self.persist(|| Call::post(path.clone(), Uuid::new_v4()).body(&body)).await {
            Err(error) if error.kind == Kind::NotFound => return self.delete_directly(zone, key).await,
            result => result?,
        }
        // The group's operation ends when it has taken the order, not when it has carried it out.
        let call = Call::get(self.instance_path(zone, key)).with("fields", "name");
        let mut retry = Retry::new(MAX_OPERATION_TIME);
        while self.fetch::<IgnoredAny>(&call).await.map_err(ApiError::in_doubt)?.is_some() {
            if !retry.pause().await {
                return Err(overdue(&format!("the deletion of {name}")));
            }
        }
        Ok(())
    }

    pub async fn reset(&self, zone: &str, name: &str) -> Result<(), Failure> {
        Ok(self.persist(|| Call::post(self.instance_path(zone, name) + "/reset", Uuid::new_v4())).await?)
    }

    /// Starts a stopped VM, which needs capacity again. Returns when it runs, which it may already.
    pub async fn start(&self, zone: &str, name: &str) -> Result<(), Failure> {
        Ok(self.persist(|| Call::post(self.instance_path(zone, name) + "/start", Uuid::new_v4())).await?)
    }

    /// Asks again while the resource is busy or the operation fails transiently. Each round needs a
    /// new `requestId`, as the old one would only replay the failure.
    async fn persist(&self, call: impl Fn() -> Call) -> Result<(), ApiError> {
        let mut retry = Retry::new(self.shared.options.retry_throttled_for);
        loop {
            let call = call();
            let result = match self.begin(&call).await {
                Ok(operation) => self.watch(&call, operation).await,
                Err(error) if error.kind == Kind::Busy => Err(error),
                // Whatever else might pass has been retried already.
                Err(error) => return Err(error),
            };
            let Err(error) = &result else { return result };
            let is_transient = !error.doubtful && (error.is_transient() || error.kind == Kind::Busy);
            if !is_transient || !retry.pause().await {
                return result;
            }
        }
    }
}
