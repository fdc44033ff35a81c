//! The main job: a Slurm job gets VMs, runs, and gives them back.

use std::fs;

use serde_json::json;

use crate::harness::*;

#[test]
fn cold_jobs_run_and_only_static_vms_remain() {
    sandbox(policy("", "node_count_static = 1\nnode_count_dynamic_max = 5"), "", || {
        until_node("t-a-0", "idle");
        run("sbatch -W -N4 -o out --wrap 'date +%s.%N; srun hostname'");
        let out = fs::read_to_string("out").unwrap();
        assert_eq!(out.lines().filter(|line| line.starts_with("t-a-")).count(), 4, "{out}");
        let registered = run(
            "grep 'now responding' $EBBTIDE_SANDBOX/slurmctld.log | tail -n1 | cut -c2-24 | date -f - +%s.%N",
        );
        let delay = out.lines().next().unwrap().parse::<f64>().unwrap() - registered.parse::<f64>().unwrap();
        println!("measured: the job started {delay:.2} s after its last node registered");
        // Slurm's own sweep comes 30 s after it starts, and says so in this form.
        let started = run("grep -c 'Configuration for JobId=1 is complete' $EBBTIDE_SANDBOX/slurmctld.log");
        assert_eq!(started, "1");
        assert!(
            !try_run("grep 'job_time_limit: Configuration for JobId=1' $EBBTIDE_SANDBOX/slurmctld.log")
                .status
                .success()
        );
        until_only(&["t-a-0"]);

        assert_eq!(run("srun -N2 -x t-a-0 hostname").lines().count(), 2);
        until_only(&["t-a-0"]);
        assert_eq!(lifetimes().len(), 6);
        assert_eq!(calls("POST", "bulkInsert").len(), 3, "one call per job, and one for the static node");
        assert!(events("--kind delete").iter().all(|event| event["reason"] == "idle for 2s"));
        assert_eq!(node("t-a-0")["capacity"], "on-demand");
    });
}

#[test]
fn a_job_whose_node_fails_is_requeued_without_slurms_wait() {
    sandbox(policy("", ""), "", || {
        let id = hold_job("-N2");
        until_job(id, "RUNNING");
        let killed = now();
        post(json!({ "kind": "kill", "vm": "t-a-1", "how": "delete" }));
        until("the job is requeued", || restarts(id) == 1 && job(id, "State") != "COMPLETING");
        println!("measured: the job was pending again {:.2} s after its VM died", now() - killed);
        assert!(job(id, "Comment").contains("VM lost: it was deleted"), "{}", job(id, "Comment"));
        // Slurm's own wait is two minutes, which is past the deadline.
        until_job(id, "RUNNING");
        finish(id);
        until_only(&[]);
    });
}

#[test]
fn a_job_requeued_just_before_its_node_is_up_is_not_killed_in_its_next_run() {
    // Slurm offers the first run's kill to the node for ten seconds, so the boot ends within them.
    sandbox(policy("", ""), "[timing]\nboot = \"8s\"", || {
        let nodes = ["t-a-0", "t-a-1", "t-a-2"];
        let jobs = nodes.map(|node| sbatch(&format!("-w {node}"), "sleep 3"));
        nodes.iter().for_each(|node| until_node(node, "booting"));
        // Slurm sends no kill for a job whose prolog still runs, and the prologs end with the service.
        kill_service();
        revive_service();
        for id in jobs {
            // Slurm refuses the second command if it has given the job its node again already.
            run(&format!("scontrol requeue {id} && (scontrol update jobid={id} starttime=now || true)"));
        }
        for id in jobs {
            until("the job has ended", || ["COMPLETED", "FAILED"].contains(&job(id, "State").as_str()));
            assert_eq!((job(id, "State").as_str(), restarts(id)), ("COMPLETED", 1));
        }
    });
}

#[test]
fn a_lost_or_stopped_static_node_is_replaced() {
    sandbox(policy("", "node_count_static = 2"), "", || {
        until_node("t-a-0", "idle");
        until_node("t-a-1", "idle");
        post(json!({ "kind": "kill", "vm": "t-a-0", "how": "delete" }));
        post(json!({ "kind": "kill", "vm": "t-a-1", "how": "stop" }));
        until("both have new VMs", || lifetimes().len() == 4);
        assert_eq!(run("srun -N2 hostname | sort"), "t-a-0\nt-a-1");
        until_only(&["t-a-0", "t-a-1"]);
    });
}

#[test]
fn short_jobs_between_polls_keep_a_node_up() {
    // With a second node, Slurm would start that for a job that came while the last was still completing.
    let pool = "node_count_dynamic_max = 1\nidle_timeout = \"8s\"\n[slurm]\npoll_interval = \"60s\"";
    sandbox(policy("", pool), "", || {
        run("srun true");
        let first = now();
        while now() < first + 14.0 {
            run("srun true; sleep 1");
        }
        assert_eq!(lifetimes().len(), 1, "the node was powered down though Slurm had just used it");
    });
}

#[test]
fn s35_exclusive_jobs_get_fresh_vms_and_others_reuse_them() {
    let pools = "idle_timeout = \"5m\"\nnode_count_dynamic_max = 1
[pool.b]\nmachine_type = \"n2-standard-2\"\ninstance_template = \"tmpl\"\nzones = [\"us-central1-a\"]\nnode_count_dynamic_max = 1
[partition.fresh]\npools = [\"a\"]\nexclusive = true\n[partition.shared]\npools = [\"b\"]\ndefault = true";
    sandbox(policy("", pools), "", || {
        assert!(
            text(&ebbtide("check")["warnings"][0]["cause"]).contains("`pool.a.idle_timeout` has no effect")
        );
        let jobs = ["-p fresh", "-p fresh", "-p shared"].map(|partition| sbatch(partition, "true"));
        jobs.into_iter().for_each(|id| until_job(id, "COMPLETED"));
        until_only(&["t-b-0"]);
        run("srun -p shared true");
        let made = |name: &str| lifetimes().iter().filter(|vm| vm["name"] == name).count();
        assert_eq!((made("t-a-0"), made("t-b-0")), (2, 1));
    });
}

#[test]
fn s31_the_hook_returns_at_once_with_the_resume_file_saved() {
    sandbox(policy("", ""), "[timing]\nprovision = \"10m\"", || {
        kill_service();
        let id = sbatch("-N2", "true");
        let spooled = "cat $EBBTIDE_SANDBOX/state/spool/*.json";
        until("the hook has left its request", || try_run(spooled).status.success());
        until("the hook has exited", || !try_run("pgrep -x ebbtide-resume").status.success());
        assert!(run(spooled).contains(&format!("\\\"job_id\\\":{id}")));
        revive_service();
        until_node("t-a-0", "creating");
        until("the cloud has the request", || vms().len() == 2);
        run("env -i SLURM_CONF=$SLURM_CONF $(which ebbtide-resume) 't-a-[0-1]'");
        until("the repeat is recorded", || events("--kind hook").len() == 2);
        assert_eq!(calls("POST", "bulkInsert").len(), 1);
    });
}

#[test]
fn s33_a_slow_boot_is_left_alone() {
    let setup = Setup {
        policy: policy("", "boot_timeout = \"30s\""),
        cloud: "[timing]\nboot = \"14s\"",
        options: &["--slurm-conf=SlurmdTimeout=4"],
    };
    sandbox_with(setup, || {
        run("srun true");
        assert_eq!((lifetimes().len(), events("--kind failed").len()), (1, 0));
    });
}

#[test]
fn the_prolog_chains_and_ends_with_the_service_or_the_job() {
    sandbox(policy("", ""), "[timing]\nboot = \"1h\"", || {
        run("printf '#!/bin/sh\\necho $SLURM_JOB_ID >>%s/site.log\\n' $PWD >site; chmod +x site");
        edit_policy("[pool.a]", &format!("[slurm]\nsite_prolog = \"{}/site\"\n[pool.a]", run("pwd")));
        run("ebbtide reload");
        let waiting = || run("pgrep -cx ebbtide-prolog || true");
        let jobs = [sbatch("-w t-a-0", "true"), sbatch("-w t-a-1", "true")];
        until_node("t-a-1", "booting");
        until("both prologs wait", || waiting() == "2");
        until("both have run the site's", || try_run("sort site.log").stdout == b"1\n2\n");
        run(&format!("scontrol requeuehold {}", jobs[0]));
        until("the requeued job's prolog has ended", || waiting() == "1");
        kill_service();
        until("the other has ended too", || waiting() == "0");
        assert_eq!((job(jobs[1], "State").as_str(), restarts(jobs[1])), ("CONFIGURING", 0));
    });
}

#[test]
fn other_users_may_ask_but_not_change() {
    sandbox(policy("", ""), "", || {
        let id = sbatch("", "true");
        until_job(id, "COMPLETED");
        assert_eq!(run("stat -c %a $EBBTIDE_SANDBOX/state/spool"), "700");
        let Some(nobody) = as_nobody() else { return };
        assert!(run(&format!("{nobody} ebbtide why {id}")).contains("on-demand in us-central1-a: created"));
        run(&format!("{nobody} ebbtide status; {nobody} ebbtide events"));
        for command in ["ebbtide-resume t-a-3", "ebbtide reload", "ebbtide breaker reset a"] {
            let (said, code) = refused(&format!("{nobody} {command}"));
            assert!(said.contains("only root and Slurm's user") && code == 1, "{command}: {said}");
        }
        assert!(events("--node t-a-3").is_empty());
    });
}
