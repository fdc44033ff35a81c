//! Edits of the policy under running and waiting jobs, applied as the docs say.

use serde_json::json;

use crate::harness::*;

fn cpus(name: &str) -> String {
    slurm_node(name, "cpus")
}

fn until_unguarded() {
    until("no node waits for a restart", || !run("scontrol show reservations").contains("ebbtide-restart"));
}

#[test]
fn a_larger_machine_type_reaches_a_busy_node_after_its_job_and_a_rollout() {
    let pool = "node_count_static = 1\nnode_count_dynamic_max = 1\nprice = { on_demand = 3600 }";
    sandbox(policy("", pool), "", || {
        let id = hold_job("--no-requeue -w t-a-0");
        until_job(id, "RUNNING");
        edit_policy("n2-standard-2", "n2-standard-8");
        assert!(apply()["notes"].to_string().contains("The old line stays for t-a-0"));
        until("Slurm has the new file", || try_run("sinfo -h -n t-a-1 -o %c | grep 8").status.success());
        assert_eq!(
            (cpus("t-a-0"), text(&node("t-a-0")["old_machine_type"])),
            ("2".into(), "n2-standard-2".into())
        );
        assert_eq!(run("srun -c8 hostname"), "t-a-1");
        finish(id);

        // Both VMs cost a dollar a second, also the one whose type the pool no longer has.
        let cost = ebbtide("cost --since 1h");
        let running =
            |unit: &str| cost[unit]["total"].as_f64().unwrap() - cost[unit]["minimum"].as_f64().unwrap();
        assert!((running("cost_usd") - running("node_s")).abs() < 0.01, "{cost}");

        // It is idle now, but the new line would not be true of its VM.
        until_node("t-a-0", "idle");
        assert!(apply()["notes"].to_string().contains("The old line stays for t-a-0"));
        assert!(refused("ebbtide rollout a --reverse").0.contains("no earlier template is known"));
        run("ebbtide rollout a");
        until("it has a new VM", || {
            node("t-a-0")["state"] == "idle" && node("t-a-0")["old_template"].is_null()
        });
        assert!(!apply()["notes"].to_string().contains("old line"));
        until_unguarded();
        assert_eq!(run("srun -c8 -w t-a-0 hostname"), "t-a-0");
    });
}

#[test]
fn a_node_keeps_its_line_while_its_last_job_completes_on_another() {
    let options = ["--slurm-conf", "SlurmdTimeout=600"];
    sandbox_with(Setup { policy: policy("", ""), cloud: "", options: &options }, || {
        let id = hold_job("-N2 -w t-a-[0-1]");
        until_launched(id);
        post(json!({ "kind": "kill", "vm": "t-a-0", "how": "hang" }));
        run(&format!("scancel {id}"));
        until_node("t-a-1", "off");
        assert_eq!(job(id, "State"), "COMPLETING");
        edit_policy("n2-standard-2", "n2-standard-8");
        let notes = apply()["notes"].to_string();
        assert!(notes.contains("The old line stays for t-a-[0-1]"), "{notes}");
    });
}

#[test]
fn a_node_stays_declared_while_a_requeued_job_still_names_it() {
    sandbox(policy("", "node_count_dynamic_max = 3"), "timing.boot = \"8s\"", || {
        run("scontrol update nodename=t-a-0 state=drain reason=away");
        let id = sbatch("-N2", "true");
        until_node("t-a-2", "booting");
        run(&format!("scontrol requeuehold {id}"));
        until_node("t-a-2", "off");
        until("Slurm has it off", || slurm_node("t-a-2", "StateComplete").contains("powered_down"));
        // Slurm 22.05 keeps the list, as the job's prolog was running.
        let is_named = job(id, "NodeList").contains('2');
        edit_policy("dynamic_max = 3", "dynamic_max = 2");
        assert_eq!(apply()["notes"].to_string().contains("Still declared"), is_named);
        run(&format!("scontrol update jobid={id} starttime=now"));
        run(&format!("scontrol update nodename=t-a-0 state=idle; scontrol release {id}"));
        until_job(id, "COMPLETED");
        assert_eq!(restarts(id), 1);
    });
}

#[test]
fn a_node_keeps_its_cores_while_a_requeued_job_still_lists_it() {
    sandbox(policy("", "node_count_dynamic_max = 2"), "timing.boot = \"8s\"", || {
        let id = sbatch("-N2", "true");
        until_node("t-a-1", "booting");
        run(&format!("scontrol requeuehold {id}"));
        until_job(id, "PENDING");
        until("Slurm has both off", || run("sinfo -h -O statecomplete:") == "idle+cloud+powered_down");
        // Slurm 22.05 keeps the list, as the job's prolog was running.
        let is_listed = !job(id, "NodeList").is_empty();
        edit_policy("n2-standard-2", "n2-standard-8");
        let notes = apply()["notes"].to_string();
        assert_eq!(notes.contains(&format!("that still list them: {id}")), is_listed, "{notes}");
        restart_slurmctld();
        run(&format!("scontrol update jobid={id} starttime=now; scontrol release {id}"));
        until_job(id, "COMPLETED");
        assert_eq!(restarts(id), 1);
        until("the nodes have their new line", || {
            apply();
            cpus("t-a-0") == "8" && cpus("t-a-1") == "8"
        });
    });
}

#[test]
fn a_node_stays_declared_while_a_pending_job_asks_for_it() {
    sandbox(policy("", "node_count_dynamic_max = 3"), "", || {
        let id = sbatch("--hold -w t-a-2", "true");
        edit_policy("dynamic_max = 3", "dynamic_max = 1");
        let notes = apply()["notes"].to_string();
        assert!(notes.contains(&format!("jobs that name some of them: {id}.")), "{notes}");
        restart_slurmctld();
        run(&format!("scontrol update jobid={id} reqnodelist=; scontrol release {id}"));
        until_job(id, "COMPLETED");
        apply();
        until("the node has gone", || !try_run("scontrol show node t-a-2").status.success());
    });
}

#[test]
fn a_node_that_slurm_lacks_does_not_cost_the_others_their_reservation() {
    sandbox(policy("", "node_count_dynamic_max = 2"), "", || {
        edit_policy("dynamic_max = 2", "dynamic_max = 3");
        run("ebbtide reload; ebbtide maintenance schedule 't-a-[1-2]' --at 1h --for 1h");
        until("the node that Slurm has is reserved", || {
            run("scontrol -o show reservations").contains("Nodes=t-a-1 ")
        });
    });
}

#[test]
fn nothing_is_written_if_slurm_loses_the_guard_on_the_nodes_that_change() {
    sandbox(policy("", ""), "", || {
        // Slurm forgets a reservation if it crashes before its next save.
        let forgetful = format!(
            "#!/bin/sh\n{real} \"$@\" || exit\n[ $1 != create ] || {real} delete $3\n",
            real = run("command -v scontrol")
        );
        std::fs::create_dir("forgetful").unwrap();
        std::fs::write("forgetful/scontrol", forgetful).unwrap();
        let include = || std::fs::read_to_string(dir().join("ebbtide.conf")).unwrap();
        let before = include();
        edit_policy("n2-standard-2", "n2-standard-8");
        let (said, _) = refused("chmod +x forgetful/*; PATH=$PWD/forgetful:$PATH ebbtide slurm-conf --apply");
        assert!(said.contains("Slurm has lost") && include() == before, "{said}");
        apply();
        assert_ne!(include(), before);
    });
}

#[test]
fn a_node_whose_line_names_another_gpu_takes_no_job_until_it_changes() {
    let pool = "machine_type = \"n1-standard-4\"\ngpus = { model = \"nvidia-tesla-t4\", count = 1 }";
    sandbox(policy("", pool), "", || {
        edit_policy("tesla-t4", "tesla-v100");
        run("ebbtide reload");
        until("it is closed", || slurm_node("t-a-0", "Reason").contains("old line"));
        apply();
        until_job(sbatch("--gres=gpu:v100:1", "true"), "COMPLETED");
    });
}

#[test]
fn the_default_memory_fits_the_lines_that_are_kept_too() {
    sandbox(policy("", "node_count_dynamic_max = 1\nidle_timeout = \"1h\""), "", || {
        let running = hold_job("--exclusive");
        until_job(running, "RUNNING");
        let waiting = sbatch("--exclusive", "true");
        edit_policy("n2-standard-2", "n2-highmem-2");
        assert!(apply()["notes"].to_string().contains("The old line stays for t-a-0"));
        finish(running);
        until_job(waiting, "COMPLETED");
    });
}

#[test]
fn a_node_whose_line_is_too_large_for_the_new_type_takes_no_job_until_it_changes() {
    sandbox(policy("", "machine_type = \"g2-standard-24\"\nnode_count_dynamic_max = 2"), "", || {
        let running = hold_job("--no-requeue --gres=gpu:2 -w t-a-0");
        until_job(running, "RUNNING");
        edit_policy("g2-standard-24", "n2-standard-2");
        run("ebbtide reload");
        until("the other node is closed", || slurm_node("t-a-1", "reason").contains("old line"));
        assert!(run("ebbtide status").contains("another machine than the policy's: t-a-1"));
        let waiting = sbatch("--no-requeue -w t-a-1", "true");
        apply();
        until_job(waiting, "COMPLETED");
        assert_eq!([cpus("t-a-0"), cpus("t-a-1")], ["24", "2"]);
        finish(running);
    });
}

#[test]
fn a_queued_request_that_the_new_policy_would_not_make_is_withdrawn() {
    let pool = "machine_type = \"g2-standard-4\"\ncapacity = [{ kind = \"flex-start\", wait = \"2h\" }]";
    sandbox(policy("", pool), "timing.flex_wait = \"1h\"", || {
        let id = sbatch("-N2 -t 5 --no-requeue", "true");
        until("its request is queued", || story(id) == ["flex-start a pending"]);
        edit_policy("wait = \"2h\"", "wait = \"3h\"");
        run("ebbtide reload");
        pass_polls(2);
        assert_eq!(story(id), ["flex-start a pending"]);
        edit_policy("kind = \"flex-start\", wait = \"3h\"", "kind = \"on-demand\"");
        run("ebbtide reload");
        until_job(id, "COMPLETED");
        post(json!({ "kind": "grant" }));
        assert_eq!(story(id), ["flex-start a cancelled", "on-demand a created"]);
        until_only(&[]);
    });
}

#[test]
fn a_no_requeue_job_that_waits_for_a_node_that_the_pool_loses_gets_another() {
    let pool = "machine_type = \"g2-standard-4\"\nnode_count_dynamic_max = 2\n\
                capacity = [{ kind = \"flex-start\", wait = \"2h\" }]";
    sandbox(policy("", pool), "timing.flex_wait = \"1h\"", || {
        run("scontrol update nodename=t-a-0 state=drain reason=away");
        let id = sbatch("-t 5 --no-requeue", "true");
        until("its request is queued", || story(id) == ["flex-start a pending"]);
        run("scontrol update nodename=t-a-0 state=idle");
        edit_policy("dynamic_max = 2", "dynamic_max = 1");
        run("ebbtide reload");
        until("it waits for the other node", || job(id, "NodeList") == "t-a-0" && story(id).len() == 2);
        until("the cloud has queued that request", || vms().contains(&"t-a-0".to_owned()));
        post(json!({ "kind": "grant" }));
        until_job(id, "COMPLETED");
        assert_eq!(
            (job(id, "Requeue"), lifetimes().iter().filter(|vm| !vm["running"].is_null()).count()),
            ("0".into(), 1)
        );
    });
}

#[test]
fn a_node_that_the_pool_has_lost_takes_no_job_when_its_drain_is_lifted() {
    sandbox(policy("", "node_count_dynamic_max = 2"), "", || {
        edit_policy("dynamic_max = 2", "dynamic_max = 1");
        run("ebbtide reload");
        until("it is reserved", || {
            try_run("scontrol -o show reservations | grep -q 'withdrawn.* Nodes=t-a-1 '").status.success()
        });
        kill_service();
        run("scontrol update nodename=t-a-1 state=idle");
        let id = sbatch("-t 5 -w t-a-1", "true");
        until("Slurm has looked at the job", || job(id, "Reason") != "None" || job(id, "State") != "PENDING");
        assert_eq!(job(id, "State"), "PENDING");
        edit_policy("dynamic_max = 1", "dynamic_max = 2");
        revive_service();
        until_job(id, "COMPLETED");
        assert!(!run("scontrol show reservations").contains("withdrawn"));
    });
}

#[test]
fn a_partition_is_not_dropped_under_its_jobs() {
    sandbox(policy("", "[partition.old]\npools = [\"a\"]"), "", || {
        let id = sbatch("-p old --hold", "true");
        edit_policy("partition.old", "partition.new");
        assert!(
            refused("ebbtide slurm-conf --apply").0.contains(&format!("would kill its jobs, such as {id}"))
        );
        run(&format!("scontrol release {id}"));
        until_job(id, "COMPLETED");
        apply();
        until("Slurm has the new partition", || try_run("sinfo -h -o %R | grep -x new").status.success());
    });
}
