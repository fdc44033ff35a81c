//! Notices of maintenance, starting it early, starting a stopped VM, and reporting a host.

use ebbtide::cloud::FailureClass::{Config, Stockout};
use ebbtide::cloud::{Maintenance, VmStatus};
use ebbtide::gce::Vm;
use ebbtide::time::Span;
use serde_json::json;

use crate::harness::*;

const NODE: &str = "hpc-a-0";

async fn listed(rig: &Rig) -> Vm {
    rig.client.list().await.unwrap().vms.remove(0)
}

async fn announce(rig: &Rig, starts_in: &str, can_reschedule: bool) -> Maintenance {
    let event = json!({
        "kind": "maintenance", "vm": NODE, "starts_in": starts_in, "lasts": "2h", "can_reschedule": can_reschedule,
    });
    rig.event(event).await;
    listed(rig).await.maintenance.unwrap()
}

#[tokio::test]
async fn a_window_is_followed_as_it_moves_and_can_be_started_early_if_google_allows() {
    let rig = Rig::start(H4D, "").await;
    let vm = rig.made(rig.request(1, 0..1)).await.remove(0);
    assert_eq!((vm.maintenance, vm.template.as_deref()), (None, Some("t")));

    let first = announce(&rig, "7d", true).await;
    assert_eq!((first.ends - first.starts, first.can_reschedule), (Span::from_hours(2), true));
    let urgent = announce(&rig, "3h", false).await;
    assert!(urgent.starts < first.starts && !urgent.can_reschedule);
    assert_eq!(rig.client.perform_maintenance(ZONE, NODE).await.unwrap_err().class, Config);
    rig.event(json!({"kind": "cancel-maintenance", "vm": NODE})).await;
    assert_eq!(listed(&rig).await.maintenance, None);

    let last = announce(&rig, "7d", true).await;
    rig.client.perform_maintenance(ZONE, NODE).await.unwrap();
    let Vm { maintenance: Some(begun), status: VmStatus::Stopped, .. } = listed(&rig).await else {
        panic!("it is not off for maintenance")
    };
    assert!(begun.ongoing && begun.ends < last.starts, "{begun:?}");
    rig.validate().await;

    rig.event(json!({"kind": "faults", "older_maintenance_shape": true})).await;
    let older = listed(&rig).await.maintenance.unwrap();
    assert_eq!((older.starts, older.ends), (begun.starts, begun.starts + Span::from_hours(4)));
}

#[tokio::test]
async fn a_vm_that_migrates_has_no_maintenance() {
    let rig = Rig::start(CPU, "").await;
    rig.made(rig.request(1, 0..1)).await;
    rig.event(json!({"kind": "maintenance", "vm": NODE, "starts_in": "1h", "lasts": "1h"})).await;
    assert_eq!(listed(&rig).await.maintenance, None);
}

#[tokio::test]
async fn a_stopped_vm_starts_only_if_there_is_room() {
    let rig = Rig::start(CPU, "").await;
    let vm = rig.made(rig.request(1, 0..1)).await.remove(0);
    rig.client.start(ZONE, NODE).await.unwrap();
    rig.event(json!({"kind": "kill", "vm": NODE})).await;
    rig.event(json!({"kind": "stock", "zone": ZONE, "count": 0})).await;
    assert_eq!(rig.client.start(ZONE, NODE).await.unwrap_err().class, Stockout);
    rig.event(json!({"kind": "stock", "zone": ZONE, "count": 1})).await;
    rig.client.start(ZONE, NODE).await.unwrap();
    let started = listed(&rig).await;
    assert_eq!((started.id, started.address, started.status), (vm.id, vm.address, VmStatus::Running));
    assert!(started.started_at > vm.started_at);
}

#[tokio::test]
async fn only_the_host_of_a_reservation_bound_vm_can_be_reported() {
    let pool = format!("{H4D}capacity = [{{ kind = 'reservation', name = 'r' }}, {{ kind = 'on-demand' }}]");
    let cloud = "reservation = [{ name = 'r', zone = 'us-central1-a', machine_type = 'h4d-standard-192', \
                 count = 1, dense = true }]";
    let rig = Rig::start(&pool, cloud).await;
    rig.made(rig.request_on(0, 1, 0..1)).await;
    rig.made(rig.request_on(1, 2, 1..2)).await;
    let host = async || rig.get("Z/instances/hpc-a-0").await["resourceStatus"]["physicalHost"].take();
    let before = host().await;
    rig.client.report_faulty(ZONE, NODE, "GPU 3 is \"lost\"").await.unwrap();
    let after = host().await;
    assert!(after.is_string() && after != before, "{after}");
    assert_eq!(rig.client.report_faulty(ZONE, "hpc-a-1", "slow").await.unwrap_err().class, Config);
    rig.validate().await;
}

#[tokio::test]
async fn a_reported_vm_runs_until_the_report_ends_and_is_then_stopped_for_repair() {
    let pool = format!("{H4D}capacity = [{{ kind = 'reservation', name = 'r' }}]");
    let cloud = "[[reservation]]\nname = 'r'\nzone = 'us-central1-a'\nmachine_type = 'h4d-standard-192'\ncount = 2\ndense = true";
    let rig = Rig::start(&pool, cloud).await;
    rig.made(rig.request(1, 0..2)).await;
    rig.event(json!({"kind": "timing", "provision": "1h", "fault_report": "10ms"})).await;
    rig.client.report_faulty(ZONE, NODE, "slow").await.unwrap();
    rig.event(json!({"kind": "timing", "fault_report": "11m"})).await;
    let client = rig.client.clone();
    tokio::spawn(async move { client.report_faulty(ZONE, "hpc-a-1", "slow").await });
    rig.until("Z/operations?filter=operationType=reportHostAsFaulty", |list| list["items"].get(1).is_some())
        .await;

    assert_eq!(rig.get("Z/instances/hpc-a-0").await["status"], "REPAIRING");
    let vms = rig.client.list().await.unwrap().vms;
    assert_eq!([vms[0].status, vms[1].status], [VmStatus::Stopped, VmStatus::Running]);
}
