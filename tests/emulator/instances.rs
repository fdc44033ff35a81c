//! On-demand VMs: their life, their listings, and the requests that are refused.

use ebbtide::emulator::Guest;
use serde_json::{Value, json};

use crate::harness::{Cloud, assert_refused, bulk_body, each};

const REQUEST_ID: &str = "3b8f0c1e-5d4a-4e0b-9c53-7f2a6d1e8b90";

#[tokio::test]
async fn a_vm_boots_resets_is_maintained_and_goes() {
    let mut cloud = Cloud::start("").await;
    let overrides = json!({"labels": {"role": "compute", "team": null}, "metadata": {"items": [{"key": "k", "value": "v"}]}});
    cloud.succeeds(cloud.bulk("h4d", &["n-0"], overrides).await).await;
    let vm = cloud.get("Z/instances/n-0").await;
    assert_eq!(vm["labels"], json!({"role": "compute", "site": "emulated"}));
    assert_eq!(each(&vm["metadata"]["items"], "key"), ["k"]);
    assert_eq!(each(&vm["networkInterfaces"], "nicType"), ["GVNIC", "IRDMA"]);
    assert_eq!(vm["networkInterfaces"][0]["networkIP"], "127.1.0.1");
    let shown_id: u64 = vm["id"].as_str().unwrap().parse().unwrap();
    assert!(matches!(cloud.guest().await, Guest::PoweredOn { id, .. } if id == shown_id));
    assert!(matches!(cloud.guest().await, Guest::Booted { name, .. } if name == "n-0"));
    assert!(
        cloud.get("Z/instances/n-0/serialPort?start=-60").await["contents"]
            .as_str()
            .unwrap()
            .contains("slurmd")
    );

    cloud.succeeds(cloud.post("Z/instances/n-0/reset", Value::Null).await).await;
    assert!(matches!(cloud.guest().await, Guest::PoweredOff { .. }));
    assert!(matches!(cloud.guest().await, Guest::PoweredOn { .. }));
    assert!(matches!(cloud.guest().await, Guest::Booted { .. }));

    assert_refused(&cloud.post("Z/instances/n-0/performMaintenance", Value::Null).await, 400, "no pending");
    cloud.event(json!({"kind": "maintenance", "vm": "n-0", "starts_in": "7d", "lasts": "1h"})).await;
    let vm = cloud.get("Z/instances/n-0").await;
    assert_eq!(vm["resourceStatus"]["upcomingMaintenance"]["maintenanceStatus"], "PENDING");
    cloud.succeeds(cloud.post("Z/instances/n-0/performMaintenance", Value::Null).await).await;
    assert!(matches!(cloud.guest().await, Guest::PoweredOff { .. }));
    assert_eq!(cloud.get("Z/instances/n-0").await["status"], "REPAIRING");

    cloud.succeeds(cloud.delete("Z/instances/n-0").await).await;
    assert_refused(&cloud.delete("Z/instances/n-0").await, 404, "notFound");
    let record = &cloud.get("/emulator/vms").await[0];
    assert!(record["capacity"] == "on-demand" && record["ended"].is_string(), "{record}");
    assert_eq!(cloud.get("Z/machineTypes/h4d-standard-192").await["guestCpus"], 192);
    cloud.validate().await;
}

#[tokio::test]
async fn shortages_arrive_in_operations_as_google_sends_them() {
    let cloud = Cloud::start(
        "stock = [{ zone = 'us-central1-a', capacity = 'on-demand', count = 2 }]
         quota = [{ metric = 'C2_CPUS', region = 'us-central1', limit = 80 }]",
    )
    .await;
    let mut body = bulk_body("cpu", &["a", "b", "c"], json!({}));
    let failed = cloud.wait(&cloud.post("Z/instances/bulkInsert", body.clone()).await).await;
    assert_eq!(failed["httpErrorStatusCode"], 503);
    assert_eq!(
        each(&failed["error"]["errors"], "code"),
        ["VM_MIN_COUNT_NOT_REACHED", "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"]
    );
    assert_eq!(cloud.live("vms").await, json!([]));

    body["minCount"] = json!("1");
    let path = format!("Z/instances/bulkInsert?requestId={REQUEST_ID}");
    let partial = cloud.wait(&cloud.post(&path, body.clone()).await).await;
    assert!(partial["error"].is_null());
    let status = &partial["instancesBulkInsertOperationMetadata"]["perLocationStatus"]["zones/us-central1-a"];
    assert_eq!(status["createdVmCount"], 2);
    assert_eq!(cloud.post(&path, body).await["name"], partial["name"]);
    let group = partial["operationGroupId"].as_str().unwrap();
    let inserts =
        cloud.get(&format!("Z/operations?filter=operationGroupId={group} AND operationType=insert")).await;
    let failures = inserts["items"].as_array().unwrap().iter().map(|insert| insert["error"].is_object());
    assert_eq!(failures.collect::<Vec<_>>(), [false, false, true]);
    let filter =
        format!("clientOperationId=\"{REQUEST_ID}\" AND status=DONE AND insertTime>\"2020-01-01T00:00:00Z\"");
    let found = cloud.get(&format!("aggregated/operations?filter={filter}")).await;
    assert_eq!(
        each(&found["items"]["zones/us-central1-a"]["operations"], "name"),
        [partial["name"].as_str().unwrap()]
    );

    cloud.event(json!({"kind": "quota", "metric": "C2_CPUS", "region": "us-central1", "limit": 20})).await;
    let failed = cloud.wait(&cloud.bulk("cpu", &["d"], json!({})).await).await;
    assert_eq!(failed["error"]["errors"][1]["code"], "QUOTA_EXCEEDED");
    assert_eq!(
        cloud.get("regions/us-central1").await["quotas"],
        json!([{"metric": "C2_CPUS", "limit": 20.0, "usage": 16.0}])
    );
    cloud.event(json!({"kind": "faults", "immediate_errors": 1})).await;
    assert_refused(&cloud.bulk("cpu", &["d"], json!({})).await, 403, "quotaExceeded");
    cloud.validate().await;
}

#[tokio::test]
async fn five_thousand_vms_page_without_gaps_while_some_are_deleted() {
    let cloud = Cloud::start("").await;
    let body = json!({"count": 5000, "namePattern": "n-####", "sourceInstanceTemplate": "global/instanceTemplates/cpu"});
    cloud.succeeds(cloud.post("Z/instances/bulkInsert", body).await).await;
    let (mut names, mut token) = (Vec::new(), Some(String::new()));
    while let Some(next) = token {
        let query = "filter=labels.site=emulated&fields=items/*/instances(name,status),nextPageToken";
        let page = cloud.get(&format!("aggregated/instances?{query}&pageToken={next}")).await;
        let vms = &page["items"]["zones/us-central1-a"]["instances"];
        assert_eq!(vms[0].as_object().unwrap().len(), 2);
        cloud.delete(&format!("Z/instances/{}", each(vms, "name")[0])).await;
        names.extend(each(vms, "name").into_iter().map(String::from));
        token = page["nextPageToken"].as_str().map(String::from);
    }
    assert_eq!(names, (1..=5000).map(|number| format!("n-{number:04}")).collect::<Vec<_>>());
}

#[tokio::test]
async fn what_google_refuses_is_refused() {
    let cloud = Cloud::start("").await;
    let twice = json!({"items": [{"key": "k", "value": "1"}, {"key": "k", "value": "2"}]});
    for (overrides, status, words) in [
        (json!({"labels": {"Role": "x"}}), 400, "Label keys"),
        (json!({"labels": {"role": 1}}), 400, "field's type"),
        (json!({"lables": {}}), 400, "Unknown name"),
        (json!({"metadata": twice}), 400, "duplicate"),
        (json!({"disks": []}), 400, "boot disk"),
        (json!({"machineType": "zones/us-central1-a/machineTypes/c2-standard-8"}), 500, "internalError"),
        (json!({"machineType": "c2-standard-7"}), 400, "does not exist"),
        (json!({"resourcePolicies": ["absent"]}), 404, "resourcePolicies/absent"),
        (json!({"scheduling": {"provisioningModel": "SPOT"}}), 400, "restart automatically"),
        (json!({"scheduling": {"instanceTerminationAction": "DELETE"}}), 400, "standard provisioning"),
    ] {
        assert_refused(&cloud.bulk("cpu", &["n"], overrides).await, status, words);
    }
    assert_refused(&cloud.bulk("cpu", &["N_1"], json!({})).await, 400, "regex");
    assert_refused(&cloud.bulk("cpu", &["n", "n"], json!({})).await, 400, "Must equal");
    assert_refused(&cloud.bulk("absent", &["n"], json!({})).await, 404, "instanceTemplates/absent");
    let h4d = || bulk_body("h4d", &["n"], json!({}));
    assert_refused(&cloud.post("zones/us-central1-b/instances/bulkInsert", h4d()).await, 400, "RDMA");
    assert_refused(&cloud.post("Z/instances/bulkInsert?requestId=7", h4d()).await, 400, "UUID");
    for query in ["maxResults=501", "filter=(a", "pageToken=x", "fields=a(", "filter=a=b&orderBy=name"] {
        assert_refused(&cloud.get(&format!("Z/instances?{query}")).await, 400, "Invalid value");
    }
    assert_eq!(cloud.live("vms").await, json!([]));
    cloud.bulk("cpu", &["n"], json!({})).await;
    assert_refused(&cloud.bulk("cpu", &["n"], json!({})).await, 409, "alreadyExists");
}

#[tokio::test]
async fn the_cloud_file_changes_and_adds_templates() {
    let cloud = Cloud::start(
        "template = [
            { name = 'cpu', threads_per_core = 1, never_boots = true },
            { name = 'h4d', missing = true },
            { name = 'regions/us-central1/instanceTemplates/own', machine_type = 'n2-standard-2' },
        ]",
    )
    .await;
    let mut template = cloud.get("global/instanceTemplates/cpu").await;
    assert_eq!(template["properties"]["advancedMachineFeatures"], json!({"threadsPerCore": 1}));
    template["name"] = json!("copy");
    cloud.succeeds(cloud.post("R/instanceTemplates", template).await).await;
    assert_eq!(each(&cloud.get("R/instanceTemplates").await["items"], "name"), ["own", "copy"]);
    assert_eq!(each(&cloud.get("global/instanceTemplates").await["items"], "name"), ["cpu"]);
    let query = "instances?sourceInstanceTemplate=projects/lab/regions/us-central1/instanceTemplates/copy";
    assert_refused(
        &cloud.post(&format!("zones/us-east1-b/{query}"), json!({"name": "n"})).await,
        400,
        "own region",
    );
    cloud.succeeds(cloud.post(&format!("Z/{query}"), json!({"name": "n"})).await).await;
    assert!(cloud.get("Z/instances/n/serialPort").await["contents"].as_str().unwrap().contains("failed"));
    cloud.succeeds(cloud.delete("R/instanceTemplates/copy").await).await;
    assert!(cloud.get("aggregated/instanceTemplates").await["items"]["global"].is_object());
    cloud.validate().await;
}
