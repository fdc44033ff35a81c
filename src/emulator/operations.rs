//! Operations as the API shows them. An error appears only once its operation is done.

use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use uuid::Uuid;

use super::call::{Call, url};
use super::errors::Reply;
use super::listing::Row;
use super::wire::{Object, PROJECT_NUMBER, Wanted, public_id, timestamp};
use crate::names::bare_name;
use crate::world::{BulkStatus, Kind, Operation, OperationId, Scope, Verb};

fn name_of(operation: &Operation) -> String {
    format!("operation-{}-{:08x}", operation.started.millis(), operation.id.0)
}

fn id_in(name: &str) -> Option<OperationId> {
    u64::from_str_radix(name.rsplit('-').next()?, 16).ok().map(OperationId)
}

/// The operation that a `wait` call waits for.
pub fn awaited(request: &Parts) -> Option<OperationId> {
    id_in(bare_name(request.uri.path().strip_suffix("/wait").filter(|_| request.method == Method::POST)?))
}

fn operation_type(operation: &Operation) -> &'static str {
    match (operation.verb, operation.target.map(|target| target.0)) {
        (Verb::BulkInsert, _) => "bulkInsert",
        (Verb::Insert, Some(Kind::Group)) => "compute.instanceGroupManagers.insert",
        (Verb::Delete, Some(Kind::Group)) => "compute.instanceGroupManagers.delete",
        (Verb::DeleteMembers, _) => "compute.instanceGroupManagers.deleteInstances",
        (Verb::Insert, Some(Kind::Request)) => "compute.instanceGroupManagerResizeRequests.insert",
        (Verb::Delete, Some(Kind::Request)) => "compute.instanceGroupManagerResizeRequests.delete",
        (Verb::Cancel, _) => "compute.instanceGroupManagerResizeRequests.cancel",
        (Verb::Insert, _) => "insert",
        (Verb::Delete, _) => "delete",
        (Verb::Reset, _) => "reset",
        (Verb::PerformMaintenance, _) => "performMaintenance",
        (Verb::Start, _) => "start",
        (Verb::ReportFaulty, _) => "reportHostAsFaulty",
        (Verb::Preempted, _) => "compute.instances.preempted",
    }
}

impl Call<'_> {
    pub fn get_operation(&self, name: &str) -> Reply {
        let operation = id_in(name).and_then(|id| self.world.operation(id));
        let operation =
            operation.filter(|operation| operation.scope == self.scope && name_of(operation) == name);
        Ok(self.operation_view(operation.ok_or_else(|| self.not_found())?, None))
    }

    pub fn list_operations(&self) -> Reply {
        let rows = self.world.operations().map(|item| Row { id: item.id.0, scope: item.scope, item });
        self.list("operation", rows, |operation, wanted| self.operation_view(operation, wanted))
    }

    pub fn operation_view(&self, operation: &Operation, wanted: Wanted) -> Value {
        let Operation { id, scope, started, ended, .. } = *operation;
        let group = operation.parent.or(operation.bulk.map(|_| id));
        let mut view = Object::new(wanted);
        view.put("kind", || "compute#operation")
            .put("id", || public_id(id.0).to_string())
            .put("name", || name_of(operation))
            .put("operationType", || operation_type(operation))
            .put("status", || if ended.is_some() { "DONE" } else { "RUNNING" })
            .put("progress", || if ended.is_some() { 100 } else { 0 })
            .put("user", || match operation.verb {
                Verb::Preempted => "system".into(),
                _ => format!("{PROJECT_NUMBER}-compute@developer.gserviceaccount.com"),
            })
            .put("insertTime", || timestamp(started))
            .put("startTime", || timestamp(started))
            .put("endTime", || ended.map(timestamp))
            .put("clientOperationId", || operation.request_id.map(|id| Uuid::from_u128(id).to_string()))
            .put("operationGroupId", || {
                group.map(|group| Uuid::from_u64_pair(public_id(group.0), group.0).to_string())
            })
            .put("targetLink", || self.target_link(operation))
            .put("targetId", || operation.target_id.map(|id| public_id(id).to_string()))
            .put("zone", || matches!(scope, Scope::Zone(_)).then(|| self.scope_link(scope)))
            .put("region", || matches!(scope, Scope::Region(_)).then(|| self.scope_link(scope)))
            .put("selfLink", || format!("{}/operations/{}", self.scope_link(scope), name_of(operation)))
            .put("instancesBulkInsertOperationMetadata", || {
                operation.bulk.map(|bulk| self.bulk_view(operation, bulk))
            });
        // Google accepts this name in a filter, though it never shows the field.
        if wanted.is_some() {
            view.put("creationTimestamp", || timestamp(started));
        }
        if operation.failed() {
            self.put_error(operation, &mut view);
        }
        view.done()
    }

    fn target_link(&self, operation: &Operation) -> String {
        match (operation.target, operation.group) {
            (None, _) => url(&format!("projects/{}", self.project)),
            (Some((_, request)), Some(group)) => {
                format!(
                    "{}/resizeRequests/{}",
                    self.link(operation.scope, Kind::Group, group),
                    self.world.text(request)
                )
            }
            (Some((kind, name)), None) => self.link(operation.scope, kind, name),
        }
    }

    fn bulk_view(&self, operation: &Operation, bulk: BulkStatus) -> Value {
        let mut status = Object::new(None);
        status.put("status", || if operation.ended.is_some() { "DONE" } else { "CREATING" });
        for (key, count) in [
            ("targetVmCount", bulk.target),
            ("createdVmCount", bulk.created),
            ("failedToCreateVmCount", bulk.failed),
        ] {
            status.put(key, || (count > 0).then_some(count));
        }
        json!({"perLocationStatus": {self.scope_path(operation.scope): status.done()}})
    }

    fn put_error(&self, operation: &Operation, view: &mut Object) {
        let cause = operation.error.map(|refusal| self.describe(operation.scope, refusal));
        let missed = operation.bulk.is_some_and(|bulk| bulk.min_count_missed);
        let status = cause.as_ref().filter(|_| !missed).map_or(503, |cause| cause.status);
        let reason = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        view.put("httpErrorStatusCode", || status).put("httpErrorMessage", || reason.map(str::to_uppercase)).put("error", || {
            let message = "Requested minimum count of VMs could not be created.";
            let first = missed.then(|| json!({"code": "VM_MIN_COUNT_NOT_REACHED", "message": message}));
            json!({"errors": first.into_iter().chain(cause.map(|cause| cause.entry())).collect::<Vec<_>>()})
        });
    }
}
