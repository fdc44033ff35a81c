//! `doctor --live` with the service running: a real job, its output, and no VM left. `setup.rs` has the rest.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

/// Only `doctor` can have got rid of a VM.
const NEVER_IDLE: &str = "idle_timeout = \"10h\"";

/// The report, and the text of its findings about the trial.
fn doctor() -> (Value, String) {
    let output = try_run("ebbtide doctor --live --yes --json");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    println!("{}{report:#}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.status.code(), Some(i32::from(report["ok"] == false)));
    let findings = report["findings"].as_array().unwrap().iter().filter(|found| found["check"] == "live");
    let said =
        findings.map(|found| format!("{}: {}\n", text(&found["severity"]), text(&found["cause"]))).collect();
    (report, said)
}

fn until_free(name: &str) {
    until("the node can be used again", || slurm_node(name, "StateComplete") == "idle+cloud+powered_down");
}

#[test]
fn doctor_live_runs_a_job_on_a_new_vm_beside_a_users_and_deletes_only_that_vm() {
    sandbox(policy("", NEVER_IDLE), "", || {
        hide_systemd();
        let offer = run("echo n | ebbtide doctor --live 2>&1");
        assert!(offer.contains("one short job on t-a-3") && offer.contains("$0.10 an hour"), "{offer}");
        run("ebbtide doctor --live --yes --dry-run");
        assert_eq!(
            (refused("ebbtide doctor --live </dev/null").1, run("squeue -h -t all")),
            (2, String::new())
        );

        let theirs = hold_job("-w t-a-3");
        until_job(theirs, "RUNNING");
        let (report, said) = doctor();
        let live = &report["live"];
        assert!(
            report["ok"] == true && said.is_empty() && live["job_ran"] == true && live["fresh_vm"] == true
        );
        assert!(["create_s", "boot_s", "delete_s"].iter().all(|key| live[key].is_f64()));
        assert_eq!((&live["vm"], &live["zone"]), (&json!("t-a-2"), &json!("us-central1-a")));
        assert_eq!(job(live["job"].as_u64().unwrap() as u32, "State"), "COMPLETED");
        assert_eq!((vms(), lifetimes().len()), (vec!["t-a-3".to_owned()], 2));
        until_free("t-a-2");
        finish(theirs);
        assert_eq!(restarts(theirs), 0);
    });
}

#[test]
fn doctor_live_uses_a_static_node_if_there_is_no_other_and_leaves_it_up() {
    sandbox(policy("", "node_count_static = 1\nnode_count_dynamic_max = 0"), "", || {
        hide_systemd();
        until_node("t-a-0", "idle");
        let (report, said) = doctor();
        assert!(said.is_empty() && report["live"]["job_ran"] == true && report["live"]["fresh_vm"] == false);
        assert_eq!((run("srun hostname").as_str(), lifetimes().len()), ("t-a-0", 1));

        run("scontrol update nodename=t-a-0 state=drain reason=fans");
        assert!(doctor().1.starts_with("error: no job was run"));
    });
}

#[test]
fn doctor_live_fails_a_node_that_registers_but_cannot_run_a_job_and_says_why() {
    sandbox(policy("", NEVER_IDLE), "", || {
        hide_systemd();
        // The job's shell never starts, and Slurm sees nothing wrong.
        run("cd $EBBTIDE_SANDBOX; cp task-prolog sound; cp node.conf sound.conf");
        run("echo 'echo export LD_TRACE_LOADED_OBJECTS=1' >>$EBBTIDE_SANDBOX/task-prolog");
        let (report, said) = doctor();
        assert!(said.starts_with("error") && said.contains("ended without its output"), "{said}");
        assert_eq!(job(report["live"]["job"].as_u64().unwrap() as u32, "State"), "COMPLETED");
        assert!(vms().is_empty() && report["live"]["job_ran"] == false);

        run("cd $EBBTIDE_SANDBOX; cp sound task-prolog; echo Prolog=/bin/false >>node.conf");
        let (report, said) = doctor();
        assert!(
            said.contains("Slurm's reason for the node: Prolog error") && said.contains("The console ends"),
            "{said}"
        );
        assert!(vms().is_empty());
        let console = run(&format!("cat $EBBTIDE_SANDBOX/vms/{}/console", text(&report["live"]["vm"])));
        assert!(console.contains("slurmd's log: ") && console.contains("prolog failed"), "{console}");
    });
}

#[test]
fn doctor_live_leaves_no_vm_after_a_failed_boot_or_an_interruption() {
    sandbox(policy("", NEVER_IDLE), "[[template]]\nname = \"tmpl\"\nnever_boots = true", || {
        hide_systemd();
        let said = doctor().1;
        assert!(said.contains("script failed") && said.contains("mount.nfs") && vms().is_empty(), "{said}");

        post(json!({ "kind": "template", "name": "tmpl", "never_boots": false }));
        post(json!({ "kind": "timing", "boot": "1h" }));
        for signal in ["INT", "TERM"] {
            // The first comes while the create is in flight, and the second while the VM boots.
            (signal == "INT")
                .then(|| post(json!({ "kind": "stall", "path": "bulkInsert", "when": "after" })));
            let mut command = Command::new("ebbtide");
            let mut doctor =
                command.args(["doctor", "--live", "--yes"]).stdout(Stdio::null()).spawn().unwrap();
            until("its VM exists", || {
                vms().first().is_some_and(|vm| signal == "INT" || node(vm)["state"] == "booting")
            });
            run(&format!("kill -{signal} {}", doctor.id()));
            until("its job is gone", || run("squeue -h").is_empty());
            post(json!({ "kind": "release" }));
            assert_eq!((doctor.wait().unwrap().code(), vms().len()), (Some(1), 0));
        }
        ["t-a-1", "t-a-2", "t-a-3"].into_iter().for_each(until_free);
    });
}

#[test]
fn a_vm_that_fails_doctor_live_has_its_console_saved_and_is_kept_if_the_pool_says_so() {
    let broken = "[[template]]\nname = \"tmpl\"\nnever_boots = true";
    sandbox(policy("", "keep_failed = \"30m\""), broken, || {
        hide_systemd();
        // First with a job, and then with a VM outside Slurm.
        for count in [1, 2] {
            let (report, said) = doctor();
            let vm = text(&report["live"]["vm"]);
            assert!(
                said.contains("kept, and billed") && said.contains(&format!("console --saved {vm}")),
                "{said}"
            );
            pass_polls(3);
            assert!(vms().len() == count && vms().contains(&vm));
            assert!(run(&format!("ebbtide console --saved {vm}")).contains("mount.nfs"));
            run("ebbtide pause");
        }
        assert!(emulator("exchanges").to_string().contains("\"maxRunDuration\":{\"seconds\":\"3300\"}"));
        run("ebbtide unpause; ebbtide release t-a-3");
        until("the node's VM is deleted", || vms().len() == 1);
    });
}
