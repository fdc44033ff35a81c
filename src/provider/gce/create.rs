//! The start and the end of every create: choosing its route, and reading what then exists.
//!
//! An outcome's VMs come from reading instances, never from what an operation claims.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::watch;

use super::api::Call;
use super::automatic::{self, Slots};
use super::errors::{ApiError, Kind};
use super::names::{self, Step};
use super::operations::{self, Operation};
use super::templates::Template;
use super::{Attempt, Client, Create, Found, Outcome, Vm};
use crate::machines::Capacity;
use crate::provider::{Failure, FailureClass, VmStatus};
use crate::retry::Retry;

/// Google's limit for one bulk create.
pub(super) const MAX_NAMES: usize = 5000;
/// Up to this many VMs are read singly, with no listing.
const FEW_NAMES: usize = 8;
/// Above this many, the VMs that a request did not make are not each looked up, which would take minutes.
const MANY_NAMES: usize = 100;
/// How long a VM that is starting may take to show its address.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(120);

/// How a request ended, by its own account.
pub(super) struct Ending {
    /// How many VMs it made, if it says.
    pub made: Option<usize>,
    /// The reason for any that are missing.
    pub failure: Failure,
    /// The free slots that its reservation had just before, if that is one which is consumed automatically.
    pub slots: Option<Slots>,
}

impl Ending {
    pub fn new(made: Option<usize>, class: FailureClass, message: &str) -> Ending {
        Ending::of(made, Failure::new(class, message))
    }

    pub fn of(made: Option<usize>, failure: Failure) -> Ending {
        Ending { made, failure, slots: None }
    }

    pub fn withdrawn() -> Ending {
        Ending::new(None, FailureClass::Cancelled, "the request was withdrawn")
    }

    pub fn no_trace() -> Ending {
        Ending::new(None, FailureClass::Unavailable, "Compute Engine has no trace of the request")
    }

    pub fn granted(attempt: &Attempt) -> Ending {
        Ending::new(Some(attempt.names.len()), FailureClass::Stockout, "a VM was granted, but has gone")
    }
}

/// The caller's wish to withdraw a queued request. A caller that has gone has not withdrawn it.
pub(super) struct Withdrawal(watch::Receiver<bool>);

impl Withdrawal {
    pub fn is_asked(&self) -> bool {
        *self.0.borrow()
    }

    /// Sleeps, but wakes for a wish that is new.
    pub async fn pause(&mut self, length: Duration) {
        let _ = tokio::time::timeout(length, async {
            if self.0.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        })
        .await;
    }
}

/// A failure in a step before the VMs are asked for, which cannot have made any.
pub(super) fn preparing(error: ApiError) -> ApiError {
    ApiError { doubtful: false, ..error }
}

impl Client {
    /// Sends the request and follows it to its end. Once sent, only flex-start can be withdrawn.
    pub async fn create(&self, request: &Create, withdraw: watch::Receiver<bool>) -> Outcome {
        let (attempt, mut withdrawal) = (&request.attempt, Withdrawal(withdraw));
        if !(1..=MAX_NAMES).contains(&attempt.names.len()) || request.rung >= request.pool.rungs.len() {
            let message = format!("a create takes one of its pool's rungs, and 1 to {MAX_NAMES} names");
            return without_vms(Failure::new(FailureClass::Config, message));
        }
        let ending = match (attempt.capacity, attempt.names.len()) {
            _ if withdrawal.is_asked() => Ok(Ending::withdrawn()),
            (Capacity::FlexStart, 1) => self.create_waiting(request, &mut withdrawal).await,
            (Capacity::FlexStart, _) => self.create_group(request, &mut withdrawal).await,
            _ => self.create_bulk(request).await,
        };
        let ending = match ending {
            Err(error) if error.kind == Kind::Server && error.unfamiliar => {
                self.verify_refusal(attempt, error, &mut withdrawal).await
            }
            ending => ending,
        };
        let outcome = self.conclude(attempt, ending).await;
        if outcome.failure.as_ref().is_some_and(|failure| failure.class == FailureClass::Config) {
            // Once someone mends the mistake, the next try must see it.
            let rung = request.rung();
            self.shared.templates.forget(&self.template_path(&rung.template));
            if let Some(reference) = &rung.reservation {
                self.shared.reservations.forget(&(reference.clone(), attempt.zone.clone()));
            }
        }
        outcome
    }

    /// Follows a request that may have been sent, and never sends it again.
    pub async fn follow(&self, attempt: &Attempt, withdraw: watch::Receiver<bool>) -> Outcome {
        let ending = self.trace(attempt, &mut Withdrawal(withdraw)).await;
        self.conclude(attempt, ending).await
    }

    async fn trace(&self, attempt: &Attempt, withdrawal: &mut Withdrawal) -> Result<Ending, ApiError> {
        let ending = match (attempt.capacity, attempt.names.len()) {
            (Capacity::FlexStart, 1) => self.follow_waiting(attempt, withdrawal).await,
            (Capacity::FlexStart, _) => self.follow_group(attempt, withdrawal).await,
            _ => self.follow_bulk(attempt).await,
        };
        ending.map_err(ApiError::in_doubt)
    }

    /// Google refuses some requests with a 5xx. So one that we do not know, and that has outlasted its retries, is
    /// a refusal and no outage if Google answers other calls and has no trace of the request.
    async fn verify_refusal(
        &self,
        attempt: &Attempt,
        error: ApiError,
        withdrawal: &mut Withdrawal,
    ) -> Result<Ending, ApiError> {
        let ending = self.trace(attempt, withdrawal).await?;
        if ending.failure != Ending::no_trace().failure {
            return Ok(ending);
        }
        Ok(Ending::of(None, error.into_final().into()))
    }

    /// Refuses a template that would give Slurm a node of another shape.
    pub(super) fn check_shape(request: &Create, template: &Template) -> Result<(), ApiError> {
        match template.cpu_mismatch(&request.pool, request.rung()) {
            Some((cause, cure)) => Err(ApiError::new(Kind::Invalid, format!("{cause}; {cure}"))),
            None => Ok(()),
        }
    }

    /// The call that asks for an attempt's VMs.
    pub(super) fn vms_call(&self, attempt: &Attempt, collection: &str) -> Call {
        let id = names::request_id(&self.policy.cluster, attempt.serial, Step::Vms);
        Call::post(self.zone_path(&attempt.zone, collection), id).urgent()
    }

    /// The operation that answered [`Client::vms_call`].
    pub(super) async fn find_operation(
        &self,
        attempt: &Attempt,
        sort: &str,
    ) -> Result<Option<Operation>, ApiError> {
        let id = names::request_id(&self.policy.cluster, attempt.serial, Step::Vms);
        let filter = format!("(clientOperationId = \"{id}\") AND (operationType = \"{sort}\")");
        let call = Call::list(self.zone_path(&attempt.zone, "operations")).with("filter", filter).urgent();
        if let Some(operation) = self.list_all(call.clone(), operations::FIELDS).await?.pop() {
            return Ok(Some(operation));
        }
        // A request sent just before a crash may still be on its way.
        tokio::time::sleep(self.short_pause()).await;
        Ok(self.list_all(call, operations::FIELDS).await?.pop())
    }

    async fn conclude(&self, attempt: &Attempt, ending: Result<Ending, ApiError>) -> Outcome {
        let (ending, refused) = match ending {
            Ok(ending) => (ending, false),
            // Reading would fail as well, or would show a request that has not ended.
            Err(error) if error.doubtful || error.is_transient() => return without_vms(error.into()),
            Err(error) => (Ending::of((error.kind != Kind::Exists).then_some(0), error.into()), true),
        };
        let (vms, taken) = match self.read_back(attempt, ending.made).await {
            Ok(found) => found,
            // With no right to read VMs, asking again would never end. The refusal is what to mend.
            Err(error) if refused && !error.is_transient() => return without_vms(ending.failure),
            Err(error) => return without_vms(error.in_doubt().into()),
        };
        let failure = match taken.first() {
            Some(name) => {
                let message =
                    format!("a VM named {name} exists in {} and is not this cluster's", attempt.zone);
                Some(Failure::new(FailureClass::NameTaken, message))
            }
            None if attempt.capacity == Capacity::Reservation && vms.iter().any(automatic::is_unreserved) => {
                Some(self.explain_unreserved(attempt, &vms, ending.slots).await)
            }
            None => (vms.len() < attempt.names.len()).then_some(ending.failure),
        };
        Outcome { vms, failure, taken }
    }

    /// Our VMs among the attempt's names, in its order, and the names that others hold.
    async fn read_back(
        &self,
        attempt: &Attempt,
        made: Option<usize>,
    ) -> Result<(Vec<Vm>, Vec<String>), ApiError> {
        let names = &attempt.names;
        let mut listed = BTreeMap::new();
        if names.len() > FEW_NAMES {
            // If the request made them all, the rest of a large pool need not be read.
            let (label, value) = match made == Some(names.len()) && attempt.capacity != Capacity::FlexStart {
                true => (names::ATTEMPT_LABEL, attempt.serial.to_string()),
                false => (names::POOL_LABEL, attempt.pool.clone()),
            };
            let vms = self.list_labelled(&attempt.zone, label, &value).await?;
            listed.extend(vms.into_iter().map(|vm| (vm.name.clone(), vm)));
        }
        // A listing may still show a VM that was rolled back, or an earlier one of the same name.
        let is_sure = |vm: &Vm| {
            let kept = made == Some(names.len()) || (made > Some(0) && vm.status == VmStatus::Running);
            kept && vm.address.is_some() && vm.created_at >= attempt.sent_at
        };
        let mut found: BTreeMap<&str, Found> = BTreeMap::new();
        let (mut unsure, mut omitted) = (Vec::new(), Vec::new());
        for name in names {
            match listed.remove(name) {
                Some(vm) if is_sure(&vm) => drop(found.insert(name, Found::Ours(vm))),
                Some(_) => unsure.push(name.as_str()),
                None => omitted.push(name.as_str()),
            }
        }
        if names.len() <= MANY_NAMES {
            unsure.append(&mut omitted);
        }
        found.extend(self.read_each(&attempt.zone, unsure).await?);
        let is_new = |found: &&Found| matches!(found, Found::Ours(vm) if vm.created_at >= attempt.sent_at);
        if made.is_none_or(|made| found.values().filter(is_new).count() < made) {
            found.extend(self.read_each(&attempt.zone, omitted).await?);
        }
        let (mut vms, mut taken) = (Vec::new(), Vec::new());
        for name in names {
            match found.remove(name.as_str()) {
                Some(Found::Ours(vm)) => vms.push(vm),
                Some(Found::Foreign) => taken.push(name.clone()),
                Some(Found::Absent) | None => {}
            }
        }
        Ok((vms, taken))
    }

    async fn read_each<'a>(
        &self,
        zone: &str,
        names: Vec<&'a str>,
    ) -> Result<Vec<(&'a str, Found)>, ApiError> {
        let reads: Vec<_> = names.iter().map(|name| self.read_with_address(zone, name)).collect();
        Ok(names.into_iter().zip(try_join_all(reads).await?).collect())
    }

    async fn read_with_address(&self, zone: &str, name: &str) -> Result<Found, ApiError> {
        let call = self.instance_call(zone, name).urgent();
        let mut retry = Retry::new(ADDRESS_PATIENCE);
        loop {
            let found = self.find(zone, &call).await?;
            let is_due =
                |vm: &Vm| vm.address.is_none() && matches!(vm.status, VmStatus::Starting | VmStatus::Running);
            if !matches!(&found, Found::Ours(vm) if is_due(vm)) || !retry.pause().await {
                return Ok(found);
            }
        }
    }
}

fn without_vms(failure: Failure) -> Outcome {
    Outcome { vms: Vec::new(), failure: Some(failure), taken: Vec::new() }
}
