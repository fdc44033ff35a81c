//! Tokens, rate limits, outages and faults of the exchange itself.

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Cloud, assert_refused, bulk_body, each, send};

#[tokio::test]
async fn tokens_are_required_issued_and_expired() {
    let cloud = Cloud::start("").await;
    let issue = || {
        cloud.http.get(format!("{}/computeMetadata/v1/instance/service-accounts/default/token", cloud.url))
    };
    let list = || cloud.http.get(format!("{}/compute/v1/projects/lab/aggregated/instances", cloud.url));
    let token = async || {
        send(issue().header("Metadata-Flavor", "Google")).await["access_token"].as_str().unwrap().to_owned()
    };
    assert_eq!(issue().send().await.unwrap().status(), 403);
    assert_refused(&send(list()).await, 401, "missing required authentication");
    let old = token().await;
    assert!(send(list().bearer_auth(&old)).await["items"].is_object());
    cloud.event(json!({"kind": "expire-tokens"})).await;
    assert_refused(&send(list().bearer_auth(&old)).await, 401, "authError");
    assert!(send(list().bearer_auth(token().await)).await["items"].is_object());
}

#[tokio::test]
async fn outages_unreachable_zones_and_rate_limits_refuse_calls() {
    let cloud = Cloud::start("").await;
    cloud.succeeds(cloud.bulk("cpu", &["n"], json!({})).await).await;
    cloud.event(json!({"kind": "outage", "lasts": "1h"})).await;
    assert_refused(&cloud.get("Z/instances").await, 503, "backendError");
    cloud.event(json!({"kind": "outage", "lasts": "0s"})).await;

    cloud.event(json!({"kind": "unreachable", "zone": "us-central1-a", "lasts": "1h"})).await;
    assert_refused(&cloud.get("aggregated/instances").await, 503, "backendError");
    let partial = cloud.get("aggregated/instances?returnPartialSuccess=true").await;
    assert_eq!(partial["unreachables"], json!(["zones/us-central1-a"]));
    assert_eq!(partial["items"]["zones/us-central1-a"]["warning"]["code"], "UNREACHABLE");

    cloud.event(json!({"kind": "limits", "reads_per_minute": 1})).await;
    cloud.until("regions/us-central1", |reply| reply["error"].is_object()).await;
    cloud.event(json!({"kind": "limits", "writes_per_minute": 0})).await;
    assert_refused(&cloud.delete("global/instanceTemplates/cpu").await, 403, "RATE_LIMIT_EXCEEDED");
    let calls = cloud.get("/emulator/calls").await;
    assert!(each(&calls, "path").iter().all(|path| path.starts_with("/compute/v1/")));
    assert!(calls[0]["at"].is_f64() && calls[0]["status"] == 200 && calls[0]["method"] == "POST");
    cloud.validate().await;
}

#[tokio::test]
async fn a_failed_call_does_nothing_and_a_dropped_reply_hides_what_was_done() {
    let cloud = Cloud::start("").await;
    cloud.event(json!({"kind": "fail", "method": "POST", "path": "bulkInsert", "status": 500})).await;
    cloud.event(json!({"kind": "drop-reply", "path": "bulkInsert", "how": "unavailable"})).await;
    cloud.event(json!({"kind": "drop-reply", "method": "DELETE"})).await;
    assert_refused(&cloud.bulk("cpu", &["a"], json!({})).await, 500, "internalError");
    assert_refused(&cloud.bulk("cpu", &["b"], json!({})).await, 503, "backendError");
    assert_eq!(cloud.live("vms").await, json!(["b"]));
    let cut = async { cloud.request(Method::DELETE, "Z/instances/b").send().await?.bytes().await };
    assert!(cut.await.is_err());
    assert_eq!(cloud.live("vms").await, json!([]));
}

#[tokio::test]
async fn a_stalled_call_acts_only_if_its_client_stays() {
    let cloud = Cloud::start("").await;
    #[allow(clippy::async_yields_async, reason = "the call is handed back while it is stalled")]
    let stall = async |when: &str, name: &str| {
        cloud.event(json!({"kind": "stall", "path": "bulkInsert", "when": when})).await;
        let request =
            cloud.request(Method::POST, "Z/instances/bulkInsert").json(&bulk_body("cpu", &[name], json!({})));
        let call = tokio::spawn(send(request));
        cloud.until("/emulator/stalled", |stalled| stalled[0]["when"] == when).await;
        call
    };
    stall("before", "abandoned").await.abort();
    cloud.until("/emulator/stalled", |stalled| *stalled == json!([])).await;
    for (when, meanwhile) in [("before", json!([])), ("after", json!(["before", "after"]))] {
        let call = stall(when, when).await;
        assert_eq!(cloud.live("vms").await, meanwhile);
        cloud.event(json!({"kind": "release"})).await;
        cloud.succeeds(call.await.unwrap()).await;
    }
}

#[tokio::test]
async fn a_bad_event_is_refused_with_its_cause() {
    let cloud = Cloud::start("").await;
    for (event, words) in [
        (json!({"kind": "preempt", "vm": "absent"}), "no running VM"),
        (json!({"kind": "outage", "lasts": "1m", "at": "1m"}), "unknown field `at`"),
        (json!({"kind": "fail", "status": 200}), "not an error"),
        (json!({"kind": "flood"}), "unknown variant"),
        (Value::Null, "EOF"),
    ] {
        let reply = cloud.post("/emulator/events", event).await;
        assert!(reply["error"].as_str().unwrap().contains(words), "{reply}");
    }
}
