//! The checks of what Google's description leaves open. Each returns what it saw.

use serde_json::{Value, json};
use uuid::Uuid;

use super::bench::{Bench, blocked};
use super::kit::{RESERVED_RUNG, RESERVED_VMS, SPOT_RUNG};
use crate::machines::Capacity;
use crate::provider::conformance::{Checked, Fault, Subject, enqueue, ensure, make, order, pause, refused};
use crate::provider::gce::api::Call;
use crate::provider::gce::errors::{ApiError, Kind};
use crate::provider::gce::operations::{self, Operation, begun_since};
use crate::provider::gce::{Attempt, Create, Outcome, Vm, maintenance, names};
use crate::provider::{Failure, FailureClass};
use crate::time::{Span, Time};

const PLAIN: usize = Bench::PLAIN;
/// The least that Google allows.
const SHORTEST_WAIT: Span = Span::from_secs(90);
/// The next size after that of the reservation.
const OTHER_TYPE: &str = "e2-small";

async fn one_vm(bench: &Bench) -> Checked<(Attempt, Vm)> {
    let order = order(bench, PLAIN, 1, 0..1);
    let vm = make(bench, &bench.client, &order).await?.remove(0);
    Ok((order.attempt, vm))
}

async fn send(bench: &Bench, order: &Create) -> Outcome {
    bench.client.create(order, bench.give_up()).await
}

/// An `instances.insert` of the order's one VM, with these overrides of its template.
fn insert(bench: &Bench, order: &Create, mut body: Value) -> Call {
    body["name"] = json!(order.attempt.names[0]);
    let template = bench.client.template_path(&order.rung().template);
    bench.client.vms_call(&order.attempt, "instances").with("sourceInstanceTemplate", template).body(&body)
}

/// Only a refusal that has one of `words` is about the claim. Any other may be the project's own rule.
fn refusal_about(words: &[&str], fault: Fault) -> Fault {
    match fault {
        Fault::Blocked(Failure {
            class: FailureClass::Config | FailureClass::ReservationMissing,
            message,
            ..
        }) if words.iter().any(|word| message.to_lowercase().contains(word)) => {
            Fault::Broken(format!("it was refused: {message}"))
        }
        other => other,
    }
}

/// Requires a refusal of that class, and returns Google's words.
fn understood(outcome: Outcome, class: FailureClass) -> Checked<String> {
    let is_about_it = |failure: &Failure| failure.message.to_lowercase().contains("reserv");
    if let Some(other) = outcome.failure.as_ref().filter(|failure| !is_about_it(failure)) {
        return Err(Fault::Blocked(other.clone()));
    }
    let said = outcome.failure.as_ref().map(|failure| failure.message.clone()).unwrap_or_default();
    match refused(&outcome, class) {
        Ok(()) => Ok(format!("Google said: {said}")),
        Err(Fault::Blocked(found)) if found.class == FailureClass::Stockout => {
            Err(Fault::Broken(format!("it is taken for a full zone: {said}")))
        }
        Err(fault) => Err(fault),
    }
}

pub(super) async fn absent_reservation(bench: &Bench) -> Checked<String> {
    // The client would see that it is absent, and might never ask.
    let order = order(bench, RESERVED_RUNG, 1, 0..1);
    let body = json!({
        "count": "1",
        "perInstanceProperties": {&order.attempt.names[0]: {}},
        "sourceInstanceTemplate": bench.client.template_path(&order.rung().template),
        "instanceProperties": {"reservationAffinity": naming_reservation(bench)},
    });
    let call = bench.client.vms_call(&order.attempt, "instances/bulkInsert").body(&body);
    let failure = bench.client.perform_now(call).await.err().map(Failure::from);
    understood(Outcome { vms: Vec::new(), failure, taken: Vec::new() }, FailureClass::ReservationMissing)
}

fn naming_reservation(bench: &Bench) -> Value {
    json!({
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": [bench.policy().cluster],
    })
}

pub(super) async fn full_reservation(bench: &Bench) -> Checked<String> {
    bench.reserve().await?;
    let too_many = order(bench, RESERVED_RUNG, 1, 0..RESERVED_VMS + 1);
    understood(send(bench, &too_many).await, FailureClass::ReservationFull)
}

pub(super) async fn mismatched_reservation(bench: &Bench) -> Checked<String> {
    bench.reserve().await?;
    let mut order = order(bench, RESERVED_RUNG, 1, 0..1);
    order.pool.rungs[RESERVED_RUNG].machine_type = OTHER_TYPE.into();
    understood(send(bench, &order).await, FailureClass::Config)
}

pub(super) async fn reservation_mode(bench: &Bench) -> Checked<String> {
    let rungs = bench.theirs.pools.iter().flat_map(|pool| &pool.rungs);
    let mut named = rungs.filter_map(|rung| {
        let reference = rung.reservation.as_ref().filter(|reference| !reference.future)?;
        Some(format!(
            "projects/{}/zones/{}/reservations/{}",
            reference.project, rung.zones[0], reference.name
        ))
    });
    let path = match bench.reserve().await {
        Ok(()) => bench.reservation_path(),
        Err(fault) => named.next().ok_or(fault)?,
    };
    let in_v1 = Call::get(path.clone()).with("fields", "status");
    bench.client.send::<Value>(&in_v1).await.map_err(blocked)?;
    match bench.client.send::<Value>(&Call::get(path).beta(true).with("fields", "reservationMode")).await {
        Ok(read) => Ok(format!("it is {}", read["reservationMode"].as_str().unwrap_or("not set"))),
        Err(error) if error.is_transient() => Err(blocked(error)),
        Err(error) => Err(Fault::Broken(format!("v1 answers, and beta says: {}", error.message))),
    }
}

pub(super) async fn id_for_name(bench: &Bench) -> Checked<String> {
    let (client, (_, vm)) = (&bench.client, one_vm(bench).await?);
    let (by_id, by_name) =
        (client.instance_path(&vm.zone, &vm.id.to_string()), client.instance_path(&vm.zone, &vm.name));
    for verb in ["reset", "start"] {
        let ask = |path: &str| client.perform_now(Call::post(format!("{path}/{verb}"), Uuid::new_v4()));
        if let Err(error) = ask(&by_id).await {
            // If the name is refused too, the id was not the cause.
            ask(&by_name).await.map_err(blocked)?;
            return Err(error.into());
        }
    }
    client.perform_now(Call::delete(by_id)).await?;
    ensure(!bench.exists(&vm.name).await?, "the VM to be deleted", &vm.name).map(|()| String::new())
}

pub(super) async fn flex_wait(bench: &Bench) -> Checked<String> {
    let order = Create { queue_for: Some(SHORTEST_WAIT), ..order(bench, 0, 1, 0..1) };
    let Some(failure) = send(bench, &order).await.failure else {
        return Err(Fault::Untried(format!("the VM was granted within its wait of {SHORTEST_WAIT}")));
    };
    match failure.class {
        FailureClass::Timeout => {
            let operation = bench.client.find_operation(&order.attempt, "insert").await.ok().flatten();
            let when = match operation.map(|operation| operation.error()) {
                Some(None) => "the insert ended when the VM was queued, and ",
                Some(Some(_)) => "the insert ended with the wait: ",
                None => "",
            };
            Ok(format!("{when}{}", failure.message))
        }
        FailureClass::Config if Time::now() - order.attempt.sent_at >= SHORTEST_WAIT => {
            Err(Fault::Broken(format!("it is taken for a mistake in the policy: {}", failure.message)))
        }
        _ => Err(Fault::Blocked(failure)),
    }
}

pub(super) async fn named_instances(bench: &Bench) -> Checked<String> {
    let (client, order) = (&bench.client, order(bench, 0, 1, 0..2));
    let queued = enqueue(bench, client, &order).await.map(drop);
    // Without a group, the resize request was never sent.
    let Some(group) = client.list_groups().await.map_err(blocked)?.0.pop() else {
        return Err(queued.err().unwrap_or_else(|| Fault::Untried("its group is not listed yet".into())));
    };
    let call = Call::list(format!("{}/resizeRequests", group.path));
    let listed =
        client.list_all::<Value>(call, "state,instances/name,requestedRunDuration").await.map_err(blocked)?;
    let Some(request) = listed.first() else {
        let fault = queued.err().unwrap_or_else(|| Fault::Untried("the request is not listed yet".into()));
        return Err(refusal_about(
            &["resource.instances", "resizeby", "runduration", "run duration", "named"],
            fault,
        ));
    };
    let expected = json!(Vec::from_iter(order.attempt.names.iter().map(|name| json!({"name": name}))));
    ensure(request["instances"] == expected, "the names to be kept", request.to_string())?;
    let is_kept = request["requestedRunDuration"]["seconds"] == order.run_duration()["seconds"];
    ensure(is_kept, "the run duration to be kept", request.to_string()).map(|()| String::new())
}

pub(super) async fn null_override(bench: &Bench) -> Checked<String> {
    let (client, mut properties) = (&bench.client, bench.kit.properties.clone());
    properties["reservationAffinity"] = naming_reservation(bench);
    let template = bench.add_template(properties).await?;
    let [bulk, single] = [0, 1].map(|node| {
        let mut order = order(bench, PLAIN, u64::from(node) + 1, node..node + 1);
        order.pool.rungs[PLAIN].template.clone_from(&template);
        order
    });
    let about_it = |fault| refusal_about(&["reservation"], fault);
    make(bench, client, &bulk).await.map_err(about_it)?;
    let none = json!({"reservationAffinity": {"consumeReservationType": "NO_RESERVATION", "key": null, "values": null}});
    client.perform_now(insert(bench, &single, none)).await.map_err(|error| about_it(blocked(error)))?;
    for order in [bulk, single] {
        let call = Call::get(client.instance_path(bench.zone(), &order.attempt.names[0]));
        let read: Value = client.send(&call.with("fields", "reservationAffinity")).await.map_err(blocked)?;
        ensure(read["reservationAffinity"]["values"].is_null(), "no reservation's name", read.to_string())?;
    }
    Ok(String::new())
}

pub(super) async fn spot_override(bench: &Bench) -> Checked<String> {
    let (client, order) = (&bench.client, order(bench, SPOT_RUNG, 1, 0..1));
    let about_it = |fault| refusal_about(&["scheduling", "preemptible", "provisioning"], fault);
    let vm = make(bench, client, &order).await.map_err(about_it)?.remove(0);
    let call = Call::get(client.instance_path(&vm.zone, &vm.name)).with("fields", "scheduling");
    let read: Value = client.send(&call).await.map_err(blocked)?;
    let is_spot = vm.capacity == Capacity::Spot && read["scheduling"]["provisioningModel"] == "SPOT";
    ensure(is_spot, "a Spot VM", read.to_string()).map(|()| String::new())
}

pub(super) async fn request_id(bench: &Bench) -> Checked<String> {
    let (client, call) = (&bench.client, insert(bench, &order(bench, PLAIN, 1, 0..1), json!({})));
    let begun = client.send(&call).await.map_err(blocked)?;
    let first = client.wait_for(&call.scope(), begun).await.map_err(blocked)?;
    first.error().map_or(Ok(()), |error| Err(blocked(error)))?;
    let second: Operation = client.send(&call).await?;
    ensure(second.name == first.name, &format!("operation {}", first.name), &second.name)?;
    Ok(String::new())
}

pub(super) async fn operation_filters(bench: &Bench) -> Checked<String> {
    let (client, (attempt, _)) = (&bench.client, one_vm(bench).await?);
    let ours = client.find_operation(&attempt, "bulkInsert").await?;
    let ours =
        ours.ok_or_else(|| Fault::Broken("the filter on clientOperationId did not find the request".into()))?;
    let unsent = client.find_operation(&Attempt { serial: 2, ..attempt.clone() }, "bulkInsert").await?;
    ensure(unsent.is_none(), "no operation for another clientOperationId", unsent.map(|found| found.name))?;
    // The margin allows for our clock.
    for (since, is_listed) in
        [(attempt.sent_at - Span::from_mins(1), true), (Time::now() + Span::from_hours(24), false)]
    {
        let filter = begun_since(since) + " AND (operationType = \"bulkInsert\")";
        let call = Call::list(client.zone_path(&attempt.zone, "operations")).with("filter", filter);
        let listed = client.list_all::<Operation>(call, operations::FIELDS).await?;
        let found = listed.iter().any(|operation| operation.name == ours.name);
        let promise =
            format!("the request {} those begun since {since}", if is_listed { "among" } else { "outside" });
        ensure(found == is_listed, &promise, "the opposite")?;
    }
    Ok(String::new())
}

pub(super) async fn partial_success(bench: &Bench) -> Checked<String> {
    bench.client.list_with_queued().await?;
    Ok(String::new())
}

pub(super) async fn listing_lag(bench: &Bench) -> Checked<String> {
    let (client, (_, vm)) = (&bench.client, one_vm(bench).await?);
    let lag = async |is_there: bool| {
        let since = Time::now();
        loop {
            let listed = client.list_with_queued().await.map_err(blocked)?.0.vms;
            let lag = Span::from_secs((Time::now() - since).secs());
            if listed.iter().any(|found| found.id == vm.id && found.address.is_some()) == is_there {
                return Checked::Ok(lag);
            }
            ensure(lag < Bench::LAG, &format!("the listing to follow within {}", Bench::LAG), "no change")?;
            pause(bench).await?;
        }
    };
    let made = lag(true).await?;
    client.delete(&vm.zone, &vm.name, vm.capacity).await.map_err(Fault::Blocked)?;
    Ok(format!("one VM was listed after {made}, and its deletion after {}", lag(false).await?))
}

pub(super) async fn maintenance_notices(bench: &Bench) -> Checked<String> {
    let filter = format!("(labels.{} = \"{}\")", names::CLUSTER_LABEL, bench.theirs.cluster);
    let listed = bench
        .client
        .list_everywhere::<Value>("instances", filter, "resourceStatus/upcomingMaintenance")
        .await;
    let vms = listed
        .map_err(|error: ApiError| if error.kind == Kind::Invalid { error.into() } else { blocked(error) })?;
    let notices = vms.resources.iter().map(|(_, vm)| &vm["resourceStatus"]["upcomingMaintenance"]);
    let notices: Vec<&Value> =
        notices.filter(|notice| notice.as_object().is_some_and(|all| !all.is_empty())).collect();
    if notices.is_empty() {
        return Err(Fault::Untried("no VM of the cluster has a notice now".into()));
    }
    for notice in &notices {
        ensure(maintenance::read(notice, Time::now()).is_some(), "a time", notice.to_string())?;
    }
    let endless = notices.iter().filter(|notice| notice["windowEndTime"].is_null()).count();
    Ok(format!("notices read: {}, of which without an end: {endless}", notices.len()))
}
