//! The throwaway cluster in which one claim is tried, and its removal.
//!
//! Each thing is noted before it is asked for, so the removal rests on none of the claims.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::watch;
use uuid::Uuid;

use super::Recorder;
use super::kit::{Kit, RESERVED_RUNG, RESERVED_VMS, SMALL_TYPE};
use crate::machines::Capacity;
use crate::names::bare_name;
use crate::policy::Policy;
use crate::provider::conformance::{Checked, Fault, Subject, make, order};
use crate::provider::gce::api::Call;
use crate::provider::gce::errors::{ApiError, Kind};
use crate::provider::gce::{Attempt, Client, Create, Found, names};
use crate::provider::{Failure, Provider, Withdrawal};
use crate::retry::Retry;
use crate::time::{Span, Time};

/// How long groups and templates may take to become free to delete.
const SWEEP_PATIENCE: Duration = Duration::from_secs(300);
/// Above those of the checks' own requests.
const FIRST_OWN_SERIAL: u64 = 100;

/// Something that could not be deleted.
#[derive(Serialize)]
pub(crate) struct Leftover {
    pub what: String,
    pub cause: String,
    pub delete_with: String,
}

pub(super) struct Bench {
    pub client: Client,
    /// The user's.
    pub theirs: Arc<Policy>,
    pub kit: Arc<Kit>,
    recorder: Option<Arc<Recorder>>,
    say: fn(&str),
    give_up: watch::Sender<bool>,
    serial: Cell<u64>,
    requests: RefCell<Vec<Attempt>>,
    /// The paths of those that exist.
    templates: RefCell<Vec<String>>,
    has_asked_for_template: Cell<bool>,
    has_asked_for_reservation: Cell<bool>,
}

impl From<ApiError> for Fault {
    fn from(error: ApiError) -> Fault {
        match error.kind {
            Kind::Invalid | Kind::NotFound | Kind::Exists | Kind::Refused if !error.doubtful => {
                Fault::Broken(format!("a call was refused: {}", error.message))
            }
            _ => blocked(error),
        }
    }
}

/// For a call that only prepares a check.
pub(super) fn blocked(error: ApiError) -> Fault {
    Fault::Blocked(error.into())
}

fn connect(policy: Arc<Policy>, recorder: Option<&Arc<Recorder>>) -> anyhow::Result<Client> {
    let client = Client::new(policy)?;
    recorder.inspect(|recorder| _ = client.shared.recorder.set(Arc::clone(recorder)));
    Ok(client)
}

impl Bench {
    /// Touches no network.
    pub fn new(
        theirs: &Arc<Policy>,
        kit: &Arc<Kit>,
        cluster: String,
        recorder: Option<&Arc<Recorder>>,
        say: fn(&str),
    ) -> anyhow::Result<Bench> {
        let mut policy = Policy { cluster, ..kit.policy.clone() };
        for reference in policy.pools[0].rungs.iter_mut().filter_map(|rung| rung.reservation.as_mut()) {
            reference.name.clone_from(&policy.cluster);
        }
        Ok(Bench {
            client: connect(Arc::new(policy), recorder)?,
            theirs: theirs.clone(),
            kit: kit.clone(),
            recorder: recorder.cloned(),
            say,
            give_up: watch::channel(false).0,
            serial: Cell::new(FIRST_OWN_SERIAL),
            requests: RefCell::default(),
            templates: RefCell::default(),
            has_asked_for_template: Cell::new(false),
            has_asked_for_reservation: Cell::new(false),
        })
    }

    pub fn zone(&self) -> &str {
        &self.client.policy.pools[0].zones[0]
    }

    pub fn ask_to_give_up(&self) {
        self.give_up.send_replace(true);
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    /// Makes the kit's template the pool's.
    pub async fn make_template(&mut self) -> Checked {
        let name = self.add_template(self.kit.properties.clone()).await?;
        let mut policy = Policy::clone(&self.client.policy);
        policy.pools[0].rungs.iter_mut().for_each(|rung| rung.template.clone_from(&name));
        policy.pools[0].template = name;
        self.client = self.client.with_policy(Arc::new(policy));
        Ok(())
    }

    /// Returns its bare name. It has our labels, so that any VM that is made from it is ours.
    pub async fn add_template(&self, mut properties: Value) -> Checked<String> {
        let (cluster, pool) = (&self.client.policy.cluster, self.client.policy.pools[0].name.clone());
        properties["labels"] = json!({names::CLUSTER_LABEL: cluster, names::ROLE_LABEL: "compute"});
        let (serial, zone, capacity) = (self.next_serial(), self.zone().to_owned(), Capacity::OnDemand);
        let attempt = Attempt { serial, pool, zone, capacity, names: Vec::new(), sent_at: Time::now() };
        self.has_asked_for_template.set(true);
        let path = self.client.ensure_template(&attempt, properties).await.map_err(blocked)?;
        self.templates.borrow_mut().push(path.clone());
        Ok(bare_name(&path).to_owned())
    }

    pub fn reservation_path(&self) -> String {
        self.client.zone_path(self.zone(), format_args!("reservations/{}", self.client.policy.cluster))
    }

    /// Makes the reservation of the stocked rung. Only a VM that names it can use it.
    pub async fn reserve(&self) -> Checked {
        let body = json!({
            "name": self.client.policy.cluster,
            "specificReservationRequired": true,
            "specificReservation": {"count": RESERVED_VMS.to_string(), "instanceProperties": {"machineType": SMALL_TYPE}},
            "deleteAtTime": (Time::now() + self.kit.life).to_second().to_string(),
        });
        let call = Call::post(self.client.zone_path(self.zone(), "reservations"), Uuid::new_v4()).body(&body);
        self.has_asked_for_reservation.set(true);
        self.client.perform_now(call).await.map_err(|error| {
            self.has_asked_for_reservation.set(error.doubtful || error.kind != Kind::Denied);
            match error.kind {
                // The service never needs this right, so its absence is no fault.
                Kind::Denied => {
                    Fault::Untried(format!("it needs a reservation of its own: {}", error.message))
                }
                _ => blocked(error),
            }
        })
    }

    /// The client of the cluster that owns a foreign VM.
    fn neighbour(&self) -> Client {
        let cluster = format!("{}-other", self.client.policy.cluster);
        self.client.with_policy(Arc::new(Policy { cluster, ..Policy::clone(&self.client.policy) }))
    }

    /// Deletes all that was made, and returns what may remain.
    pub async fn clear(&self) -> Vec<Leftover> {
        let (client, zone, requests) = (&self.client, self.zone(), self.requests.take());
        let (cluster, project) = (&client.policy.cluster, &client.policy.cloud.project);
        // This withdraws a request that is queued, and waits for one whose reply was lost.
        join_all(requests.iter().map(|request| client.follow(request, watch::channel(true).1))).await;
        let asked = requests
            .iter()
            .flat_map(|request| request.names.iter().map(|name| (name.clone(), request.capacity)));
        let mut vms: BTreeMap<String, Capacity> = asked.collect();
        if !requests.is_empty() {
            // A group may have given its members other names.
            let listed = client.list().await.into_iter().flat_map(|listing| listing.vms);
            vms.extend(listed.map(|vm| (vm.name, vm.capacity)));
        }
        let deleted = join_all(vms.iter().map(|(name, capacity)| self.delete_vm(name, *capacity))).await;
        let mut left = Vec::new();
        let mut note = |what: String, result: Result<(), Failure>, command: String| {
            let delete_with = format!("gcloud compute {command} --project {project}");
            left.extend(result.err().map(|failure| Leftover {
                what,
                cause: failure.message.to_string(),
                delete_with,
            }));
        };
        for (name, result) in vms.keys().zip(deleted) {
            note(format!("VM {name}"), result, format!("instances delete {name} --zone {zone}"));
        }
        if self.has_asked_for_reservation.get() {
            let result = self.remove(self.reservation_path()).await;
            note(
                format!("reservation {cluster}"),
                result,
                format!("reservations delete {cluster} --zone {zone}"),
            );
        }
        if requests.iter().any(|request| request.capacity == Capacity::FlexStart) {
            let command = format!("instance-groups managed list --filter name~^{cluster}-");
            note(format!("a group or template named {cluster}-…"), self.sweep().await, command);
        } else if self.has_asked_for_template.get() && self.templates.borrow().is_empty() {
            // A template costs nothing, and one that was refused is the likelier case.
            let _ = client.sweep(u64::MAX, &[]).await;
        }
        for path in self.templates.take() {
            let name = bare_name(&path).to_owned();
            note(
                format!("template {name}"),
                self.remove(path).await,
                format!("instance-templates delete {name}"),
            );
        }
        left
    }

    /// By its name, which only this run can have given.
    async fn delete_vm(&self, name: &str, capacity: Capacity) -> Result<(), Failure> {
        match self.client.get(self.zone(), name).await {
            Ok(Found::Absent) => Ok(()),
            Ok(Found::Ours(_) | Found::Foreign) | Err(_) => {
                self.client.delete(self.zone(), name, capacity).await
            }
        }
    }

    async fn remove(&self, path: String) -> Result<(), Failure> {
        let mut retry = Retry::new(SWEEP_PATIENCE);
        loop {
            match self.client.perform_now(Call::delete(path.clone())).await {
                Err(error) if error.kind == Kind::NotFound => return Ok(()),
                Err(error) if error.kind == Kind::Busy && retry.pause().await => {}
                result => return Ok(result?),
            }
        }
    }

    async fn sweep(&self) -> Result<(), Failure> {
        let mut retry = Retry::new(SWEEP_PATIENCE);
        loop {
            self.client.sweep(u64::MAX, &[]).await?;
            let left = self.client.resources().await?;
            if left.is_empty() {
                return Ok(());
            } else if !retry.pause().await {
                return Err(ApiError::new(Kind::Busy, format!("still there: {}", left.join(", "))).into());
            }
        }
    }
}

impl Subject for Bench {
    const PLAIN: usize = 0;
    const QUEUED: Option<usize> = Some(0);
    const STOCKED: Option<usize> = Some(RESERVED_RUNG);
    const LAG: Span = Span::from_mins(10);

    fn policy(&self) -> &Policy {
        &self.client.policy
    }

    fn connect(&self) -> Arc<dyn Provider> {
        let fresh = connect(self.client.policy.clone(), self.recorder.as_ref());
        Arc::new(fresh.unwrap_or_else(|_| self.client.clone()))
    }

    async fn grant(&self) {
        if self.client.inventory().await.is_ok_and(|found| !found.queued.is_empty()) {
            (self.say)("Waiting for Google to grant the request.");
        }
    }

    async fn plant_foreign(&self, name: &str) -> Checked {
        let mut order = order(self, Self::PLAIN, self.next_serial(), 0..1);
        order.attempt.names = vec![name.to_owned()];
        self.prepare(&mut order);
        make(self, &self.neighbour(), &order).await.map(drop)
    }

    async fn exists(&self, name: &str) -> Checked<bool> {
        let call = Call::get(self.client.instance_path(self.zone(), name)).with("fields", "name");
        Ok(self.client.fetch::<IgnoredAny>(&call).await.map_err(blocked)?.is_some())
    }

    fn prepare(&self, order: &mut Create) {
        order.run_for = Some(self.kit.life);
        order.queue_for = order.queue_for.map(|wait| wait.min(self.kit.life));
        self.requests.borrow_mut().push(order.attempt.clone());
    }

    fn give_up(&self) -> Withdrawal {
        self.give_up.subscribe()
    }
}
