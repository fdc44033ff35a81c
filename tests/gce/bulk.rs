//! On-demand and Spot VMs, their shortages, and their deletion.

use ebbtide::cloud::FailureClass::{Config, NameTaken, Quota, Stockout, Unavailable};
use ebbtide::cloud::VmStatus;
use ebbtide::gce::{Create, Found};
use ebbtide::machines::Capacity;
use serde_json::json;

use crate::harness::*;

const STOCK_OF_3: &str = "stock = [{ zone = 'us-central1-a', count = 3 }]\n";

#[tokio::test]
async fn vms_keep_the_template_and_gain_our_labels() {
    let rig = Rig::start(&format!("{CPU}labels = {{ team = 'cfd' }}"), "").await;
    let items = json!([{"key": "startup-script", "value": "true"}]);
    rig.edit_template(json!({"labels": {"team": "old", "site": "x"}, "metadata": {"items": items}})).await;
    let vms = rig.made(rig.request(1, 0..3)).await;
    let vm = &vms[0];
    assert_eq!((vm.status, vm.capacity, vm.rung), (VmStatus::Running, Capacity::OnDemand, Some(0)));
    assert!(
        vm.machine_type == "c2-standard-8" && vm.started_at.is_some() && vm.expires_at.is_none(),
        "{vm:?}"
    );
    let raw = rig.get("Z/instances/hpc-a-0").await;
    let labels = json!({
        "team": "cfd", "site": "x", "slurm_cluster_name": "hpc", "slurm_instance_role": "compute",
        "slurm_nodeset": "a", "ebbtide_capacity": "on-demand", "ebbtide_rung": "0", "ebbtide_template": "t",
        "ebbtide_attempt": "1",
    });
    assert_eq!((&raw["labels"], &raw["metadata"]["items"][0]), (&labels, &items[0]));
    assert_eq!(raw["metadata"]["items"][1]["key"], "ebbtide-agent");
    assert_eq!(rig.client.list().await.unwrap().vms, vms);
    assert_eq!(rig.client.get(ZONE, "hpc-a-0").await, Ok(Found::Ours(vm.clone())));

    rig.delete_all(&vms).await;
    assert_eq!(rig.live("vms").await, 0);
    assert_eq!(rig.client.get(ZONE, "hpc-a-0").await, Ok(Found::Absent));
    rig.delete_all(&vms).await;
    rig.validate().await;
}

#[tokio::test]
async fn a_warm_client_sends_the_create_first() {
    let rig = Rig::start(CPU, "").await;
    rig.client.warm().await;
    let before = rig.get("/emulator/calls").await.as_array().unwrap().len();
    rig.made(rig.request(1, 0..1)).await;
    let first = &rig.get("/emulator/calls").await[before];
    assert!(first["path"].as_str().unwrap().contains("bulkInsert"), "{first}");
}

#[tokio::test]
async fn each_rung_overrides_how_the_template_buys() {
    let rungs = "capacity = [{ kind = 'spot' }, { kind = 'on-demand', machine_type = 'c2-standard-16' }]";
    let open = "reservation = [{ name = 'r', zone = 'us-central1-a', machine_type = 'c2-standard-16', count = 2, specific = false }]";
    let rig = Rig::start(&format!("{CPU}{rungs}"), open).await;
    let scheduling = json!({
        "provisioningModel": "SPOT", "preemptible": true, "instanceTerminationAction": "STOP",
        "maxRunDuration": {"seconds": "3600"}, "automaticRestart": false, "onHostMaintenance": "TERMINATE",
    });
    rig.edit_template(json!({"scheduling": scheduling})).await;
    rig.made(rig.request_on(0, 1, 0..1)).await;
    let plain = rig.made(rig.request_on(1, 2, 1..2)).await.remove(0);
    assert_eq!(
        (plain.machine_type.as_str(), plain.expires_at, plain.reservation),
        ("c2-standard-16", None, None)
    );
    let billed = rig.get("/emulator/vms").await;
    assert_eq!((&billed[0]["capacity"], &billed[1]["capacity"]), (&json!("spot"), &json!("on-demand")));
    rig.event(json!({"kind": "timing", "preemption_notice": "0s"})).await;
    rig.event(json!({"kind": "preempt", "vm": "hpc-a-0"})).await;
    rig.until_live("vms", 1).await;
    rig.validate().await;
}

#[tokio::test]
async fn spot_is_bought_from_a_template_that_says_it_is_not_preemptible() {
    let rig = Rig::start(&format!("{CPU}capacity = [{{ kind = 'spot' }}]"), "").await;
    rig.edit_template(json!({"scheduling": {"provisioningModel": "STANDARD", "preemptible": false}})).await;
    assert_eq!(rig.made(rig.request(1, 0..1)).await[0].capacity, ebbtide::machines::Capacity::Spot);
    rig.validate().await;
}

#[tokio::test]
async fn shortages_are_told_apart_however_they_arrive() {
    let quota = "quota = [{ metric = 'C2_CPUS', region = 'us-central1', limit = 28 }]\n";
    for (shortage, class, words) in [(STOCK_OF_3, Stockout, ZONE), (quota, Quota, "C2_CPUS")] {
        for faults in ["", "faults = { immediate_errors = 1.0 }", "faults = { doomed_listed = 1.0 }"] {
            let rig = Rig::start(CPU, &format!("{shortage}{faults}")).await;
            assert_failed(&rig.create(rig.request(1, 0..12)).await, 0, class, words);
            assert_eq!(rig.live("vms").await, 0);
            let partial = rig.create(Create { min_count: 1, ..rig.request(2, 0..12) }).await;
            assert_failed(&partial, 3, class, words);
        }
    }
}

#[tokio::test]
async fn a_missed_minimum_with_no_cause_is_a_stockout() {
    let rig = Rig::start(CPU, &format!("{STOCK_OF_3}faults = {{ cause_missing = 1.0 }}")).await;
    assert_failed(&rig.create(rig.request(1, 0..4)).await, 0, Stockout, "");
    rig.validate().await;
}

#[tokio::test]
async fn a_large_stockout_does_not_look_up_every_name() {
    let rig = Rig::start(CPU, STOCK_OF_3).await;
    assert_failed(&rig.create(rig.request(1, 0..200)).await, 0, Stockout, "");
    assert!(rig.exchanges("GET", "/instances/").await.len() <= 3);
}

#[tokio::test]
async fn a_create_does_not_read_the_rest_of_its_pool() {
    let rig = Rig::start(CPU, "limits = { page_size = 10 }").await;
    rig.made(rig.request(1, 0..50)).await;
    let count = async || rig.get("/emulator/calls").await.as_array().unwrap().len();
    let before = count().await;
    assert_eq!(rig.made(rig.request(2, 50..60)).await.len(), 10);
    let calls = rig.get("/emulator/calls").await;
    let reads = calls.as_array().unwrap()[before..].iter().filter(|call| call["method"] == "GET");
    assert_eq!(reads.count(), 1, "{calls}");
}

#[tokio::test]
async fn a_lagging_listing_hides_no_vm_and_no_address() {
    let faults =
        "faults = { listing_omits = 0.1, listing_omits_address = 0.1 }\nlimits = { page_size = 100 }";
    let rig = Rig::start(CPU, faults).await;
    rig.made(rig.request(1, 0..500)).await;
    assert!(rig.client.list().await.unwrap().vms.len() < 500);
    assert!(rig.exchanges("GET", "/instances/").await.len() < 200);
    let inventory = rig.client.inventory().await.unwrap();
    assert_eq!(inventory.vms.iter().filter(|vm| vm.address.is_some()).count(), 500);
}

#[tokio::test]
async fn a_name_in_use_is_taken_only_if_the_vm_is_foreign() {
    let rig = Rig::start(CPU, "").await;
    rig.insert_foreign("hpc-a-9", json!({"slurm_cluster_name": "other"})).await;
    let outcome = rig.create(rig.request(1, 8..10)).await;
    assert_failed(&outcome, 0, NameTaken, "hpc-a-9");
    assert_eq!(outcome.taken, ["hpc-a-9"]);

    let ours = rig.made(rig.request(2, 0..2)).await;
    assert_eq!(rig.made(rig.request(3, 0..2)).await, ours);
    assert_failed(&rig.create(rig.request(4, 0..3)).await, 2, Unavailable, "already exists");
}

#[tokio::test]
async fn a_template_of_another_shape_is_refused_until_it_is_mended() {
    let rig = Rig::start(CPU, "template = [{ name = 't', threads_per_core = 1 }]").await;
    assert_failed(
        &rig.create(rig.request(1, 0..1)).await,
        0,
        Config,
        "threadsPerCore 1, but the pool's nodes have 2",
    );
    assert!(rig.exchanges("POST", "bulkInsert").await.is_empty());
    rig.edit_template(json!({"advancedMachineFeatures": {}})).await;
    rig.made(rig.request(2, 0..1)).await;
}

#[tokio::test]
async fn the_pool_s_cpu_settings_override_the_template() {
    let pool = format!("{CPU}threads_per_core = 1\nvisible_cores = 2");
    let rig = Rig::start(&pool, "template = [{ name = 't', threads_per_core = 2, visible_cores = 4 }]").await;
    rig.made(rig.request(1, 0..1)).await;
    let features = rig.get("Z/instances/hpc-a-0").await["advancedMachineFeatures"].take();
    assert_eq!(features, json!({"threadsPerCore": 1, "visibleCoreCount": 2}));
}

#[tokio::test]
async fn mistakes_in_the_project_are_configuration_errors() {
    for (template, words) in [("missing = true", "instanceTemplates/t"), ("rdma_zone = 'us-central1-b'", "")]
    {
        let rig = Rig::start(H4D, &format!("template = [{{ name = 't', {template} }}]")).await;
        assert_failed(&rig.create(rig.request(1, 0..2)).await, 0, Config, words);
    }
    let rig = Rig::start(CPU, "").await;
    assert_failed(&rig.create(rig.request(1, 0..5001)).await, 0, Config, "5000");
}

#[tokio::test]
async fn creates_share_a_placement_policy_which_goes_after_its_vms() {
    let rig = Rig::start(&format!("{CPU}placement = {{ scope = 'pool', max_distance = 1 }}"), "").await;
    let placed = |serial, nodes| Create { placement: Some(36), ..rig.request(serial, nodes) };
    let (first, second) = tokio::join!(rig.made(placed(36, 0..2)), rig.made(placed(37, 2..4)));
    let vms = [first, second].concat();
    assert!(vms.iter().all(|vm| vm.placement == Some(36) && vm.block.is_some() && vm.block == vms[0].block));
    let policy =
        rig.get("/compute/beta/projects/lab/regions/us-central1/resourcePolicies/hpc-a-place-10").await;
    assert_eq!(policy["groupPlacementPolicy"]["maxDistance"], 1);
    let lookalike = json!({"name": "hpc-a-place-1", "groupPlacementPolicy": {"collocation": "COLLOCATED"}});
    rig.insert("regions/us-central1/resourcePolicies", lookalike).await;

    assert_eq!(rig.client.sweep(100, &[]).await, Ok(false));
    rig.delete_all(&vms).await;
    assert_eq!((rig.client.sweep(100, &[36]).await, rig.client.sweep(36, &[]).await), (Ok(true), Ok(true)));
    assert_eq!(rig.live("policies").await, 2);
    assert_eq!(rig.client.sweep(37, &[]).await, Ok(true));
    assert_eq!(rig.get("/emulator/resources").await["policies"], json!(["hpc-a-place-1"]));
    rig.validate().await;
}

#[tokio::test]
async fn vms_do_not_join_a_placement_policy_whose_distance_has_been_edited() {
    let rig = Rig::start(&format!("{CPU}placement = {{ scope = 'pool', max_distance = 2 }}"), "").await;
    let mut vms = rig.made(Create { placement: Some(1), ..rig.request(1, 0..1) }).await;
    for (serial, nodes) in [(2, 1..2), (3, 2..3)] {
        let mut request = Create { placement: Some(1), ..rig.request(serial, nodes) };
        request.pool.placement = Some(ebbtide::policy::Placement { per_pool: true, max_distance: None });
        vms.extend(rig.made(request).await);
    }
    assert_eq!((vms.len(), rig.live("policies").await), (3, 2));
    rig.delete_all(&vms).await;
    assert_eq!((rig.client.sweep(100, &[]).await, rig.live("policies").await), (Ok(true), 0));
    rig.validate().await;
}

#[tokio::test]
async fn many_deletes_share_their_polling() {
    let rig = Rig::start(CPU, "").await;
    let vms = rig.made(rig.request(1, 0..1000)).await;
    let waits = rig.exchanges("POST", "/wait").await.len();
    rig.delete_all(&vms).await;
    assert_eq!(rig.live("vms").await, 0);
    assert_eq!(rig.exchanges("POST", "/wait").await.len(), waits);
    let polls = rig.exchanges("GET", "/operations").await.len();
    assert!(polls < 500, "{polls}");
}

#[tokio::test]
async fn a_vm_that_is_still_being_created_is_deleted_once_it_can_be() {
    let rig = Rig::start(CPU, "faults = { busy_deletes = 1.0 }").await;
    rig.event(json!({"kind": "timing", "provision": "2s"})).await;
    let _creating = rig.begin(rig.request(1, 0..1));
    rig.until_live("vms", 1).await;
    rig.client.delete(ZONE, "hpc-a-0", Capacity::OnDemand).await.unwrap();
    assert_eq!(rig.live("vms").await, 0);
    assert_eq!(rig.exchanges("DELETE", "hpc-a-0").await[0]["status"], 400);
}

#[tokio::test]
async fn attached_gpus_are_asked_for_and_only_what_cannot_migrate_is_stopped() {
    let t4 = "gpus = { model = 'nvidia-tesla-t4', count = 2 }";
    let attached = json!([{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}]);
    for (machine_type, keys, gpus, on_maintenance) in [
        ("n1-standard-8", t4, attached, "TERMINATE"),
        ("n1-standard-8", "", json!(null), "MIGRATE"),
        ("h3-standard-88", "", json!(null), "MIGRATE"),
        ("c3-standard-192-metal", "", json!(null), "TERMINATE"),
        ("ct6e-standard-4t", "", json!(null), "TERMINATE"),
    ] {
        let rig = Rig::start(&format!("{}{keys}", CPU.replace("c2-standard-8", machine_type)), "").await;
        rig.made(rig.request(1, 0..1)).await;
        let vm = rig.get("Z/instances/hpc-a-0").await;
        let found = (&vm["guestAccelerators"], &vm["scheduling"]["onHostMaintenance"]);
        assert_eq!(found, (&gpus, &json!(on_maintenance)), "{machine_type}");
        assert!(rig.client.review().await.iter().all(|finding| !finding.error), "{machine_type}");
        rig.validate().await;
    }
}

#[tokio::test]
async fn google_refuses_the_placements_that_check_does() {
    for (machine_type, kind, max_distance, words) in [
        ("n2-standard-8", "on-demand", Some(3), "maximum distance"),
        ("a3-highgpu-8g", "spot", Some(1), "maximum distance"),
        ("a3-ultragpu-8g", "spot", Some(3), "maximum distance"),
        ("e2-standard-8", "on-demand", None, "compact placement"),
    ] {
        let pool =
            format!("{}capacity = [{{ kind = '{kind}' }}]", CPU.replace("c2-standard-8", machine_type));
        let rig = Rig::start(&pool, "").await;
        let mut request = Create { placement: Some(1), ..rig.request(1, 0..2) };
        request.pool.placement = Some(ebbtide::policy::Placement { per_pool: false, max_distance });
        assert_failed(&rig.create(request).await, 0, Config, words);
    }
}
