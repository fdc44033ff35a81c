//! Compute Engine's less usual replies: automatic reservations, errors that we do not know, and reasons for a wait.

use serde_json::json;

use crate::capacity::{capacities, reservation};
use crate::harness::*;

const TWO_ZONES: &str = "zones = ['us-central1-a', 'us-central1-b']\n";
const RESERVED_THEN_SPOT: &str = "capacity = [{ kind = 'reservation', name = 'res' }, { kind = 'spot' }]\n";

fn automatic(count: u32) -> String {
    reservation("n2-standard-2", count) + "specific = false\n"
}

#[test]
fn an_automatic_reservation_is_consumed_and_buys_nothing_when_it_is_full() {
    sandbox(policy("", RESERVED_THEN_SPOT), &automatic(2), || {
        until_job(sbatch("-N3", "true"), "COMPLETED");
        assert_eq!(capacities(), ["reservation", "reservation", "spot"]);
        assert!(emulator("exchanges").to_string().contains("ANY_RESERVATION"));
        let cost = run("ebbtide cost --since 1h --by capacity");
        assert!(cost.contains("reservation") && !cost.contains("on-demand"), "{cost}");
        assert!(!run("ebbtide doctor || true").contains("leaves it empty"));
    });
}

#[test]
fn doctor_points_out_an_automatic_reservation_that_the_policy_leaves_empty() {
    sandbox(policy("", ""), &automatic(2), || {
        let said = run("ebbtide doctor || true");
        assert!(said.contains("reservation res in us-central1-a is paid for"), "{said}");
    });
}

#[test]
fn a_vm_that_misses_its_automatic_reservation_is_billed_as_on_demand_and_replaced() {
    sandbox(policy("", RESERVED_THEN_SPOT), &(automatic(1) + "[timing]\nboot = '25s'"), || {
        post(json!({ "kind": "stall", "when": "before", "path": "bulkInsert" }));
        let id = sbatch("", "true");
        until("its request is on its way", || emulator("stalled") != json!([]));
        plant("other", json!({}));
        post(json!({ "kind": "release" }));
        until("the VM on demand runs", || lifetimes().get(1).is_some_and(|vm| vm["running"].is_string()));
        post(json!({ "kind": "timing", "boot": "1s" }));
        until_job(id, "COMPLETED");
        assert_eq!(
            (capacities(), restarts(id)),
            (["on-demand", "reservation", "spot"].map(String::from).into(), 0)
        );
        assert_eq!(
            events("--kind delete")[0]["reason"],
            "it is outside the reservation that it was meant for"
        );
        assert!(run(&format!("ebbtide why {id}")).contains("others took the slots first"));
        assert!(run("ebbtide cost --since 1h --by capacity").contains("on-demand"));
    });
}

#[test]
fn an_unknown_error_is_shown_and_tries_the_other_zone_but_no_dearer_rung() {
    let pool = format!("{TWO_ZONES}capacity = [{{ kind = 'spot' }}, {{ kind = 'on-demand' }}]");
    sandbox(policy("", &pool), "", || {
        let fail = |path: &str| {
            post(json!({ "kind": "fail", "method": "POST", "path": path, "count": 1000, "in": "operation",
                "code": "WIDGETS_GONE", "message": "No widget is left." }));
        };
        fail("us-central1-a/instances/bulkInsert");
        let id = sbatch("", "true");
        until_job(id, "COMPLETED");
        assert_eq!(story(id), ["spot a config_error", "spot b created"]);
        assert!(run(&format!("ebbtide why {id}")).contains("WIDGETS_GONE: No widget is left."));
        until_only(&[]);
        fail("us-central1-b/instances/bulkInsert");
        let id = sbatch("", "true");
        until("it is requeued", || restarts(id) == 1);
        assert!(text(&events("--kind failed")[0]["reason"]).contains("No widget is left."));
        assert_eq!(capacities(), ["spot"]);
    });
}

#[test]
fn a_subnet_without_addresses_blocks_only_jobs_as_large() {
    sandbox(policy("retry_after = ['10m']", TWO_ZONES), "", || {
        post(json!({ "kind": "fail", "path": "bulkInsert", "in": "operation",
            "code": "IP_SPACE_EXHAUSTED_WITH_DETAILS", "message": "IP space of the subnet is exhausted." }));
        let large = sbatch("-N3", "true");
        until("it is requeued", || restarts(large) == 1);
        assert_eq!(story(large), ["on-demand a quota"]);
        until_job(sbatch("-N1", "true"), "COMPLETED");
    });
}

#[test]
fn a_job_whose_resize_request_lacks_quota_is_told_and_keeps_its_place() {
    let pool = "machine_type = 'g2-standard-4'\ncapacity = [{ kind = 'flex-start' }]";
    sandbox(
        policy("", pool),
        "[[quota]]\nmetric = 'NVIDIA_L4_GPUS'\nregion = 'us-central1'\nlimit = 1",
        || {
            let id = sbatch("-N2 -t5", "true");
            until("the quota is in its comment", || job(id, "Comment").contains("NVIDIA_L4_GPUS"));
            assert!(
                run(&format!("ebbtide why {id}")).contains("still queued: Quota 'NVIDIA_L4_GPUS' exceeded")
            );
            post(json!({ "kind": "quota", "metric": "NVIDIA_L4_GPUS", "region": "us-central1", "limit": 2 }));
            until_job(id, "COMPLETED");
            assert_eq!((story(id), restarts(id)), (vec!["flex-start a created".to_owned()], 0));
        },
    );
}

#[test]
fn a_vm_that_loses_its_slot_under_a_job_is_billed_as_on_demand_from_then_on() {
    let pool = format!(
        "{}price = {{ on_demand = 36, reservation = 3.6 }}",
        RESERVED_THEN_SPOT.replace("spot", "on-demand")
    );
    sandbox(policy("", &pool), &automatic(1), || {
        let on_demand = || {
            let cost = ebbtide("cost --since 1h --by capacity");
            let row = cost["rows"].as_array().unwrap().iter().find(|row| row["name"] == "on-demand")?;
            let total = |unit: &str| row[unit]["total"].as_f64().unwrap();
            (total("node_s") > 2.0).then(|| 3600.0 * total("cost_usd") / total("node_s"))
        };
        let id = hold_job("");
        until_job(id, "RUNNING");
        assert_eq!(on_demand(), None);
        post(json!({ "kind": "reservation", "name": "res", "count": 0 }));
        until("it is billed as on-demand", || on_demand().is_some());
        assert!((on_demand().unwrap() - 36.0).abs() < 4.0, "{:?}", on_demand());
        finish(id);
        until_only(&[]);
        assert_eq!((restarts(id), lifetimes().len()), (0, 1));
    });
}
