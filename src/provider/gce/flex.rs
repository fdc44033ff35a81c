//! One flex-start VM, as an insert that waits in Google's queue.
//!
//! The insert's operation may end when the VM is queued or only when it is granted, so both are read.

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::api::Call;
use super::create::{Ending, Withdrawal};
use super::errors::{ApiError, Kind};
use super::instances::Instance;
use super::operations::{MAX_OPERATION_TIME, Operation, overdue};
use super::properties::{self, Policies, SchedulingOptions};
use super::{Attempt, Client, Create};
use crate::provider::FailureClass;
use crate::time::{Span, Time};

/// The shortest and the longest that Google queues a single VM.
const MIN_QUEUE_TIME: Span = Span::from_secs(90);
const MAX_QUEUE_TIME: Duration = Duration::from_secs(7200);

struct Wait<'a> {
    attempt: &'a Attempt,
    /// `None` if Google no longer has it.
    operation: Option<Operation>,
    was_queued: bool,
    /// The least time for which it was to be queued.
    length: Span,
}

impl Client {
    pub(super) async fn create_waiting(
        &self,
        request: &Create,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        let (attempt, rung) = (&request.attempt, request.rung());
        let template = self.template(&rung.template).await?;
        Client::check_shape(request, &template)?;
        let terms = SchedulingOptions {
            policies: self.compact_placement(request).await?,
            ..SchedulingOptions::default()
        };
        let mut body = properties::patch(&self.policy.cluster, request, &template, &terms);
        body["name"] = json!(attempt.names[0]);
        body["labels"][super::names::ATTEMPT_LABEL] = json!(attempt.serial.to_string());
        // Unlike a bulk create, an insert takes links.
        body["machineType"] = json!(format!("zones/{}/machineTypes/{}", attempt.zone, rung.machine_type));
        if let Some((model, _)) = rung.attached_gpus() {
            let link = format!("zones/{}/acceleratorTypes/{}", attempt.zone, model.name());
            body["guestAccelerators"][0]["acceleratorType"] = json!(link);
        }
        if let Policies::Ours(_, name) = &terms.policies {
            body["resourcePolicies"] = json!([format!("{}/{name}", self.policies_path(&attempt.zone))]);
        }
        if let Some(queue_for) = request.queue_for {
            body["params"] = json!({"requestValidForDuration": properties::duration(queue_for)});
        }
        let source = self.template_path(&rung.template);
        let call = self.vms_call(attempt, "instances").with("sourceInstanceTemplate", source).body(&body);
        let (operation, length) =
            (Some(self.send(&call).await?), request.queue_for.unwrap_or(MIN_QUEUE_TIME));
        self.wait_in_queue(Wait { attempt, operation, was_queued: false, length }, withdrawal).await
    }

    pub(super) async fn follow_waiting(
        &self,
        attempt: &Attempt,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        let operation = self.find_operation(attempt, "insert").await?;
        self.wait_in_queue(Wait { attempt, operation, was_queued: false, length: MIN_QUEUE_TIME }, withdrawal)
            .await
    }

    async fn wait_in_queue(
        &self,
        mut wait: Wait<'_>,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        let deadline = Instant::now() + MAX_QUEUE_TIME + MAX_OPERATION_TIME;
        while Instant::now() < deadline {
            match self.look_at_queue(&mut wait, withdrawal).await {
                Ok(Some(ending)) => return Ok(ending),
                Ok(None) => {}
                Err(error) if error.is_transient() || error.kind == Kind::Busy => {
                    tracing::warn!(
                        vm = wait.attempt.names[0],
                        cause = error.message,
                        "cannot follow a queued VM"
                    );
                }
                Err(error) => return Err(error.in_doubt()),
            }
            let queued = wait.was_queued && !withdrawal.is_asked();
            withdrawal
                .pause(if queued { self.policy.cloud.poll_interval.to_std() } else { self.short_pause() })
                .await;
        }
        Err(overdue("the flex-start request"))
    }

    async fn look_at_queue(
        &self,
        wait: &mut Wait<'_>,
        withdrawal: &Withdrawal,
    ) -> Result<Option<Ending>, ApiError> {
        let Attempt { zone, names, serial, .. } = wait.attempt;
        let instance_call = self.instance_call(zone, &names[0]);
        let is_queued = |instance: &Option<Instance>| {
            let attempt = instance.as_ref().and_then(|vm| vm.queued_attempt(&self.policy.cluster, zone));
            attempt.is_some_and(|attempt| attempt.serial == *serial)
        };
        let mut instance = self.fetch(&instance_call).await?;
        if !is_queued(&instance)
            && let Some(operation) = wait.operation.as_ref().filter(|operation| !operation.is_done())
        {
            let path = self.zone_path(zone, format_args!("operations/{}", operation.name));
            wait.operation = self.fetch(&Call::operation(path)).await?;
            if wait.operation.as_ref().is_some_and(|operation| !operation.is_done()) {
                return Ok(None);
            }
            // It may have ended by queueing the VM.
            instance = self.fetch(&instance_call).await?;
        }
        if is_queued(&instance) {
            wait.was_queued = true;
            if !withdrawal.is_asked() {
                return Ok(None);
            }
            self.delete_directly(zone, &names[0]).await?;
            return Ok(Some(Ending::withdrawn()));
        }
        let expired = |message| Ending::new(None, FailureClass::Timeout, message);
        // Google does not document the code of a wait that ran out, so the time must tell.
        let is_over = Time::now() >= wait.attempt.sent_at + wait.length;
        let ran_out =
            |error: &ApiError| error.kind == Kind::Stockout || (is_over && error.kind > Kind::Stockout);
        Ok(Some(match wait.operation.as_ref().map(Operation::error) {
            None if !wait.was_queued => Ending::no_trace(),
            _ if withdrawal.is_asked() => Ending::withdrawn(),
            Some(Some(error)) if wait.was_queued && ran_out(&error) => expired(&error.message),
            Some(Some(error)) => Ending::of(None, error.into()),
            Some(None) | None => expired("the flex-start request left the queue without a VM"),
        }))
    }
}
