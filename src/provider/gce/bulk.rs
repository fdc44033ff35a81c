//! Reserved, Spot and on-demand VMs, by zonal `bulkInsert`. A shortfall is traced to its true cause.

use serde_json::{Map, Value, json};

use super::api::{BULK_INSERT, Call};
use super::automatic::Slots;
use super::create::{Ending, preparing};
use super::errors::{ApiError, Kind};
use super::names::ATTEMPT_LABEL;
use super::operations::{Operation, begun_since};
use super::properties::{self, Affinity, Policies, SchedulingOptions};
use super::reservations::{FUTURE_VIEWER, block_suffix};
use super::templates::Template;
use super::{Attempt, Client, Create};
use crate::machines::{self, Capacity};
use crate::policy::ReservationRef;
use crate::provider::StockState;

/// Google's refusal of a bulk create says neither which zone is short, nor that a reservation is.
fn in_context(attempt: &Attempt, error: ApiError) -> ApiError {
    let mut error = if attempt.capacity == Capacity::Reservation { error.in_reservation() } else { error };
    if error.kind == Kind::Stockout && !error.message.contains(&attempt.zone) {
        error.message = format!("{} ({})", error.message, attempt.zone);
    }
    error
}

impl Client {
    pub(super) async fn create_bulk(&self, request: &Create) -> Result<Ending, ApiError> {
        let (attempt, rung) = (&request.attempt, request.rung());
        let template = self.template(&rung.template).await?;
        Client::check_shape(request, &template)?;
        let terms = match &rung.reservation {
            Some(reference) => self.reserved_terms(request, reference, &template).await?,
            None => SchedulingOptions {
                policies: self.compact_placement(request).await?,
                ..SchedulingOptions::default()
            },
        };
        let _running = self.shared.limits.bulk.run().await;
        let mut slots = None;
        if let Some(reference) = rung.reservation.as_ref().filter(|_| terms.affinity == Affinity::Any) {
            let reading = self.read_reservation(reference, &attempt.zone).await?;
            slots = Some(Slots::count(request, reference, &reading)?);
        }
        let room = slots.as_ref().map_or(usize::MAX, |slots| slots.free);
        let names: Map<String, Value> =
            attempt.names.iter().take(room).map(|name| (name.clone(), json!({}))).collect();
        let asked = names.len();
        let mut body = json!({
            "count": asked.to_string(),
            "minCount": request.least().to_string(),
            "perInstanceProperties": names,
            "sourceInstanceTemplate": self.template_path(&rung.template),
            "instanceProperties": properties::patch(&self.policy.cluster, request, &template, &terms),
        });
        body["instanceProperties"]["labels"][ATTEMPT_LABEL] = json!(attempt.serial.to_string());
        let operation = self.send(&self.vms_call(attempt, BULK_INSERT).body(&body)).await;
        let mut ending =
            self.finish_bulk(attempt, operation.map_err(|error| in_context(attempt, error))?).await?;
        if let Some(slots) =
            slots.as_ref().filter(|_| ending.made == Some(asked) && asked < attempt.names.len())
        {
            ending.failure = slots.shortage(&attempt.zone).into();
        }
        Ok(Ending { slots, ..ending })
    }

    pub(super) async fn follow_bulk(&self, attempt: &Attempt) -> Result<Ending, ApiError> {
        match self.find_operation(attempt, "bulkInsert").await? {
            Some(operation) if operation.is_done() => self.finish_bulk(attempt, operation).await,
            Some(operation) => {
                let _running = self.shared.limits.bulk.run().await;
                self.finish_bulk(attempt, operation).await
            }
            None => Ok(Ending::no_trace()),
        }
    }

    pub(super) async fn compact_placement(&self, request: &Create) -> Result<Policies, ApiError> {
        let Some(serial) = request.placement else { return Ok(Policies::OfTemplate) };
        Ok(Policies::Ours(serial, self.ensure_placement(request, serial, false).await.map_err(preparing)?))
    }

    async fn reserved_terms(
        &self,
        request: &Create,
        reference: &ReservationRef,
        template: &Template,
    ) -> Result<SchedulingOptions, ApiError> {
        let zone = &request.attempt.zone;
        let reading = self.known_reservation(reference, zone).await?;
        match reading.state {
            // Google would say that it does not exist, which would read as a mistake in the policy.
            StockState::Inactive => {
                let message = format!("reservation {reference} in {zone} has not begun, or has ended");
                return Err(ApiError::new(Kind::ReservationFull, message));
            }
            StockState::Missing if reference.future => {
                let message = format!("future reservation {reference} does not exist in {zone}");
                return Err(ApiError::new(Kind::ReservationMissing, message));
            }
            StockState::Unknown if reading.unnamed => {
                let message = format!(
                    "future reservation {reference} may not be read, so the name of the reservation that it delivers \
                     is unknown; grant {FUTURE_VIEWER} in {}",
                    reference.project
                );
                return Err(ApiError::new(Kind::Denied, message));
            }
            StockState::Missing | StockState::Unknown | StockState::Ready { .. } => {}
        }
        let unread = reading.state == StockState::Unknown;
        // Only dense reservations have blocks, or hold machines that are not sold on demand.
        let scarce = machines::family(&request.rung().machine_type).is_some_and(|family| !family.on_demand);
        let dense = reading.dense || (unread && (reference.block.is_some() || scarce));
        let template_is_bound = template.properties["scheduling"]["provisioningModel"] == "RESERVATION_BOUND";
        let policies = match (reading.policies.is_empty(), dense, unread) {
            (true, true, _) => self.compact_placement(request).await?,
            (true, false, true) => Policies::OfTemplate,
            (true, false, false) | (false, _, _) => Policies::OfReservation(reading.policies.clone()),
        };
        let mut target = format!("{}{}", reading.name, block_suffix(reference));
        if reference.project != self.policy.cloud.project {
            target = format!("projects/{}/reservations/{target}", reference.project);
        }
        let reservation_bound = dense || reading.calendar || (unread && template_is_bound);
        let affinity = if reading.automatic { Affinity::Any } else { Affinity::Named(target) };
        Ok(SchedulingOptions { affinity, reservation_bound, policies })
    }

    async fn finish_bulk(&self, attempt: &Attempt, operation: Operation) -> Result<Ending, ApiError> {
        let scope = self.project_path(format_args!("zones/{}", attempt.zone));
        let operation = self.wait_for(&scope, operation).await?;
        let (kept, asked) = (operation.vms_kept(), attempt.names.len());
        let stated = match operation.error() {
            Some(error) => error,
            None if kept == Some(asked) => return Ok(Ending::granted(attempt)),
            None => ApiError::new(
                Kind::TooFew,
                format!("Compute Engine made fewer than {asked} VMs, and gave no reason"),
            ),
        };
        let cause =
            if stated.kind < Kind::Server { stated } else { self.dig(&scope, &operation, stated).await };
        let made = kept.filter(|_| cause.kind != Kind::Exists);
        Ok(Ending::of(made, in_context(attempt, cause).into()))
    }

    /// Looks for a better cause than `stated` in the operations of the single VMs.
    async fn dig(&self, scope: &str, bulk: &Operation, stated: ApiError) -> ApiError {
        let Some(begun_at) = bulk.insert_time.filter(|_| !bulk.operation_group_id.is_empty()) else {
            return stated;
        };
        // A filter on the group's id would use up the project's quota for filtering.
        let mut filter = begun_since(begun_at);
        if !bulk.user.is_empty() {
            filter += &format!(" AND (user = \"{}\")", bulk.user);
        }
        let call = Call::list(format!("{scope}/operations")).with("filter", filter).urgent();
        match self.list_all::<Operation>(call, "operationGroupId,error,httpErrorStatusCode").await {
            Ok(operations) => {
                let siblings =
                    operations.iter().filter(|one| one.operation_group_id == bulk.operation_group_id);
                let best = siblings.filter_map(Operation::error).min_by_key(|error| error.kind);
                best.filter(|best| best.kind < stated.kind).unwrap_or(stated)
            }
            // The cause may be a mistake, which must not pass for a stockout.
            Err(error) if error.is_transient() => error,
            Err(_) => stated,
        }
    }
}
