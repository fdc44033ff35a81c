//! Reservations that any matching VM consumes.

use ebbtide::cloud::FailureClass::{Config, ReservationFull};
use ebbtide::gce::Create;
use ebbtide::machines::Capacity;
use serde_json::json;

use crate::harness::*;

const NAMED: &str = "capacity = [{ kind = 'reservation', name = 'r' }]";

/// Reservation `r` has two slots.
async fn start(capacity: &str, reservation: &str) -> Rig {
    let usual =
        "name = 'r'\nzone = 'us-central1-a'\nmachine_type = 'c2-standard-8'\ncount = 2\nspecific = false";
    Rig::start(&format!("{CPU}{capacity}"), &format!("[[reservation]]\n{usual}\n{reservation}")).await
}

#[tokio::test]
async fn it_is_consumed_without_its_name_and_nothing_is_bought_when_it_is_full() {
    let rig = start(NAMED, "").await;
    assert_failed(&rig.create(rig.request(1, 0..3)).await, 0, ReservationFull, "had room for 2");
    let outcome = rig.create(Create { min_count: 1, ..rig.request(2, 0..3) }).await;
    assert_failed(&outcome, 2, ReservationFull, "had room for 2");
    assert!(
        outcome
            .vms
            .iter()
            .all(|vm| (vm.capacity, vm.reservation.as_deref()) == (Capacity::Reservation, Some("r")))
    );
    assert_failed(&rig.create(rig.request(3, 2..3)).await, 0, ReservationFull, "had room for 0");
    let sent = rig.exchanges("POST", "bulkInsert").await;
    assert_eq!((sent.len(), rig.live("vms").await), (1, 2));
    let affinity = &sent[0]["request"]["instanceProperties"]["reservationAffinity"];
    assert_eq!(*affinity, json!({"consumeReservationType": "ANY_RESERVATION"}));
    assert_eq!(rig.client.review().await, []);
    rig.validate().await;
}

#[tokio::test]
async fn a_vm_whose_slot_another_took_first_is_reported_as_on_demand() {
    let rig = start(NAMED, "").await;
    rig.event(json!({"kind": "stall", "when": "before", "path": "bulkInsert"})).await;
    let request = rig.request(1, 0..2);
    let pending = rig.begin(request.clone());
    rig.until("/emulator/stalled", |stalled| stalled.get(0).is_some()).await;
    rig.insert_foreign("other", json!({})).await;
    rig.event(json!({"kind": "release"})).await;
    for outcome in [pending.outcome().await, rig.follow(&request.attempt).outcome().await] {
        assert_failed(&outcome, 2, ReservationFull, "made 1 of the VMs on demand");
        assert_eq!(
            [outcome.vms[0].capacity, outcome.vms[1].capacity],
            [Capacity::Reservation, Capacity::OnDemand]
        );
    }
    assert_eq!(rig.client.list().await.unwrap().vms[1].capacity, Capacity::OnDemand);
}

#[tokio::test]
async fn vms_that_do_not_match_it_are_a_mistake_and_not_a_full_reservation() {
    let rig = start(&NAMED.replace("'r'", "'r', machine_type = 'c2-standard-16'"), "").await;
    assert_failed(&rig.create(rig.request(1, 0..1)).await, 0, Config, "holds c2-standard-8");
    assert_eq!(rig.live("vms").await, 0);

    let rig = start(NAMED, "min_cpu_platform = 'Intel Cascade Lake'").await;
    assert!(rig.client.review().await[0].cause.contains("template t do not match reservation r"));
    assert_failed(
        &rig.create(rig.request(1, 0..1)).await,
        1,
        Config,
        "has room, but Google made the VMs on demand",
    );
    rig.edit_template(json!({"minCpuPlatform": "Intel Cascade Lake"})).await;
    rig.made(rig.request(2, 1..2)).await;
    rig.validate().await;
}

#[tokio::test]
async fn one_that_the_policy_would_leave_empty_is_pointed_out() {
    let rig = start("", "").await;
    let empty = async || {
        let findings = rig.client.review().await;
        assert!(findings.iter().all(|finding| !finding.error && finding.cure.contains(r#"name = "r""#)));
        findings.into_iter().map(|finding| finding.cause).collect::<String>()
    };
    rig.made(rig.request(1, 0..1)).await;
    assert!(empty().await.contains("reservation r in us-central1-a is paid for and would hold 2 "));
    // The cluster's own VM would not come back into it, and another's stays.
    rig.insert_foreign("hpc-a-5", json!({"slurm_cluster_name": "hpc", "slurm_instance_role": "compute"}))
        .await;
    rig.insert_foreign("other", json!({})).await;
    assert!(empty().await.contains("would hold 1 "));
    rig.event(json!({"kind": "reservation", "name": "r", "count": 1})).await;
    assert_eq!(empty().await, "");
    rig.validate().await;
}

#[tokio::test]
async fn one_that_no_vm_of_the_policy_matches_is_not_pointed_out() {
    let other_type = "capacity = [{ kind = 'on-demand', machine_type = 'c2-standard-16' }]";
    for (capacity, reservation) in [(other_type, ""), ("", "min_cpu_platform = 'Intel Cascade Lake'")] {
        assert_eq!(start(capacity, reservation).await.client.review().await, []);
    }
}
