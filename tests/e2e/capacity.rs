//! The ladder: reservations, Spot and on-demand, quota, placement and the breaker.

use serde_json::json;

use crate::harness::*;

pub fn reservation(machine_type: &str, count: u32) -> String {
    format!(
        "[[reservation]]\nname = \"res\"\nzone = \"us-central1-a\"\nmachine_type = \"{machine_type}\"\ncount = {count}\n"
    )
}

const RESERVED_THEN_PAID: &str =
    "capacity = [{ kind = \"reservation\", name = \"res\" }, { kind = \"on-demand\" }]";

pub fn capacities() -> Vec<String> {
    let mut kinds: Vec<String> = lifetimes().iter().map(|vm| text(&vm["capacity"])).collect();
    kinds.sort();
    kinds
}

#[test]
fn srun_gets_its_nodes_from_a_later_rung_and_why_tells_the_story() {
    let pool = format!(
        "zones = [\"us-central1-a\", \"us-central1-b\"]\nnode_count_static = 1\nnode_count_dynamic_max = 4\n{RESERVED_THEN_PAID}"
    );
    let cloud = reservation("n2-standard-2", 1) + "[[stock]]\nzone = \"us-central1-a\"\ncount = 0";
    sandbox(policy("", &pool), &cloud, || {
        until_node("t-a-0", "idle");
        assert_eq!(node("t-a-0")["capacity"], "reservation");
        assert_eq!(run("srun -N4 -x t-a-0 --comment=mine hostname").lines().count(), 4);
        let story: Vec<String> =
            story(1).into_iter().filter(|step| !step.starts_with("reservation b")).collect();
        assert_eq!(story, ["reservation a reservation_full", "on-demand a stockout", "on-demand b created"]);
        assert!(run("ebbtide why 1").contains("0 free, 4 needed"));
        assert_eq!((job(1, "Comment").as_str(), restarts(1)), ("mine", 0));
        assert!(job(1, "Admin_Comment").starts_with("ebbtide: "));
        until_only(&["t-a-0"]);
        // They were outside the zone of the pool's other running node.
        assert!(events("--kind delete").iter().all(|event| event["reason"] == "this VM serves one job only"));
    });
}

#[test]
fn a_zone_that_refuses_a_bulk_call_with_503_is_asked_once() {
    let cloud = "faults.immediate_errors = 1.0\n[[stock]]\nzone = 'us-central1-a'\ncount = 0";
    sandbox(policy("", "zones = ['us-central1-a', 'us-central1-b']"), cloud, || {
        assert_eq!(run("srun -N2 hostname").lines().count(), 2);
        assert_eq!(story(1), ["on-demand a stockout", "on-demand b created"]);
        assert!(run("ebbtide why 1").contains("does not currently have sufficient capacity"));
        assert_eq!(calls("POST", "us-central1-a/instances/bulkInsert").len(), 1);
    });
}

#[test]
fn a_job_takes_the_free_slots_and_buys_the_rest_and_reserved_nodes_stay() {
    sandbox(policy("", RESERVED_THEN_PAID), &reservation("n2-standard-2", 2), || {
        run("srun -N3 true");
        assert_eq!(capacities(), ["on-demand", "reservation", "reservation"]);
        until("the paid VM has gone", || vms().len() == 2);
        pass_polls(4);
        assert!(vms().len() == 2 && vms().iter().all(|name| node(name)["capacity"] == "reservation"));
        assert_eq!(ebbtide("status")["pools"][0]["reservations"][0]["free"], 0);
    });
}

#[test]
fn s6_s7_a_shared_reservation_is_named_by_its_owner_and_need_not_be_readable() {
    let pool = "capacity = [{ kind = \"reservation\", name = \"projects/owner/reservations/res\" }]";
    sandbox(
        policy("", pool),
        &(reservation("n2-standard-2", 2) + "project = \"owner\"\nreadable = false"),
        || {
            run("srun -N2 true");
            assert_eq!(capacities(), ["reservation"; 2]);
            assert_eq!(calls("GET", "projects/owner/zones/us-central1-a/reservations/res")[0]["status"], 403);
            assert!(emulator("exchanges").to_string().contains("[\"projects/owner/reservations/res\"]"));
            assert!(run("ebbtide status").contains("free count unknown"));
            until_only(&[]);
        },
    );
}

#[test]
fn s8_a_misspelt_reservation_buys_nothing() {
    sandbox(
        policy("", &RESERVED_THEN_PAID.replace("\"res\"", "\"rez\"")),
        &reservation("n2-standard-2", 4),
        || {
            assert!(refused("ebbtide check").0.contains("rez"));
            let (said, _) = refused("srun true");
            assert!(said.contains("configuration error") && said.contains("rez"), "{said}");
            edit_policy("\"rez\"", "\"res\"");
            run("ebbtide reload; srun true");
            assert_eq!(capacities(), ["reservation"]);
        },
    );
}

#[test]
fn s2_s3_quota_is_named_holds_no_vms_and_does_not_block_small_jobs() {
    let pool = "machine_type = \"c2-standard-8\"\nnode_count_dynamic_max = 3";
    sandbox(
        policy("retry_after = [\"10m\"]", pool),
        "[[quota]]\nmetric = \"C2_CPUS\"\nregion = \"us-central1\"\nlimit = 12",
        || {
            assert!(ebbtide("check")["warnings"].to_string().contains("quota allows 1"));
            let large = sbatch("-N2", "true");
            until("it is requeued", || restarts(large) == 1);
            assert!(job(large, "Comment").contains("C2_CPUS"), "{}", job(large, "Comment"));
            assert!(vms().is_empty());
            until_job(sbatch("", "true"), "COMPLETED");
            run(&format!("scancel {large}"));
            until_only(&[]);
        },
    );
}

#[test]
fn s5_spot_is_retried_for_its_wait_and_then_on_demand_is_bought() {
    let pool = "capacity = [{ kind = \"spot\", wait = \"6s\" }, { kind = \"on-demand\" }]\nprice = { spot = 1, on_demand = 3 }";
    let cloud = "[[stock]]\nzone = \"us-central1-a\"\ncapacity = \"spot\"\ncount = 0";
    sandbox(policy("retry_after = [\"1s\"]", pool), cloud, || {
        let submitted = now();
        let id = sbatch("", "true");
        until_job(id, "COMPLETED");
        let attempts = ebbtide(&format!("why {id}"))["attempts"].as_array().unwrap().clone();
        let last = attempts.last().unwrap();
        assert!(attempts.len() > 2 && seconds(&last["at"]).unwrap() - submitted >= 6.0, "{attempts:?}");
        assert!(text(&last["detail"]).contains("+2.00 USD") && restarts(id) == 0, "{last}");
    });
}

#[test]
fn s15_a_preempted_job_runs_again_and_one_that_cannot_skips_spot() {
    sandbox(policy("", "capacity = [{ kind = \"spot\" }, { kind = \"on-demand\" }]"), "", || {
        let id = hold_job("--exclusive -N2");
        until_job(id, "RUNNING");
        let preempted = now();
        post(json!({ "kind": "preempt", "vm": "t-a-1" }));
        until("the job runs again", || restarts(id) == 1 && job(id, "State") == "RUNNING");
        println!("measured: the job ran again {:.1} s after the preemption notice", now() - preempted);
        assert!(
            !run(&format!("scontrol show hostnames {}", job(id, "NodeList"))).contains("t-a-1"),
            "the name must rest"
        );
        finish(id);
        assert!(capacities().iter().all(|kind| kind == "spot") && restarts(id) == 1);
        until_only(&[]);

        run("srun true");
        assert_eq!(lifetimes().last().unwrap()["capacity"], "on-demand");
        assert!(run(&format!("ebbtide why {}", id + 1)).contains("cannot be requeued"));
    });
}

#[test]
fn a_dry_pool_steers_jobs_to_the_partitions_other_pool() {
    let pools = "[pool.b]\nmachine_type = \"n2-standard-2\"\ninstance_template = \"tmpl\"\nzones = [\"us-central1-b\"]
node_count_dynamic_max = 2\n[partition.both]\npools = [\"a\", \"b\"]\ndefault = true";
    sandbox(
        policy("retry_after = [\"10m\"]", &format!("\n{pools}")),
        "[[stock]]\nzone = \"us-central1-a\"\ncount = 0",
        || {
            let id = sbatch("", "true");
            until_job(id, "COMPLETED");
            assert_eq!((job(id, "NodeList").as_str(), restarts(id)), ("t-b-0", 1));
        },
    );
}

#[test]
fn s10_no_placement_policy_exceeds_its_limit_and_all_are_removed() {
    let pool = "machine_type = \"h4d-standard-192\"\nrdma = true\nnode_count_dynamic_max = 30\nplacement = { scope = \"pool\", max_distance = 1 }";
    sandbox(policy("", pool), "[timing]\nboot = \"1h\"", || {
        let jobs = [15, 30].map(|total| {
            let id = sbatch("-N15 --exclusive", "true");
            until("the VMs are there", || ebbtide("status")["pools"][0]["states"]["booting"] == total);
            id
        });
        assert_eq!(
            (emulator("resources")["policies"].as_array().unwrap().len(), jobs.map(restarts)),
            (2, [0, 0])
        );
        let vm = run(
            "curl -sf -H 'authorization: Bearer x' $EBBTIDE_EMULATOR/compute/v1/projects/lab/zones/us-central1-a/instances/t-a-0",
        );
        assert!(vm.contains("GVNIC") && vm.contains("IRDMA"), "{vm}");
        run("scancel --me; scontrol update nodename=t-a-[0-29] state=power_down_force");
        until_only(&[]);
    });
}

#[test]
fn s32_the_breaker_trips_for_one_pool_shows_the_console_and_can_be_reset() {
    let pools = "boot_timeout = \"5s\"\nbreaker = { failures = 2, trial_after = \"1h\" }
[pool.b]\nmachine_type = \"n2-standard-2\"\ninstance_template = \"good\"\nzones = [\"us-central1-a\"]\nnode_count_dynamic_max = 1";
    sandbox(policy("", pools), "[[template]]\nname = \"tmpl\"\nnever_boots = true", || {
        let breaker = |pool: usize| ebbtide("status")["pools"][pool]["breaker"].clone();
        let id = sbatch("-N2", "true");
        until("the console is shown", || run("ebbtide status").contains("The serial console of t-a-"));
        until_only(&[]);
        kill_service();
        run("rm $EBBTIDE_SANDBOX/state/journal.db*");
        revive_service();
        run("srun -p b true");
        assert!(breaker(0)["failures"] == 2 && breaker(1).is_null());
        assert_eq!((job(id, "State").as_str(), restarts(id), lifetimes().len()), ("PENDING", 1, 3));

        post(json!({ "kind": "template", "name": "tmpl", "never_boots": false }));
        // A good boot on a loaded machine may take longer than a bad one was given.
        edit_policy("boot_timeout = \"5s\"", "boot_timeout = \"1m\"");
        run("ebbtide reload; ebbtide breaker reset a");
        until_job(id, "COMPLETED");
        assert!(breaker(0).is_null());
    });
}

#[test]
fn an_open_breaker_tries_a_single_node_and_closes_itself() {
    let pool = "boot_timeout = \"5s\"\nbreaker = { failures = 2, trial_after = \"12s\" }";
    sandbox(policy("", pool), "[[template]]\nname = \"tmpl\"\nnever_boots = true", || {
        let id = sbatch("-N3", "true");
        until("the breaker is open", || !events("--kind breaker_open").is_empty());
        post(json!({ "kind": "template", "name": "tmpl", "never_boots": false }));
        until_job(id, "COMPLETED");
        assert_eq!(events("--kind started")[0]["nodes"].as_array().unwrap().len(), 1);
    });
}
