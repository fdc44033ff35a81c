//! Reservations, Spot, flex-start and placement, over HTTP.

use serde_json::{Value, json};

use crate::harness::{Cloud, assert_refused, each};

fn reserved(value: &str, model: &str) -> Value {
    let key = "compute.googleapis.com/reservation-name";
    json!({
        "reservationAffinity": {"consumeReservationType": "SPECIFIC_RESERVATION", "key": key, "values": [value]},
        "scheduling": {"provisioningModel": model},
    })
}

fn flex() -> Value {
    json!({
        "provisioningModel": "FLEX_START",
        "instanceTerminationAction": "DELETE",
        "onHostMaintenance": "TERMINATE",
        "maxRunDuration": {"seconds": "3600"},
    })
}

#[tokio::test]
async fn reservations_are_read_and_consumed() {
    let cloud = Cloud::start(
        "[[reservation]]
         name = 'dense'
         zone = 'us-central1-a'
         machine_type = 'h4d-standard-192'
         count = 4
         dense = true
         blocks = [{ name = 'b', sub_blocks = ['s1', 's2'] }]
         [[reservation]]
         name = 'shared'
         project = 'owner'
         readable = false
         zone = 'us-central1-a'
         machine_type = 'c2-standard-8'
         count = 1
         [[reservation]]
         name = 'later'
         zone = 'us-central1-a'
         machine_type = 'c2-standard-8'
         count = 1
         begins = '1d'
         ends = '2d'",
    )
    .await;
    let part = "dense/reservationBlocks/b/reservationSubBlocks/s2";
    assert_refused(&cloud.bulk("h4d", &["a"], reserved(part, "STANDARD")).await, 400, "RESERVATION_BOUND");
    assert_refused(&cloud.bulk("cpu", &["a"], reserved("shared", "STANDARD")).await, 400, "not exist");
    assert_refused(
        &cloud.bulk("h4d", &["a"], reserved("later", "STANDARD")).await,
        400,
        "No available resources in",
    );
    cloud.succeeds(cloud.bulk("h4d", &["a", "b"], reserved(part, "RESERVATION_BOUND")).await).await;
    let full = cloud.wait(&cloud.bulk("h4d", &["c"], reserved(part, "RESERVATION_BOUND")).await).await;
    assert!(full["error"].to_string().contains("does not have available resources"), "{full}");
    let early = cloud.wait(&cloud.bulk("cpu", &["c"], reserved("later", "STANDARD")).await).await;
    assert!(early["error"].to_string().contains("READY state"), "{early}");

    assert_eq!(cloud.get("Z/reservations/dense").await["specificReservation"]["inUseCount"], "2");
    assert_eq!(cloud.get("Z/reservations/dense/reservationBlocks/b").await["resource"]["count"], 4);
    let sub_block = cloud.get(&format!("Z/reservations/{part}")).await;
    let place = &cloud.get("Z/instances/a").await["resourceStatus"]["physicalHostTopology"];
    assert_eq!(sub_block["resource"]["physicalTopology"]["subBlock"], place["subblock"]);
    assert_eq!(each(&cloud.get("Z/reservations").await["items"], "name"), ["dense", "later"]);
    assert_eq!(cloud.get("Z/futureReservations/later").await["status"]["procurementStatus"], "APPROVED");

    assert_refused(&cloud.get("Z/reservations/shared").await, 404, "notFound");
    assert_refused(&cloud.get("/compute/v1/projects/owner/Z/reservations/shared").await, 403, "forbidden");
    cloud
        .succeeds(cloud.bulk("cpu", &["c"], reserved("projects/owner/reservations/shared", "STANDARD")).await)
        .await;
    cloud.validate().await;
}

#[tokio::test]
async fn a_preempted_vm_stays_unless_told_to_go() {
    let cloud = Cloud::start("").await;
    let mut spot =
        json!({"provisioningModel": "SPOT", "automaticRestart": false, "onHostMaintenance": "TERMINATE"});
    cloud.succeeds(cloud.bulk("cpu", &["stays"], json!({"scheduling": spot})).await).await;
    spot["instanceTerminationAction"] = json!("DELETE");
    cloud.succeeds(cloud.bulk("cpu", &["goes"], json!({"scheduling": spot})).await).await;
    cloud.event(json!({"kind": "preempt", "vm": "stays"})).await;
    cloud.event(json!({"kind": "preempt", "vm": "goes"})).await;
    assert_eq!(each(&cloud.get("Z/instances").await["items"], "status"), ["TERMINATED"]);
    let records = cloud.get("Z/operations?filter=operationType=compute.instances.preempted").await;
    assert_eq!(each(&records["items"], "user"), ["system", "system"]);
    cloud.validate().await;
}

#[tokio::test]
async fn a_flex_insert_is_pending_until_granted() {
    let cloud = Cloud::start("").await;
    let insert = async |template: &str, wait: &str| {
        let body = json!({"name": "n", "scheduling": flex(), "params": {"requestValidForDuration": {"seconds": wait}}});
        cloud
            .post(&format!("Z/instances?sourceInstanceTemplate=global/instanceTemplates/{template}"), body)
            .await
    };
    assert_refused(&insert("cpu", "600").await, 400, "not supported for this machine type");
    assert_refused(&insert("h4d", "89").await, 400, "between 90 and 7200");
    let operation = insert("h4d", "600").await;
    assert_eq!(cloud.get("Z/instances/n").await["status"], "PENDING");
    tokio::join!(cloud.succeeds(operation), cloud.event(json!({"kind": "grant"})));
    assert!(
        cloud.get("Z/instances/n").await["resourceStatus"]["scheduling"]["terminationTimestamp"].is_string()
    );
    cloud.validate().await;
}

#[tokio::test]
async fn a_resize_request_is_granted_whole_and_its_members_leave_through_the_group() {
    const GROUP: &str = "Z/instanceGroupManagers/g";
    let cloud = Cloud::start("").await;
    let mut properties = cloud.get("global/instanceTemplates/h4d").await["properties"].take();
    properties["scheduling"] = flex();
    cloud
        .succeeds(
            cloud.post("global/instanceTemplates", json!({"name": "flex", "properties": properties})).await,
        )
        .await;
    let workload = json!({"name": "near", "workloadPolicy": {"type": "HIGH_THROUGHPUT", "maxTopologyDistance": "BLOCK"}});
    cloud.succeeds(cloud.post("R/resourcePolicies", workload).await).await;
    for (name, template) in [("g", "flex"), ("plain", "h4d")] {
        let group = json!({
            "name": name,
            "targetSize": 0,
            "versions": [{"instanceTemplate": format!("global/instanceTemplates/{template}")}],
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
            "resourcePolicies": {"workloadPolicy": "regions/us-central1/resourcePolicies/near"},
        });
        cloud.succeeds(cloud.post("Z/instanceGroupManagers", group).await).await;
    }
    let requests = format!("{GROUP}/resizeRequests");
    let named = json!({"name": "q", "instances": [{"name": "a"}, {"name": "b"}], "requestedRunDuration": {"seconds": "900"}});
    assert_refused(
        &cloud.post("Z/instanceGroupManagers/plain/resizeRequests", named.clone()).await,
        400,
        "FLEX_START",
    );
    let configured =
        json!({"name": "q", "instances": [{"name": "a", "preservedState": {"metadata": {"k": "v"}}}]});
    assert_refused(&cloud.post(&requests, configured).await, 400, "per-instance");
    cloud.succeeds(cloud.post(&requests, named).await).await;
    cloud.succeeds(cloud.post(&requests, json!({"name": "spare", "resizeBy": 3})).await).await;
    assert_refused(&cloud.delete(&format!("{requests}/spare")).await, 400, "must be cancelled");
    cloud.succeeds(cloud.post(&format!("{requests}/spare/cancel"), Value::Null).await).await;

    let stock =
        |count| json!({"kind": "stock", "zone": "us-central1-a", "capacity": "flex-start", "count": count});
    cloud.event(stock(1)).await;
    cloud.event(json!({"kind": "grant"})).await;
    assert!(cloud.get(&format!("{requests}/q")).await["status"]["lastAttempt"]["error"].is_object());
    assert_eq!(cloud.live("vms").await, json!([]));
    cloud.event(stock(2)).await;
    assert_eq!(each(&cloud.get(&requests).await["items"], "state"), ["SUCCEEDED", "CANCELLED"]);
    cloud.succeeds(cloud.delete(&format!("{requests}/q")).await).await;
    assert!(each(&cloud.get("Z/instances/a").await["metadata"]["items"], "key").contains(&"created-by"));

    assert_refused(&cloud.delete("Z/instances/a").await, 400, "through the group");
    assert_refused(&cloud.delete("global/instanceTemplates/flex").await, 400, "resourceInUse");
    let leaving = json!({"instances": ["zones/us-central1-a/instances/a"]});
    cloud.succeeds(cloud.post(&format!("{GROUP}/deleteInstances"), leaving).await).await;
    let members = cloud.post(&format!("{GROUP}/listManagedInstances"), Value::Null).await;
    assert_eq!(each(&members["managedInstances"], "name"), ["b"]);
    assert_eq!(cloud.get(GROUP).await["targetSize"], 1);
    let groups = cloud.get("aggregated/instanceGroupManagers").await;
    assert_eq!(
        groups["items"]["zones/us-central1-a"]["instanceGroupManagers"],
        cloud.get("Z/instanceGroupManagers").await["items"]
    );
    for path in
        [GROUP, "Z/instanceGroupManagers/plain", "global/instanceTemplates/flex", "R/resourcePolicies/near"]
    {
        cloud.succeeds(cloud.delete(path).await).await;
    }
    let nothing = json!({"vms": [], "groups": [], "requests": [], "templates": [], "policies": []});
    assert_eq!(cloud.get("/emulator/resources").await, nothing);
    cloud.validate().await;
}

#[tokio::test]
async fn a_maximum_distance_exists_only_in_beta() {
    const BETA: &str = "/compute/beta/projects/lab/R/resourcePolicies";
    let cloud = Cloud::start("").await;
    let policy =
        json!({"name": "p", "groupPlacementPolicy": {"collocation": "COLLOCATED", "maxDistance": 1}});
    cloud.succeeds(cloud.post(BETA, policy.clone()).await).await;
    assert_eq!(cloud.get(&format!("{BETA}/p")).await["groupPlacementPolicy"]["maxDistance"], 1);
    assert_eq!(
        cloud.get("R/resourcePolicies").await["items"][0]["groupPlacementPolicy"],
        json!({"collocation": "COLLOCATED"})
    );
    assert!(cloud.get("aggregated/resourcePolicies").await["items"]["regions/us-central1"].is_object());
    assert_refused(&cloud.bulk("cpu", &["n"], json!({"resourcePolicies": ["p"]})).await, 400, "TERMINATE");
    cloud.succeeds(cloud.bulk("h4d", &["n"], json!({"resourcePolicies": ["p"]})).await).await;
    assert_refused(&cloud.delete("R/resourcePolicies/p").await, 400, "resourceInUse");
    cloud.validate().await;
    assert_refused(&cloud.post("R/resourcePolicies", policy).await, 400, "maxDistance");
}
