//! VMs that stop as Google stops them: the power button first, and the power later.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::harness::*;

/// The guest has this long after its power button, so a job that is ended by the shutdown fails long before.
const SLOW_STOP: &str = "[timing]\npreemption_notice = \"12s\"\ndelete = \"12s\"";
const SIGNAL: &str = "[pool.a.agent]\npreempt_signal = \"USR1\"";
const SPOT: &str = "machine_type = \"n2-standard-8\"\ncapacity = [{ kind = \"spot\" }]";

/// A job that runs `first_run` until its node stops, and ends well once it is requeued.
fn start(name: &str, options: &str, traps: &str, first_run: &str) -> u32 {
    let script =
        format!("[ -z \"$SLURM_RESTART_COUNT\" ] || exit 0; {traps} touch {name}.began; {first_run}");
    let id = sbatch(&format!("-t 5 {options}"), &script);
    until(&format!("{name} has begun"), || Path::new(&format!("{name}.began")).exists());
    id
}

/// Writes each signal that it gets to `trapping.heard`.
fn start_trapping() -> u32 {
    let traps = ["USR1", "TERM"].map(|signal| format!("trap \"echo {signal} >>trapping.heard\" {signal};"));
    start("trapping", "", &traps.concat(), "while :; do sleep 0.2; done")
}

fn until_requeued(ids: &[u32]) {
    for &id in ids {
        until(&format!("job {id} is requeued"), || {
            assert_ne!(job(id, "State"), "FAILED");
            restarts(id) == 1
        });
    }
}

fn heard() -> String {
    fs::read_to_string("trapping.heard").unwrap_or_default()
}

#[test]
fn a_preempted_nodes_jobs_run_until_the_power_goes_whatever_they_trap() {
    sandbox(policy("", &format!("{SPOT}\n{SIGNAL}")), SLOW_STOP, || {
        let ids = [start_trapping(), start("bare", "-w t-a-0", "", "exec sleep 1234")];
        post(json!({ "kind": "preempt", "vm": "t-a-0" }));
        until("the signal has come", || !heard().is_empty());
        assert_eq!(
            (run("pgrep -cfx 'sleep 1234'").as_str(), &lifetimes()[0]["power"]),
            ("1", &json!("shutting-down"))
        );
        until_requeued(&ids);
        assert_eq!(heard(), "USR1\n");
    });
}

#[test]
fn a_job_that_dies_of_the_preemption_signal_is_requeued_unless_it_forbids_that() {
    sandbox(policy("", &format!("{SPOT}\n{SIGNAL}")), SLOW_STOP, || {
        // The program is ready for the signal, but the script that waits for it is not.
        let program =
            |name: &str| format!("sh -c \"trap : USR1; touch {name}; while :; do sleep 0.2; done\"; true");
        let id = start("wrapper", "", "", &program("armed"));
        let once = start("once", "-w t-a-0 --no-requeue", "", &program("armed-too"));
        until("both are ready", || Path::new("armed").exists() && Path::new("armed-too").exists());
        post(json!({ "kind": "preempt", "vm": "t-a-0" }));
        until("the first is requeued", || restarts(id) == 1);
        assert!(run("cat $EBBTIDE_SANDBOX/agent-t-a-0.log").contains("scancel --signal=USR1"));
        until_job(once, "FAILED");
        assert_eq!(restarts(once), 0);
    });
}

#[test]
fn without_a_signal_a_preempted_job_is_requeued_too() {
    sandbox(policy("", SPOT), "", || {
        let id = start("bare", "", "", "exec sleep 1234");
        post(json!({ "kind": "preempt", "vm": "t-a-0" }));
        until_requeued(&[id]);
    });
}

#[test]
fn without_the_agent_the_power_button_fails_a_job() {
    let setup = Setup { policy: policy("", SPOT), cloud: SLOW_STOP, options: &["--no-agent"] };
    sandbox_with(setup, || {
        let id = start("bare", "", "", "exec sleep 1234");
        kill_service();
        post(json!({ "kind": "preempt", "vm": "t-a-0" }));
        until("the job is ended", || !try_run("pgrep -fx 'sleep 1234'").status.success());
        assert_eq!(lifetimes()[0]["power"], "shutting-down");
        until_job(id, "FAILED");
    });
}

/// No notice comes, and the service is away, so only the agent can see the jobs through.
fn survives(stop: impl FnOnce()) {
    let ids = [start_trapping(), start("bare", "-w t-a-0", "", "exec sleep 1234")];
    kill_service();
    stop();
    until("the power is off", || lifetimes()[0]["power"] == "off");
    assert_eq!(heard(), "USR1\n");
    revive_service();
    until_requeued(&ids);
}

#[test]
fn host_maintenance_signals_and_requeues_the_jobs_that_it_catches() {
    sandbox(policy("", &format!("machine_type = \"g2-standard-8\"\n{SIGNAL}")), SLOW_STOP, || {
        survives(|| post(json!({ "kind": "maintenance", "vm": "t-a-0", "starts_in": "0s", "lasts": "20s" })));
    });
}

#[test]
fn the_end_of_a_flex_start_vm_signals_and_requeues_its_jobs() {
    let flex =
        "machine_type = \"g2-standard-8\"\ncapacity = [{ kind = \"flex-start\", run_duration = \"2h\" }]";
    sandbox(policy("", &format!("{flex}\n{SIGNAL}")), SLOW_STOP, || {
        survives(|| post(json!({ "kind": "expire", "vm": "t-a-0" })));
        assert_eq!(lifetimes()[0]["cause"], "expired");
    });
}

#[test]
fn an_idle_node_shuts_down_without_waiting_for_the_power_to_go() {
    let cloud = "[timing]\npreemption_notice = \"1h\"\ndelete = \"1h\"";
    sandbox(policy("", SIGNAL), cloud, || {
        run("srun true");
        until("its deletion has begun", || lifetimes()[0]["power"] == "shutting-down");
        until("slurmd has been stopped", || !try_run("pgrep -x slurmd").status.success());
    });
}
