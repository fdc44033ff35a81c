//! Listings, the inventory, consoles and the review.

use ebbtide::cloud::FailureClass::Unavailable;
use ebbtide::cloud::VmStatus;
use ebbtide::gce::Found;
use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn a_listing_has_every_page_and_zone_but_only_our_compute_vms() {
    let rig = Rig::start(CPU, "limits = { page_size = 2 }").await;
    rig.insert_foreign("hpc-login", json!({"slurm_cluster_name": "hpc", "slurm_instance_role": "login"}))
        .await;
    rig.insert_foreign("hpc-a-8", json!({"slurm_cluster_name": "hpc2", "slurm_instance_role": "compute"}))
        .await;
    let mut vms = rig.made(rig.request(1, 0..5)).await;
    let mut elsewhere = rig.request(2, 5..7);
    elsewhere.attempt.zone = "europe-west4-b".into();
    vms.extend(rig.made(elsewhere).await);
    assert_eq!(rig.client.list().await.unwrap().vms, vms);
    assert_eq!(rig.client.inventory().await.unwrap().vms, vms);
    assert_eq!(rig.client.get(ZONE, "hpc-login").await, Ok(Found::Foreign));
    rig.validate().await;
}

#[tokio::test]
async fn a_failed_page_fails_the_listing() {
    let rig = Rig::start(CPU, "limits = { page_size = 2 }").await;
    rig.made(rig.request(1, 0..5)).await;
    rig.event(json!({"kind": "stall", "when": "after", "path": "aggregated", "lasts": "1s"})).await;
    let spoil_the_next = async {
        rig.until("/emulator/stalled", |stalled| stalled.get(0).is_some()).await;
        rig.event(json!({"kind": "fail", "status": 400, "path": "aggregated"})).await;
    };
    assert!(tokio::join!(rig.client.list(), spoil_the_next).0.is_err());
    assert_eq!(rig.exchanges("GET", "aggregated").await[0]["status"], 200);
}

#[tokio::test]
async fn an_unreachable_zone_is_not_an_empty_one() {
    let mut rig = Rig::start(CPU, "").await;
    rig.be_hasty();
    rig.made(rig.request(1, 0..1)).await;
    rig.event(json!({"kind": "unreachable", "zone": "us-east1-b", "lasts": "1h"})).await;
    assert_eq!(rig.client.inventory().await.unwrap().vms.len(), 1);
    rig.event(json!({"kind": "unreachable", "zone": ZONE, "lasts": "1h"})).await;
    assert_eq!(rig.client.list().await.unwrap().unreachable, [ZONE, "us-east1-b"]);
    assert_eq!(rig.client.inventory().await.unwrap_err().class, Unavailable);
}

#[tokio::test]
async fn the_inventory_has_vms_that_are_on_their_way_and_not_listed() {
    let rig = Rig::start(CPU, "faults = { listing_omits = 1.0 }").await;
    rig.event(json!({"kind": "timing", "provision": "1h"})).await;
    let _creating = rig.begin(rig.request(1, 0..3));
    rig.until_live("vms", 3).await;
    assert_eq!(rig.client.list().await.unwrap().vms, []);
    let vms = rig.client.inventory().await.unwrap().vms;
    assert_eq!(names_of(&vms), names(0..3));
    assert!(vms.iter().all(|vm| vm.status == VmStatus::Starting));

    rig.event(json!({"kind": "fail", "status": 404, "path": "instances/hpc-a-1"})).await;
    let unread = rig.client.inventory().await.unwrap().vms.remove(1);
    assert_eq!((unread.id, unread.status, unread.rung), (vms[1].id, VmStatus::Starting, None));
}

#[tokio::test]
async fn a_vm_can_be_reset_and_its_console_read_and_it_exists_when_stopped() {
    let rig = Rig::start(CPU, "").await;
    let vms = rig.made(rig.request(1, 0..1)).await;
    rig.client.reset(ZONE, "hpc-a-0").await.unwrap();
    assert_eq!(rig.exchanges("POST", "hpc-a-0/reset").await[0]["status"], 200);
    assert!(rig.client.reset(ZONE, "hpc-a-1").await.is_err());
    let line = rig.client.console(ZONE, "hpc-a-0", 1).await.unwrap();
    let whole = rig.get("Z/instances/hpc-a-0/serialPort").await;
    assert!(line.lines().count() == 1 && whole["contents"].as_str().unwrap().contains(&line), "{line}");
    rig.event(json!({"kind": "kill", "vm": "hpc-a-0"})).await;
    let stopped = rig.client.list().await.unwrap().vms.remove(0);
    assert_eq!((stopped.id, stopped.status), (vms[0].id, VmStatus::Stopped));
    rig.validate().await;
}

#[tokio::test]
async fn the_review_names_each_mismatch_with_its_numbers() {
    let rdma = format!("{H4D}rdma = true");
    let two_zones = "machine_type = 'h4d-standard-192'\nzones = ['us-central1-a', 'us-central1-b']";
    let gpus = "machine_type = 'n1-standard-8'\nzones = ['us-central1-a']\nmachine = { vcpus = 8, memory_gib = 30, gpus = 2 }";
    let quota = "quota = [{ metric = 'C2_CPUS', region = 'us-central1', limit = 800 }]";
    let cases = [
        (CPU, "template = [{ name = 't', missing = true }]", true, "does not exist"),
        (
            CPU,
            "template = [{ name = 't', visible_cores = 2 }]",
            true,
            "visibleCoreCount 2, but the pool's nodes have 4",
        ),
        (&rdma, "", true, "no IRDMA or MRDMA"),
        (two_zones, "template = [{ name = 't', rdma_zone = 'us-central1-a' }]", true, "one zone"),
        (gpus, "", true, "has 1 GPUs, but the pool's nodes have 2"),
        (CPU, quota, false, "pool needs 256 nodes, quota allows 100"),
    ];
    for (pool, cloud_file, error, words) in cases {
        let rig = Rig::start(pool, cloud_file).await;
        if pool == gpus {
            let attached = json!([{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 1}]);
            rig.edit_template(json!({"guestAccelerators": attached})).await;
        }
        let findings = rig.client.review().await;
        let fits = matches!(&findings[..], [one] if one.error == error && one.pool == "a" && one.cause.contains(words));
        assert!(fits, "{words}: {findings:?}");
    }
    let rig = Rig::start(CPU, &quota.replace("800", "2048")).await;
    assert_eq!(rig.client.review().await, []);
    rig.validate().await;
}

#[tokio::test]
async fn the_review_says_when_it_cannot_see_the_quota_that_counts() {
    let rig = Rig::start(H4D, "quota = [{ metric = 'CPUS', region = 'us-central1', limit = 24 }]").await;
    let findings = rig.client.review().await;
    let said = "cannot tell whether quota allows 256 nodes, as this API does not show CPUS_PER_VM_FAMILY in us-central1";
    assert!(matches!(&findings[..], [one] if !one.error && one.cause == said), "{findings:?}");
}
