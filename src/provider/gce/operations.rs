//! Following operations to their end: promptly for a create, and sharing the polls for the rest.
//!
//! An operation counts as finished only when the API says so, never because a list omits it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Deserialize;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::Client;
use super::api::Call;
use super::errors::{ApiError, Errors, Kind};
use super::wire::{Long, timestamp};
use crate::retry::Retry;
use crate::time::{Span, Time};

/// The longest that any operation is followed, unless it is queued for flex-start.
pub(super) const MAX_OPERATION_TIME: Duration = Duration::from_secs(30 * 60);
/// How many watched operations are read singly in one poll. More than that are listed too.
const SINGLE_READS: usize = 4;

pub(super) const FIELDS: &str = "name,status,operationType,operationGroupId,targetLink,targetId,user,\
    insertTime,error,httpErrorStatusCode,instancesBulkInsertOperationMetadata";
const BRIEF_FIELDS: &str = "name,status,insertTime,error,httpErrorStatusCode";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Operation {
    pub name: String,
    status: String,
    pub operation_type: String,
    pub operation_group_id: String,
    pub target_link: String,
    pub target_id: Long,
    pub user: String,
    #[serde(deserialize_with = "timestamp")]
    pub insert_time: Option<Time>,
    error: Option<Errors>,
    http_error_status_code: u16,
    instances_bulk_insert_operation_metadata: BulkMetadata,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BulkMetadata {
    per_location_status: BTreeMap<String, BulkStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BulkStatus {
    created_vm_count: usize,
    deleted_vm_count: usize,
}

impl Operation {
    pub fn is_done(&self) -> bool {
        self.status == "DONE"
    }

    pub fn error(&self) -> Option<ApiError> {
        self.error.as_ref().map(|errors| errors.cause(self.http_error_status_code).into_final())
    }

    /// How many VMs a bulk create made and kept, if it says.
    pub fn vms_kept(&self) -> Option<usize> {
        let status = self.instances_bulk_insert_operation_metadata.per_location_status.values().next()?;
        Some(status.created_vm_count.saturating_sub(status.deleted_vm_count))
    }
}

/// A filter for operations begun at or after `time`. It is written in Pacific standard time, so that
/// it errs early even if Google compares its own Pacific timestamps as text.
pub(super) fn begun_since(time: Time) -> String {
    let local = Time::from_secs(time.secs() - 1) - Span::from_hours(8);
    format!("(creationTimestamp > \"{}\")", local.to_string().replace('Z', ".000-08:00"))
}

/// By scope and then by name. A scope has a poller exactly while it is in the map.
#[derive(Default)]
pub(super) struct Watched(Mutex<BTreeMap<String, HashMap<String, Watcher>>>);

struct Watcher {
    begun_at: Time,
    read_at: Instant,
    reply: oneshot::Sender<Result<(), ApiError>>,
}

impl Client {
    /// Sends a mutation that a job is waiting for, and returns when it has succeeded.
    pub(super) async fn perform_now(&self, call: Call) -> Result<(), ApiError> {
        let call = call.urgent();
        let operation = self.send(&call).await?;
        self.wait_for(&call.scope(), operation).await?.error().map_or(Ok(()), Err)
    }

    /// The finished operation. An error here is ours in reading it, and leaves its effect in doubt.
    pub(super) async fn wait_for(
        &self,
        scope: &str,
        mut operation: Operation,
    ) -> Result<Operation, ApiError> {
        let call = Call::wait(&format!("{scope}/operations/{}", operation.name));
        let mut retry = Retry::new(MAX_OPERATION_TIME);
        while !operation.is_done() {
            operation = self.send(&call).await.map_err(ApiError::in_doubt)?;
            // `wait` may return at once, unfinished.
            if !operation.is_done() && !retry.pause().await {
                return Err(overdue(&operation.name));
            }
        }
        Ok(operation)
    }

    /// Sends a routine mutation, and returns when it has succeeded.
    pub(super) async fn perform(&self, call: Call) -> Result<(), ApiError> {
        self.watch(&call, self.begin(&call).await?).await
    }

    pub(super) async fn begin(&self, call: &Call) -> Result<Operation, ApiError> {
        self.send(&call.clone().with("fields", BRIEF_FIELDS)).await
    }

    /// The result of the operation that `call` began, from the poller of its scope.
    pub(super) async fn watch(&self, call: &Call, operation: Operation) -> Result<(), ApiError> {
        if operation.is_done() {
            return operation.error().map_or(Ok(()), Err);
        }
        let (reply, finished) = oneshot::channel();
        let begun_at = operation.insert_time.unwrap_or_else(Time::now);
        {
            let mut scopes = self.shared.watched.0.lock().expect("no holder panics");
            let watchers = scopes.entry(call.scope()).or_insert_with_key(|scope| {
                tokio::spawn(self.clone().poll_scope(scope.clone()));
                HashMap::new()
            });
            watchers.insert(operation.name.clone(), Watcher { begun_at, read_at: Instant::now(), reply });
        }
        match timeout(MAX_OPERATION_TIME, finished).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) | Err(_) => Err(overdue(&operation.name)),
        }
    }

    async fn poll_scope(self, scope: String) {
        loop {
            sleep(self.short_pause()).await;
            let Some((singles, list_since)) = self.shared.watched.next_poll(&scope) else { return };
            let path = format!("{scope}/operations");
            let read = |name: &String| Call::operation(format!("{path}/{name}")).with("fields", BRIEF_FIELDS);
            let calls: Vec<Call> = singles.iter().map(read).collect();
            let reads: Vec<_> = calls.iter().map(|call| self.send::<Operation>(call)).collect();
            let mut finished = Vec::new();
            for (name, result) in singles.into_iter().zip(join_all(reads).await) {
                match result {
                    Ok(operation) if operation.is_done() => finished.push((name, operation.error())),
                    Err(error) if !error.is_transient() => finished.push((name, Some(error.in_doubt()))),
                    Ok(_) | Err(_) => {}
                }
            }
            if let Some(since) = list_since {
                let call = Call::list(path).with("filter", begun_since(since) + " AND (status = \"DONE\")");
                match self.list_all::<Operation>(call, BRIEF_FIELDS).await {
                    Ok(listed) => {
                        finished.extend(listed.iter().map(|done| (done.name.clone(), done.error())))
                    }
                    Err(error) => tracing::warn!(scope, cause = error.message, "cannot list operations"),
                }
            }
            self.shared.watched.finish(&scope, finished);
        }
    }
}

impl Watched {
    /// The operations to read singly, which take turns in case the list omits one, and the time
    /// from which to list. `None` ends the poller.
    fn next_poll(&self, scope: &str) -> Option<(Vec<String>, Option<Time>)> {
        let mut scopes = self.0.lock().expect("no holder panics");
        let watchers = scopes.get_mut(scope)?;
        watchers.retain(|_, watcher| !watcher.reply.is_closed());
        let Some(oldest) = watchers.values().map(|watcher| watcher.begun_at).min() else {
            scopes.remove(scope);
            return None;
        };
        let list_since = (watchers.len() > SINGLE_READS).then_some(oldest);
        let mut queue: Vec<_> = watchers.iter_mut().collect();
        if list_since.is_some() {
            queue.select_nth_unstable_by_key(SINGLE_READS, |(_, watcher)| watcher.read_at);
        }
        let singles = queue.into_iter().take(SINGLE_READS).map(|(name, watcher)| {
            watcher.read_at = Instant::now();
            name.clone()
        });
        Some((singles.collect(), list_since))
    }

    fn finish(&self, scope: &str, finished: Vec<(String, Option<ApiError>)>) {
        let mut scopes = self.0.lock().expect("no holder panics");
        let Some(watchers) = scopes.get_mut(scope) else { return };
        for (name, error) in finished {
            if let Some(watcher) = watchers.remove(&name) {
                // Its caller may have gone.
                let _ = watcher.reply.send(error.map_or(Ok(()), Err));
            }
        }
    }
}

pub(super) fn overdue(what: &str) -> ApiError {
    ApiError::new(Kind::Server, format!("{what} has not finished in the time allowed")).in_doubt()
}
