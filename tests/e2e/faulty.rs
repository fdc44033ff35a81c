//! VMs that register and cannot run jobs, and failed VMs that are kept for debugging.

use std::fs;

use crate::harness::*;

/// The site's prolog fails on every node while the file `broken` exists.
fn break_prolog() {
    let here = run("pwd");
    fs::write("prolog", format!("#!/bin/sh\n[ ! -e {here}/broken ]\n")).unwrap();
    run(
        "chmod +x prolog; touch broken; echo Prolog=$PWD/prolog >>$EBBTIDE_SANDBOX/slurm.conf; scontrol reconfigure",
    );
}

fn lose_a_vm_to_the_prolog() {
    let before = events("--kind deleted").len();
    let id = sbatch("", "true");
    until("its VM has been deleted", || events("--kind deleted").len() > before);
    run(&format!("scancel {id}"));
}

#[test]
fn a_drain_for_one_vms_fault_ends_with_that_vm() {
    sandbox(policy("", "node_count_dynamic_max = 1\nidle_timeout = \"1h\""), "", || {
        break_prolog();
        lose_a_vm_to_the_prolog();
        assert!(text(&events("--kind faulty")[0]["reason"]).contains("Slurm has drained it: Prolog"));
        run("rm broken");
        until_job(sbatch("", "true"), "COMPLETED");
        assert_eq!((lifetimes().len(), events("--kind drain_restored").len()), (2, 0));
    });
}

#[test]
fn new_vms_that_slurm_drains_open_the_breaker_until_one_runs_a_job() {
    let pool =
        "node_count_dynamic_max = 2\nidle_timeout = \"1h\"\nbreaker = { failures = 2, trial_after = \"5s\" }";
    sandbox(policy("", pool), "", || {
        break_prolog();
        lose_a_vm_to_the_prolog();
        assert!(ebbtide("status")["pools"][0]["breaker"].is_null());
        lose_a_vm_to_the_prolog();
        assert!(run("ebbtide status").contains("2 new VMs in a row were drained by Slurm"));
        run("rm broken");
        until_job(sbatch("", "true"), "COMPLETED");
        until("the breaker has closed", || !events("--kind breaker_closed").is_empty());
        assert_eq!(events("--kind breaker_closed")[0]["reason"], "a new VM has run a job");
    });
}

#[test]
fn a_failed_vm_is_kept_out_of_slurm_through_a_restart_until_it_is_released() {
    let pool = "node_count_dynamic_max = 1\nboot_timeout = \"3s\"\nkeep_failed = \"1h\"";
    sandbox(
        policy("orphan_grace = \"1s\"", pool),
        "[[template]]\nname = \"tmpl\"\nnever_boots = true",
        || {
            refused("srun true");
            until("the node is closed", || slurm_node("t-a-0", "reason").contains("failed VM kept"));
            kill_service();
            revive_service();
            pass_polls(5);
            assert_eq!(vms(), ["t-a-0"]);
            assert!(run("ebbtide status").contains("failed, and kept until"));
            run("ebbtide release t-a-0");
            until_only(&[]);
            until("the node is open", || !slurm_node("t-a-0", "statecomplete").contains("drain"));
        },
    );
}
