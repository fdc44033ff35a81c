//! Crashes, lost replies, outages, credentials and rate limits.

use ebbtide::cloud::FailureClass::{Config, Stockout, Unavailable, Unknown};
use ebbtide::gce::Client;
use ebbtide::machines::Capacity;
use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn a_lost_reply_is_retried_under_the_same_request_id() {
    for how in ["cut", "unavailable"] {
        let rig = Rig::start(CPU, "").await;
        rig.event(json!({"kind": "drop-reply", "how": how, "path": "bulkInsert", "count": 2})).await;
        let vms = rig.made(rig.request(1, 0..2)).await;
        let sent = rig.exchanges("POST", "bulkInsert").await;
        assert!(sent.len() == 3 && sent.iter().all(|one| one["url"] == sent[0]["url"]), "{sent:?}");
        rig.event(json!({"kind": "drop-reply", "how": how, "method": "DELETE", "count": 2})).await;
        rig.delete_all(&vms).await;
        assert_eq!((rig.live("vms").await, rig.get("/emulator/vms").await.as_array().unwrap().len()), (0, 2));
    }
}

#[tokio::test]
async fn passing_errors_are_retried_and_a_refusal_is_not() {
    let rig = Rig::start(CPU, "").await;
    for status in [500, 503, 429] {
        rig.event(json!({"kind": "fail", "status": status, "path": "bulkInsert"})).await;
    }
    rig.made(rig.request(1, 0..1)).await;
    rig.event(json!({"kind": "fail", "status": 400, "path": "bulkInsert"})).await;
    assert_failed(&rig.create(rig.request(2, 1..2)).await, 0, Config, "");
    assert_eq!(rig.exchanges("POST", "bulkInsert").await.len(), 5);
}

#[tokio::test]
async fn a_create_in_doubt_is_unknown_until_it_is_followed() {
    for (fault, made) in [("fail", false), ("drop-reply", true)] {
        let mut rig = Rig::start(CPU, "").await;
        rig.be_hasty();
        rig.event(json!({"kind": fault, "path": "bulkInsert", "count": 1000})).await;
        let request = rig.request(1, 0..2);
        assert_failed(&rig.create(request.clone()).await, 0, Unknown, "");
        rig.event(json!({"kind": "release"})).await;
        let sent = rig.exchanges("POST", "bulkInsert").await.len();
        let outcome = rig.follow(&request.attempt).outcome().await;
        if made {
            assert_eq!(names_of(&granted(outcome)), names(0..2));
        } else {
            assert_failed(&outcome, 0, Unavailable, "no trace");
        }
        assert_eq!(rig.exchanges("POST", "bulkInsert").await.len(), sent);
    }
}

#[tokio::test]
async fn a_new_client_follows_a_create_to_its_own_result() {
    let mut rig = Rig::start(CPU, "stock = [{ zone = 'us-central1-a', count = 2 }]").await;
    rig.event(json!({"kind": "timing", "provision": "300ms"})).await;
    let (fits, excess) = (rig.request(1, 0..2), rig.request(2, 2..4));
    for (earlier, request) in [&fits, &excess].into_iter().enumerate() {
        rig.event(json!({"kind": "stall", "when": "after", "path": "bulkInsert"})).await;
        let pending = rig.begin(request.clone());
        rig.until("Z/operations?filter=operationType=bulkInsert", |list| {
            list["items"].get(earlier).is_some()
        })
        .await;
        pending.crash().await;
    }
    rig.be_hasty();
    assert_eq!(names_of(&granted(rig.follow(&fits.attempt).outcome().await)), names(0..2));
    assert_failed(&rig.follow(&excess.attempt).outcome().await, 0, Stockout, "");
    rig.validate().await;
}

#[tokio::test]
async fn an_outage_fails_readings_and_leaves_mutations_in_doubt() {
    let mut rig = Rig::start(CPU, "").await;
    rig.be_hasty();
    rig.client.warm().await;
    rig.event(json!({"kind": "outage", "lasts": "1h"})).await;
    assert_eq!(rig.client.list().await.unwrap_err().class, Unavailable);
    assert_eq!(rig.client.get(ZONE, "hpc-a-0").await.unwrap_err().class, Unavailable);
    assert_eq!(rig.client.sweep(1, &[]).await.unwrap_err().class, Unavailable);
    assert_eq!(rig.client.delete(ZONE, "hpc-a-0", Capacity::Spot).await.unwrap_err().class, Unknown);
    assert_failed(&rig.follow(&rig.request(1, 0..1).attempt).outcome().await, 0, Unknown, "");
    assert!(rig.client.review().await.iter().any(|finding| finding.error));
}

#[tokio::test]
async fn a_request_that_cannot_be_sent_certainly_had_no_effect() {
    let mut rig = Rig::start(CPU, "").await;
    // Bound but not listening, so the port is ours and refuses every connection.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = format!("http://{}", socket.local_addr().unwrap());

    rig.client = hasty(rig.policy.clone(), &closed);
    assert_failed(&rig.create(rig.request(1, 0..1)).await, 0, Unavailable, "access token");
    rig.be_hasty();
    rig.client.warm().await;
    rig.client = rig.client.with_policy(policy(&closed, CPU));
    assert_failed(&rig.create(rig.request(2, 0..1)).await, 0, Unavailable, "no answer");
}

#[tokio::test]
async fn an_expired_token_is_renewed_but_only_once_a_call() {
    let rig = Rig::start(CPU, "").await;
    let vms = rig.made(rig.request(1, 0..20)).await;
    rig.event(json!({"kind": "expire-tokens"})).await;
    rig.delete_all(&vms).await;
    assert_eq!(rig.exchanges("DELETE", "instances").await[0]["status"], 401);

    rig.event(json!({"kind": "fail", "status": 401, "path": "bulkInsert", "count": 1000})).await;
    assert_failed(&rig.create(rig.request(2, 0..1)).await, 0, Unavailable, "");
    assert_eq!(rig.exchanges("POST", "bulkInsert").await.len(), 3);
}

/// Google's library takes its metadata server from the environment, so the test runs itself again
/// in a process whose environment names the emulator.
#[tokio::test]
async fn default_credentials_come_from_the_metadata_server() {
    const URL: &str = "EBBTIDE_TEST_EMULATOR";
    if let Ok(url) = std::env::var(URL) {
        assert_eq!(std::env::var("GCE_METADATA_HOST").ok().as_deref(), url.strip_prefix("http://"));
        let client = Client::new(policy(&url, CPU)).unwrap();
        return client.delete(ZONE, "hpc-a-0", Capacity::OnDemand).await.unwrap();
    }
    let (rig, home) = (Rig::start(CPU, "").await, tempfile::tempdir().unwrap());
    rig.made(rig.request(1, 0..1)).await;
    rig.event(json!({"kind": "fail", "status": 401, "method": "DELETE"})).await;
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "faults::default_credentials_come_from_the_metadata_server"]).kill_on_drop(true);
    command.env_clear().env("HOME", home.path()).env(URL, &rig.url);
    command.env("GCE_METADATA_HOST", rig.url.trim_start_matches("http://"));
    let output = tokio::time::timeout(DEADLINE, command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert_eq!(rig.live("vms").await, 0);
}

#[tokio::test]
async fn a_spent_rate_quota_is_not_a_resource_quota() {
    let mut rig = Rig::start(CPU, "limits = { writes_per_minute = 1 }").await;
    rig.be_hasty();
    // The quota may refill once meanwhile.
    for index in 0..3 {
        let outcome = rig.create(rig.request(index.into(), index..index + 1)).await;
        if outcome.failure.is_some() {
            return assert_failed(&outcome, 0, Unavailable, "");
        }
    }
    panic!("the emulator never refused");
}

#[tokio::test]
async fn too_many_operations_at_once_are_waited_out() {
    let rig = Rig::start(CPU, "").await;
    let vms = rig.made(rig.request(1, 0..6)).await;
    rig.event(json!({"kind": "limits", "concurrent_operations": 2})).await;
    rig.event(json!({"kind": "timing", "delete": "200ms"})).await;
    rig.delete_all(&vms).await;
    assert!(rig.exchanges("DELETE", "instances").await.iter().any(|one| one["status"] == 403));
}

#[tokio::test]
async fn a_create_goes_ahead_of_deletes_that_wait_for_the_rate_limit() {
    let rig = Rig::start(&format!("{CPU}[cloud.calls_per_minute]\nwrites = 200"), "").await;
    for vm in rig.made(rig.request(1, 0..300)).await {
        let client = rig.client.clone();
        tokio::spawn(async move { client.delete(&vm.zone, &vm.name, vm.capacity).await });
    }
    rig.until("/emulator/resources", |live| live["vms"].as_array().unwrap().len() < 295).await;
    rig.made(rig.request(2, 300..301)).await;
    assert!(rig.exchanges("DELETE", "instances").await.len() < 100);
}

#[tokio::test]
async fn empty_pages_and_operations_that_end_or_answer_early_change_no_outcome() {
    let pool = format!("{H4D}capacity = [{{ kind = 'on-demand' }}, {{ kind = 'flex-start' }}]");
    let rig =
        Rig::start(&pool, "faults = { empty_pages = true, early_waits = true, early_inserts = true }").await;
    let mut vms = rig.made(rig.request_on(0, 1, 0..10)).await;
    let (kept, withdrawn) =
        (rig.begin(rig.request_on(1, 2, 10..11)), rig.begin(rig.request_on(1, 3, 11..12)));
    rig.until_live("vms", 12).await;
    assert_eq!(rig.client.inventory().await.unwrap().queued.len(), 2);
    withdrawn.withdraw.send(true).unwrap();
    assert_failed(&withdrawn.outcome().await, 0, ebbtide::cloud::FailureClass::Cancelled, "withdrawn");
    rig.event(json!({"kind": "grant"})).await;
    vms.extend(granted(kept.outcome().await));
    assert_eq!(rig.client.list().await.unwrap().vms.len(), 11);
    rig.delete_all(&vms).await;
    assert_eq!(rig.live("vms").await, 0);
    rig.validate().await;
}

#[tokio::test]
async fn a_burst_of_creates_keeps_within_google_s_limits_for_bulk_calls() {
    let rig = Rig::start(CPU, "limits = { bulk_operations = 10 }").await;
    let start = std::time::Instant::now();
    let burst: Vec<_> = (0..45).map(|index| rig.begin(rig.request(index.into(), index..index + 1))).collect();
    for pending in burst {
        granted(pending.outcome().await);
    }
    assert_eq!(rig.exchanges("POST", "bulkInsert").await.len(), 45);
    // At 20 a second, the last call cannot be sent sooner. A slow machine only adds to it.
    assert!(start.elapsed().as_secs() >= 2);

    // Others in the project may use up either limit.
    for (serial, limits) in [(50, json!({"bulk_operations": 0})), (51, json!({"bulk_per_second": 0}))] {
        let mut event = limits;
        event["kind"] = json!("limits");
        rig.event(event).await;
        let request = rig.request(serial, 50..51);
        let outcome =
            hasty(rig.policy.clone(), &rig.url).create(&request, tokio::sync::watch::channel(false).1).await;
        assert_failed(&outcome, 0, Unavailable, "Rate Limit Exceeded");
    }
}
