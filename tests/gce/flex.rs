//! Flex-start by both routes: a waiting insert for one VM, and a group's resize request for several.

use ebbtide::cloud::FailureClass::{Cancelled, NameTaken, Timeout, Unavailable};
use ebbtide::gce::Create;
use ebbtide::machines::Capacity;
use ebbtide::time::{Span, Time};
use serde_json::json;

use crate::harness::*;

async fn start(pool: &str, cloud_file: &str) -> Rig {
    Rig::start(&format!("{H4D}capacity = [{{ kind = 'flex-start' }}]\n{pool}"), cloud_file).await
}

async fn until_queued(rig: &Rig, count: u32) {
    rig.until_live(if count == 1 { "vms" } else { "requests" }, 1).await;
}

async fn grant(rig: &Rig, request: Create) -> Vec<ebbtide::gce::Vm> {
    rig.event(json!({"kind": "timing", "flex_wait": "0s"})).await;
    rig.made(request).await
}

async fn assert_swept_clean(rig: &Rig) {
    assert_eq!(rig.client.sweep(100, &[]).await, Ok(true));
    for sort in ["vms", "requests", "groups", "templates", "policies"] {
        assert_eq!(rig.live(sort).await, 0, "{sort}");
    }
}

#[tokio::test]
async fn a_grant_gives_vms_that_expire_and_leave_nothing_behind() {
    for count in [1, 12] {
        let cloud = "template = [{ name = 't', rdma_zone = 'us-central1-a' }]";
        let rig = start("rdma = true\nplacement = { max_distance = 2 }", cloud).await;
        let pending = rig.begin(rig.request(7, 0..count));
        until_queued(&rig, count).await;
        rig.event(json!({"kind": "grant"})).await;
        let vms = granted(pending.outcome().await);
        assert_eq!(names_of(&vms), names(0..count));
        for vm in &vms {
            assert_eq!((vm.capacity, vm.rung, vm.placement), (Capacity::FlexStart, Some(0), Some(7)));
            let left = vm.expires_at.unwrap() - Time::now();
            assert!(left > Span::from_mins(55) && left <= Span::from_hours(1), "{left}");
        }
        assert_eq!(rig.get("Z/instances/hpc-a-0").await["networkInterfaces"][1]["nicType"], "IRDMA");
        rig.client.sweep(100, &[]).await.unwrap();
        assert_eq!(rig.live("vms").await, vms.len());
        rig.delete_all(&vms).await;
        assert_swept_clean(&rig).await;
        rig.validate().await;
    }
}

#[tokio::test]
async fn a_withdrawn_request_leaves_nothing_behind() {
    for count in [1, 3] {
        let rig = start("", "").await;
        let pending = rig.begin(rig.request(1, 0..count));
        until_queued(&rig, count).await;
        pending.withdraw.send(true).unwrap();
        assert_failed(&pending.outcome().await, 0, Cancelled, "withdrawn");
        assert_eq!((rig.live("vms").await, rig.live("requests").await), (0, 0));
        assert_swept_clean(&rig).await;
        rig.validate().await;
    }
}

#[tokio::test]
async fn a_request_withdrawn_before_it_is_sent_is_never_sent() {
    let rig = start("", "").await;
    let outcome = rig.client.create(&rig.request(1, 0..2), tokio::sync::watch::channel(true).1).await;
    assert_failed(&outcome, 0, Cancelled, "");
    assert!(rig.exchanges("POST", "").await.is_empty());
}

#[tokio::test]
async fn a_grant_that_races_the_withdrawal_is_reported() {
    let rig = start("", "faults = { grant_races_cancel = 1.0 }").await;
    let pending = rig.begin(rig.request(1, 0..3));
    until_queued(&rig, 3).await;
    pending.withdraw.send(true).unwrap();
    assert_eq!(names_of(&granted(pending.outcome().await)), names(0..3));
}

#[tokio::test]
async fn an_outage_does_not_end_the_wait() {
    for count in [1, 3] {
        let mut rig = start("", "").await;
        rig.be_hasty();
        let pending = rig.begin(rig.request(1, 0..count));
        until_queued(&rig, count).await;
        rig.event(json!({"kind": "fail", "path": "/compute/", "count": 1000})).await;
        // Several times what one call's retries take.
        let failed = |call: &&serde_json::Value| call["status"] == 503;
        rig.until("/emulator/calls", |calls| calls.as_array().unwrap().iter().filter(failed).count() > 10)
            .await;
        rig.event(json!({"kind": "release"})).await;
        rig.event(json!({"kind": "grant"})).await;
        assert_eq!(names_of(&granted(pending.outcome().await)), names(0..count));
    }
}

#[tokio::test]
async fn a_service_with_no_record_finds_a_queued_request_and_follows_it() {
    for (count, withdraw) in [(1, false), (1, true), (3, false), (3, true)] {
        let mut rig = start("", "faults = { listing_omits = 1.0 }").await;
        let mut attempt = rig.request((1 << 53) - 1, 0..count).attempt;
        let pending = rig.begin(rig.request(attempt.serial, 0..count));
        until_queued(&rig, count).await;
        pending.crash().await;
        rig.be_hasty();
        let queued = rig.client.inventory().await.unwrap().queued;
        attempt.sent_at = queued[0].sent_at;
        assert_eq!(queued, [attempt]);
        let pending = rig.follow(&queued[0]);
        if withdraw {
            pending.withdraw.send(true).unwrap();
            assert_failed(&pending.outcome().await, 0, Cancelled, "");
        } else {
            rig.event(json!({"kind": "grant"})).await;
            assert_eq!(names_of(&granted(pending.outcome().await)), names(0..count));
        }
        let after = rig.client.inventory().await.unwrap();
        assert_eq!((after.vms.len(), after.queued), (if withdraw { 0 } else { count as usize }, vec![]));
    }
}

#[tokio::test]
async fn a_request_that_was_never_sent_has_no_trace() {
    let rig = start("", "").await;
    for count in [1, 3] {
        assert_failed(
            &rig.follow(&rig.request(1, 0..count).attempt).outcome().await,
            0,
            Unavailable,
            "no trace",
        );
    }
    assert!(rig.exchanges("POST", "").await.is_empty());
}

#[tokio::test]
#[ignore = "takes 90 s, the shortest wait that Google allows"]
async fn a_wait_that_runs_out_is_a_timeout() {
    let rig = start("", "").await;
    let request = Create { queue_for: Some(Span::from_secs(90)), ..rig.request(1, 0..1) };
    assert_failed(&rig.client.create(&request, tokio::sync::watch::channel(false).1).await, 0, Timeout, "");
}

#[tokio::test]
async fn a_foreign_vm_s_name_is_reported_and_the_vm_left_alone() {
    let rig = start("", "").await;
    rig.event(json!({"kind": "timing", "flex_wait": "0s"})).await;
    rig.insert_foreign("hpc-a-0", json!({"slurm_cluster_name": "other"})).await;
    for count in [1, 3] {
        assert_failed(&rig.create(rig.request(count.into(), 0..count)).await, 0, NameTaken, "hpc-a-0");
    }
    assert_eq!(rig.live("vms").await, 1);
}

#[tokio::test]
async fn groups_share_a_template_until_the_pool_s_is_replaced() {
    let rig = start("", "").await;
    grant(&rig, rig.request(1, 0..2)).await;
    grant(&rig, rig.request(2, 2..4)).await;
    assert_eq!(rig.live("templates").await, 1);
    rig.edit_template(json!({"labels": {"image": "new"}})).await;
    grant(&rig, rig.request(3, 4..6)).await;
    assert_eq!(rig.get("Z/instances/hpc-a-4").await["labels"]["image"], "new");
}

#[tokio::test]
async fn one_placement_serial_serves_both_routes() {
    let rig = start("placement = { scope = 'pool' }", "").await;
    let mut vms = Vec::new();
    for (serial, nodes) in [(1, 0..1), (2, 1..3), (3, 3..4), (4, 4..6)] {
        vms.extend(grant(&rig, Create { placement: Some(1), ..rig.request(serial, nodes) }).await);
    }
    assert_eq!(rig.live("policies").await, 2);
    rig.delete_all(&vms).await;
    assert_swept_clean(&rig).await;
}

#[tokio::test]
async fn a_sweep_cancels_an_abandoned_request_unless_it_is_kept_or_granted() {
    for faults in ["", "faults = { grant_races_cancel = 1.0 }"] {
        let rig = start("", faults).await;
        let pending = rig.begin(rig.request(5, 0..2));
        until_queued(&rig, 2).await;
        pending.crash().await;
        assert_eq!((rig.client.sweep(5, &[]).await, rig.client.sweep(6, &[5]).await), (Ok(true), Ok(true)));
        assert_eq!((rig.live("requests").await, rig.live("templates").await), (1, 1));
        if faults.is_empty() {
            assert_swept_clean(&rig).await;
        } else {
            assert_eq!(rig.client.sweep(6, &[]).await, Ok(true));
            assert_eq!((rig.live("groups").await, rig.live("vms").await), (1, 2));
        }
    }
}

#[tokio::test]
async fn a_sweep_spares_a_template_whose_group_is_about_to_be_made() {
    let rig = start("", "").await;
    rig.event(json!({"kind": "stall", "when": "before", "method": "POST", "path": "instanceGroupManagers"}))
        .await;
    let _pending = rig.begin(rig.request(5, 0..2));
    rig.until("/emulator/stalled", |stalled| stalled.get(0).is_some()).await;
    assert_eq!(rig.client.sweep(5, &[]).await, Ok(false));
    rig.event(json!({"kind": "release"})).await;
    until_queued(&rig, 2).await;
}

#[tokio::test]
async fn a_group_of_a_series_that_takes_no_workload_policy_gets_none() {
    let pool = "machine_type = 'g2-standard-4'\nzones = ['us-central1-a']\nplacement = 'compact'\n\
                capacity = [{ kind = 'flex-start' }, { kind = 'on-demand' }]";
    let rig = Rig::start(pool, "").await;
    assert_eq!(grant(&rig, rig.request(1, 0..2)).await[0].placement, None);
    assert_eq!(rig.live("policies").await, 0);
}

#[tokio::test]
async fn vms_that_come_and_go_while_the_request_is_accepted_are_no_grant() {
    let rig = start("", "").await;
    let pending = rig.begin(rig.request(1, 0..3));
    until_queued(&rig, 3).await;
    rig.event(json!({"kind": "false-start", "count": 2, "lasts": "300ms"})).await;
    rig.event(json!({"kind": "grant"})).await;
    let vms = granted(pending.outcome().await);
    let all = rig.get("/emulator/vms").await;
    let lasting = all.as_array().unwrap().iter().skip(2).map(|vm| vm["id"].as_str().unwrap().to_owned());
    assert!(vms.iter().map(|vm| vm.id.to_string()).eq(lasting), "{all}");
    rig.validate().await;
}
