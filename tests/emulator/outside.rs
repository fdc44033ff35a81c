//! Google's client works on the emulator, and the validator can tell right from wrong.

use serde_json::{Value, json};

use crate::harness::{Cloud, printed, python, run_validator};

#[tokio::test]
async fn googles_client_creates_lists_and_deletes() {
    let cloud = Cloud::start("").await;
    cloud.event(json!({"kind": "timing", "provision": "50ms", "delete": "20ms"})).await;
    let output = python("google_client.py", &[&cloud.url, "cpu"]).await;
    assert!(output.status.success(), "{}", printed(&output));
    assert_eq!(cloud.get("/emulator/vms").await.as_array().unwrap().len(), 3);
    cloud.validate().await;
}

#[tokio::test]
async fn the_validator_names_each_planted_mistake() {
    let exchange = |method: &str, path: &str, request: Value, status: u16, reply: Value| {
        let url = format!("/compute/v1/projects/lab/{path}");
        json!({"method": method, "url": url, "request": request, "status": status, "reply": reply})
    };
    let distant = json!({"groupPlacementPolicy": {"maxDistance": 1}});
    let planted = json!([
        exchange(
            "POST",
            "zones/us-east1-b/instances/bulkInsert",
            json!({"count": 2}),
            200,
            json!({"status": "FINE"})
        ),
        exchange("POST", "regions/us-east1/resourcePolicies?colour=red", distant, 200, json!({"id": "x"})),
        exchange("PUT", "zones/us-east1-b/instances", Value::Null, 200, json!({})),
        exchange("GET", "zones/us-east1-b/instances/Bad", Value::Null, 404, json!({"error": "gone"})),
        exchange(
            "GET",
            "aggregated/instances?fields=items/*/instances(id,hue)&filter=size>3",
            Value::Null,
            200,
            json!({})
        ),
    ]);
    let output = run_validator(&planted).await;
    assert_eq!(output.status.code(), Some(1));
    for finding in [
        "request.count: 2 is not of type string",
        "reply.status: FINE",
        "query.colour: no such parameter",
        "maxDistance: no such field",
        "reply.id: x is not a valid uint64",
        "no such method",
        "path.instance: Bad",
        "not Google's error envelope",
        "query.fields: items/*/instances/hue",
        "query.filter: size",
        "checked 5 exchanges, 10 violations",
    ] {
        assert!(printed(&output).contains(finding), "{finding} is not in {}", printed(&output));
    }
}
