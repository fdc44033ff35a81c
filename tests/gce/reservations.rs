//! Reading and consuming reservations of every sort.

use ebbtide::cloud::FailureClass::{Config, ReservationFull, ReservationMissing};
use ebbtide::cloud::ReservationState::{self, Inactive, Missing, Ready, Unknown};
use ebbtide::machines::Capacity;
use serde_json::{Value, json};

use crate::harness::*;

/// A placed pool on one reservation rung, and reservation `r` of four VMs.
async fn start(rung: &str, reservation: &str) -> Rig {
    let pool = format!("{H4D}placement = 'compact'\ncapacity = [{{ kind = 'reservation', {rung} }}]");
    let usual = "name = 'r'\nzone = 'us-central1-a'\nmachine_type = 'h4d-standard-192'\ncount = 4";
    Rig::start(&pool, &format!("[[reservation]]\n{usual}\n{reservation}")).await
}

async fn state(rig: &Rig) -> ReservationState {
    rig.client.reservation(rig.policy.pools[0].rungs[0].reservation.as_ref().unwrap(), ZONE).await.unwrap()
}

async fn sent(rig: &Rig) -> Value {
    rig.exchanges("POST", "bulkInsert").await[0]["request"]["instanceProperties"].take()
}

#[tokio::test]
async fn a_plain_reservation_fills_up_and_takes_no_placement() {
    let rig = start("name = 'r'", "").await;
    let vm = rig.made(rig.request(1, 0..3)).await.remove(0);
    assert_eq!(
        (vm.capacity, vm.reservation.as_deref(), vm.placement),
        (Capacity::Reservation, Some("r"), None)
    );
    assert_eq!(state(&rig).await, Ready { total: 4, free: 1, ends_at: None });
    assert_failed(&rig.create(rig.request(2, 3..5)).await, 0, ReservationFull, "");
    rig.event(json!({"kind": "faults", "immediate_errors": 1.0})).await;
    assert_failed(&rig.create(rig.request(3, 3..5)).await, 0, ReservationFull, "");
    assert_eq!(rig.live("policies").await, 0);
    rig.validate().await;
}

#[tokio::test]
async fn a_shared_reservation_is_read_and_named_in_its_owner_s_project() {
    let rig = start("name = 'projects/owner/reservations/r'", "project = 'owner'").await;
    assert_eq!(rig.made(rig.request(1, 0..1)).await[0].reservation.as_deref(), Some("r"));
    assert_eq!(rig.exchanges("GET", "projects/owner/zones/us-central1-a/reservations/r").await.len(), 1);
    assert_eq!(sent(&rig).await["reservationAffinity"]["values"], json!(["projects/owner/reservations/r"]));
}

#[tokio::test]
async fn an_unreadable_reservation_is_unknown_and_still_used() {
    let rig = start("name = 'r'", "readable = false").await;
    assert_eq!(state(&rig).await, Unknown);
    rig.made(rig.request(1, 0..2)).await;
    let findings = rig.client.review().await;
    assert!(matches!(&findings[..], [finding] if !finding.error), "{findings:?}");
}

#[tokio::test]
async fn a_misspelt_reservation_is_missing() {
    for rung in ["name = 'typo'", "name = 'typo', future = true"] {
        let rig = start(rung, "").await;
        assert_eq!(state(&rig).await, Missing);
        assert_failed(&rig.create(rig.request(1, 0..1)).await, 0, ReservationMissing, "typo");
        let findings = rig.client.review().await;
        assert!(findings[0].error && findings[0].cause.contains("no reservation typo"), "{findings:?}");
    }
}

#[tokio::test]
async fn a_reservation_of_another_machine_is_a_mistake_and_not_full() {
    let rig = start("name = 'r', machine_type = 'h4d-highmem-192'", "").await;
    assert_failed(&rig.create(rig.request(1, 0..1)).await, 0, Config, "");
    assert!(
        rig.client.review().await[0]
            .cause
            .contains("holds h4d-standard-192, but the pool asks for h4d-highmem-192")
    );
}

#[tokio::test]
async fn a_dense_reservation_binds_its_vms_and_takes_our_placement() {
    let blocks = "dense = true\nblocks = [{ name = 'b', sub_blocks = ['s', 'u'] }, { name = 'c', sub_blocks = ['v', 'w'] }]";
    for (rung, total) in [("name = 'r', block = 'b'", 2), ("name = 'r', block = 'b', sub_block = 's'", 1)] {
        let rig = start(rung, blocks).await;
        assert_eq!(rig.made(rig.request(1, 0..total)).await[0].placement, Some(1));
        assert_eq!(sent(&rig).await["scheduling"]["provisioningModel"], "RESERVATION_BOUND");
        assert_eq!(state(&rig).await, Ready { total, free: 0, ends_at: None });
        assert_failed(&rig.create(rig.request(2, 5..6)).await, 0, ReservationFull, "");
        rig.validate().await;
    }
}

#[tokio::test]
async fn a_reservation_s_own_placement_replaces_ours() {
    let rig = start("name = 'r'", "placement = 'theirs'").await;
    assert_eq!(rig.made(rig.request(1, 0..2)).await[0].placement, None);
    assert_eq!(sent(&rig).await["resourcePolicies"], json!(["theirs"]));
}

#[tokio::test]
async fn a_future_reservation_is_used_only_within_its_window() {
    let future = "name = 'r', future = true";
    let rig = start(future, "calendar = true\nbegins = '1h'\nends = '2h'").await;
    assert_eq!(state(&rig).await, Inactive);
    assert_failed(&rig.create(rig.request(1, 0..1)).await, 0, ReservationFull, "has not begun");
    for (rung, dense) in [(future, false), ("name = 'r'", true)] {
        let rig =
            start(rung, &format!("calendar = true\ndense = {dense}\nbegins = '1ms'\nends = '2h'")).await;
        rig.until("Z/futureReservations/r", |future| future["status"]["procurementStatus"] == "FULFILLED")
            .await;
        rig.made(rig.request(1, 0..1)).await;
        assert!(matches!(state(&rig).await, Ready { total: 4, free: 3, ends_at: Some(_) }));
        rig.validate().await;
    }
}

#[tokio::test]
async fn a_reservation_that_is_deleted_at_its_end_is_inactive_and_not_missing() {
    let ends = |rung| async move {
        let rig = start(rung, "calendar = true\nbegins = '1ms'\nends = '4s'").await;
        rig.client.warm().await;
        rig.until("Z/reservations/r", |reply| reply["error"]["code"] == 404).await;
        assert_failed(&rig.create(rig.request(1, 0..1)).await, 0, ReservationFull, "has ended");
        assert_eq!(state(&rig).await, Inactive);
    };
    tokio::join!(ends("name = 'r'"), ends("name = 'r', future = true"));
}

#[tokio::test]
async fn a_calendar_reservation_that_is_not_dense_binds_its_vms() {
    let rig = start("name = 'r'", "calendar = true\nends = '2h'").await;
    rig.event(json!({"kind": "fail", "status": 403, "path": "/beta/"})).await;
    assert!(matches!(state(&rig).await, Ready { free: 4, .. }));
    // This reading has the mode.
    state(&rig).await;
    rig.made(rig.request(1, 0..1)).await;
    assert_eq!(sent(&rig).await["scheduling"]["provisioningModel"], "RESERVATION_BOUND");
}

#[tokio::test]
async fn a_degraded_reservation_is_used_as_far_as_it_is_assured() {
    let rig = start("name = 'r'", "degraded = 1").await;
    assert_eq!(rig.get("Z/reservations/r").await["status"], "DEGRADED");
    rig.made(rig.request(1, 0..3)).await;
    assert_eq!(state(&rig).await, Ready { total: 3, free: 0, ends_at: None });
    assert_failed(&rig.create(rig.request(2, 3..4)).await, 0, ReservationFull, "");
    rig.event(json!({"kind": "faults", "immediate_errors": 1.0})).await;
    assert_failed(&rig.create(rig.request(3, 3..4)).await, 0, ReservationFull, "");
    rig.event(json!({"kind": "degrade", "name": "r", "count": 0})).await;
    rig.made(rig.request(4, 3..4)).await;
}

#[tokio::test]
async fn a_future_reservation_that_may_not_be_read_is_not_targeted_by_a_guess() {
    let deny = json!({"kind": "fail", "status": 403, "path": "/futureReservations/", "count": 1000});
    let rig = start("name = 'f', future = true", "future_name = 'f'").await;
    rig.event(deny.clone()).await;
    assert_failed(
        &rig.create(rig.request(1, 0..1)).await,
        0,
        Config,
        "roles/compute.futureReservationViewer",
    );
    assert!(rig.exchanges("POST", "bulkInsert").await.is_empty());
    let findings = rig.client.review().await;
    assert!(findings[0].error && findings[0].cure.contains("futureReservationViewer"), "{findings:?}");
    rig.event(json!({"kind": "release"})).await;
    assert_eq!(rig.made(rig.request(2, 0..1)).await[0].reservation.as_deref(), Some("r"));

    // A delivered reservation of the same name will do.
    let rig = start("name = 'r', future = true", "calendar = true\nends = '2h'").await;
    rig.event(deny).await;
    rig.made(rig.request(1, 0..1)).await;
    assert!(matches!(state(&rig).await, Ready { free: 3, .. }));
}
