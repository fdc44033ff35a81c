//! Reading reservations, always in their owner's project. One that we may not read is not full.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::Client;
use super::api::Call;
use super::errors::{ApiError, Kind};
use super::wire::{Long, timestamp};
use crate::names::bare_name;
use crate::policy::ReservationRef;
use crate::provider::{Failure, StockState};
use crate::time::{Span, Time};

/// How far our clock may be behind Google's.
const CLOCK_SKEW: Span = Span::from_mins(1);
/// The role with `compute.futureReservations.get`, which the instance administrator's lacks.
pub(super) const FUTURE_VIEWER: &str = "roles/compute.futureReservationViewer";

pub(super) struct Reading {
    pub state: StockState,
    /// What VMs target. A future reservation's differs from its own.
    pub name: String,
    /// The future reservation may not be read, and there is no reservation of its name.
    pub unnamed: bool,
    /// Any matching VM consumes it, and none may name it.
    pub automatic: bool,
    pub dense: bool,
    pub calendar: bool,
    /// Bare names of its placement policies.
    pub policies: Vec<String>,
    pub machine_type: Option<String>,
    ends_at: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reservation {
    status: String,
    specific_reservation: Specific,
    specific_reservation_required: Option<bool>,
    deployment_type: String,
    reservation_mode: String,
    resource_policies: BTreeMap<String, String>,
    #[serde(deserialize_with = "timestamp")]
    delete_at_time: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Specific {
    count: Long,
    in_use_count: Long,
    assured_count: Option<Long>,
    instance_properties: Shape,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Shape {
    machine_type: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BlockReply {
    resource: Block,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Block {
    count: u32,
    in_use_count: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Future {
    time_window: Window,
    reservation_mode: String,
    specific_sku_properties: Specific,
    status: FutureStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Window {
    #[serde(deserialize_with = "timestamp")]
    start_time: Option<Time>,
    #[serde(deserialize_with = "timestamp")]
    end_time: Option<Time>,
    duration: Option<Seconds>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Seconds {
    seconds: Long,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FutureStatus {
    auto_created_reservations: Vec<String>,
}

impl Reading {
    fn has_ended(&self) -> bool {
        self.ends_at.is_some_and(|end| end <= Time::now() + CLOCK_SKEW)
    }

    fn bare(state: StockState, name: &str) -> Reading {
        let (name, policies) = (name.to_owned(), Vec::new());
        Reading {
            state,
            name,
            unnamed: false,
            automatic: false,
            dense: false,
            calendar: false,
            policies,
            machine_type: None,
            ends_at: None,
        }
    }
}

impl Window {
    fn end(&self) -> Option<Time> {
        let length = self.duration.as_ref().map(|duration| Span::from_secs_f64(duration.seconds.0 as f64));
        self.end_time.or_else(|| Some(self.start_time? + length?))
    }
}

/// Empty, or `/reservationBlocks/B[/reservationSubBlocks/S]`.
pub(super) fn block_suffix(reference: &ReservationRef) -> String {
    let block = reference.block.iter().map(|block| format!("/reservationBlocks/{block}"));
    block.chain(reference.sub_block.iter().map(|sub| format!("/reservationSubBlocks/{sub}"))).collect()
}

impl Client {
    /// The state of the reservation, or of the block or sub-block that `reference` names.
    pub async fn reservation(&self, reference: &ReservationRef, zone: &str) -> Result<StockState, Failure> {
        Ok(self.read_reservation(reference, zone).await?.state)
    }

    /// From the cache, unless that says that there is nothing to use.
    pub(super) async fn known_reservation(
        &self,
        reference: &ReservationRef,
        zone: &str,
    ) -> Result<Arc<Reading>, ApiError> {
        let key = (reference.clone(), zone.to_owned());
        match self.shared.reservations.get(&key) {
            Some((cached, stale))
                if matches!(cached.state, StockState::Ready { .. } | StockState::Unknown)
                    && !(cached.has_ended() || cached.unnamed) =>
            {
                if stale {
                    let client = self.clone();
                    tokio::spawn(async move { client.read_reservation(&key.0, &key.1).await.ok() });
                }
                Ok(cached)
            }
            _ => self.read_reservation(reference, zone).await,
        }
    }

    pub(super) async fn read_reservation(
        &self,
        reference: &ReservationRef,
        zone: &str,
    ) -> Result<Arc<Reading>, ApiError> {
        let mut reading = if reference.future {
            self.read_future(reference, zone).await?
        } else {
            self.read_present(reference, zone, &reference.name).await?
        };
        let key = (reference.clone(), zone.to_owned());
        // Google deletes a reservation at its end, which is no mistake in the policy.
        if reading.state == StockState::Missing
            && let Some((earlier, _)) = self.shared.reservations.get(&key)
            && earlier.has_ended()
        {
            (reading.state, reading.ends_at) = (StockState::Inactive, earlier.ends_at);
        }
        Ok(self.shared.reservations.put(key, reading))
    }

    async fn read_future(&self, reference: &ReservationRef, zone: &str) -> Result<Reading, ApiError> {
        let ReservationRef { project, name, .. } = reference;
        let call = Call::get(format!("projects/{project}/zones/{zone}/futureReservations/{name}")).urgent();
        let future: Future = match self.send(&call).await {
            Ok(future) => future,
            // What it delivers often has its name.
            Err(error) if error.kind == Kind::Denied => {
                let reading = self.read_present(reference, zone, name).await?;
                return Ok(match reading.state {
                    StockState::Missing => {
                        Reading { unnamed: true, ..Reading::bare(StockState::Unknown, name) }
                    }
                    _ => reading,
                });
            }
            Err(error) => return Ok(Reading::bare(unread(error)?, name)),
        };
        let (now, end) = (Time::now(), future.time_window.end());
        let open =
            future.time_window.start_time.is_none_or(|start| start <= now) && end.is_none_or(|end| now < end);
        let mut reading = match future.status.auto_created_reservations.first() {
            Some(link) if open => self.read_present(reference, zone, bare_name(link)).await?,
            _ => Reading::bare(StockState::Inactive, name),
        };
        reading.ends_at = reading.ends_at.into_iter().chain(end).min();
        match &mut reading.state {
            StockState::Ready { ends_at, .. } => *ends_at = reading.ends_at,
            // The name in the policy is right, but what it made has gone or is not there yet.
            StockState::Missing if reference.block.is_none() => reading.state = StockState::Inactive,
            StockState::Missing | StockState::Unknown | StockState::Inactive => {}
        }
        reading.calendar |= future.reservation_mode == "CALENDAR";
        reading.machine_type =
            reading.machine_type.or(future.specific_sku_properties.instance_properties.machine_type);
        Ok(reading)
    }

    async fn read_present(
        &self,
        reference: &ReservationRef,
        zone: &str,
        name: &str,
    ) -> Result<Reading, ApiError> {
        let path = format!("projects/{}/zones/{zone}/reservations/{name}", reference.project);
        let reservation: Reservation = match self.send(&Call::get(path.clone()).urgent()).await {
            Ok(reservation) => reservation,
            Err(error) => return Ok(Reading::bare(unread(error)?, name)),
        };
        let (specific, ends_at) = (reservation.specific_reservation, reservation.delete_at_time);
        let dense = reservation.deployment_type == "DENSE";
        // The mode matters only to one that ends and is not dense, and only the beta API has it.
        let calendar = ends_at.is_some() && !dense && {
            let call = Call::get(path.clone()).beta(true).with("fields", "reservationMode").urgent();
            match self.send::<Reservation>(&call).await {
                Ok(beta) => beta.reservation_mode == "CALENDAR",
                Err(error) if error.is_transient() => return Err(error),
                // A project may be shut out of the beta API, and its reservation is usable all the same.
                Err(_) => false,
            }
        };
        let narrow = |count: Long| u32::try_from(count.0).unwrap_or(u32::MAX);
        let total = narrow(specific.assured_count.unwrap_or(specific.count));
        let free = total.saturating_sub(narrow(specific.in_use_count));
        // A DEGRADED one, which has lost a host, is usable as far as it is assured.
        let usable = !matches!(reservation.status.as_str(), "CREATING" | "DELETING" | "INVALID");
        let state = if !usable || ends_at.is_some_and(|end| end <= Time::now()) {
            StockState::Inactive
        } else if reference.block.is_none() {
            StockState::Ready { total, free, ends_at }
        } else {
            match self.send(&Call::get(path + &block_suffix(reference)).urgent()).await {
                Ok(BlockReply { resource: Block { count, in_use_count } }) => {
                    let free = free.min(count.saturating_sub(in_use_count));
                    StockState::Ready { total: count, free, ends_at }
                }
                Err(error) => unread(error)?,
            }
        };
        Ok(Reading {
            state,
            name: name.to_owned(),
            unnamed: false,
            automatic: reservation.specific_reservation_required == Some(false),
            dense,
            calendar,
            policies: reservation.resource_policies.values().map(|link| bare_name(link).to_owned()).collect(),
            machine_type: specific.instance_properties.machine_type,
            ends_at,
        })
    }
}

fn unread(error: ApiError) -> Result<StockState, ApiError> {
    match error.kind {
        Kind::Denied => Ok(StockState::Unknown),
        Kind::NotFound | Kind::ReservationMissing => Ok(StockState::Missing),
        _ => Err(error),
    }
}
