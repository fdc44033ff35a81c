//! The agent on real Slurm nodes: staged data, start-up times and preemption notices.

use serde_json::{Value, json};

use crate::harness::*;

const STAGE: &str =
    "idle_timeout = \"1h\"\n[[pool.a.stage]]\nname = \"meshes\"\nsource = \"gs://lab/meshes/\"";
const READ: &str = "sh -c 'cd $EBBTIDE_DATA/meshes && cat big sub/small | cksum'";

/// Returns the checksum that a job should see.
fn upload_dataset() -> String {
    post(json!({ "kind": "bucket", "name": "lab" }));
    run("head -c 20000000 /dev/urandom >big; date +%N >small");
    upload("big", "big");
    upload("small", "sub%2Fsmall");
    run("cat big small | cksum")
}

fn upload(file: &str, name: &str) {
    run(&format!(
        "curl -sSf --data-binary @{file} \"$EBBTIDE_EMULATOR/upload/storage/v1/b/lab/o?uploadType=media&name=meshes%2F{name}\""
    ));
}

fn downloaded() -> u64 {
    emulator("storage")["bytes_downloaded"].as_u64().unwrap()
}

fn phases() -> Value {
    ebbtide("latency")["pools"][0]["phases_s"].clone()
}

#[test]
fn a_cold_job_reads_staged_data_and_the_next_downloads_nothing() {
    sandbox(policy("", STAGE), "[timing]\nprovision = \"3s\"\nboot = \"5s\"", || {
        let expected = upload_dataset();
        assert_eq!(srun(READ), expected);
        let first = downloaded();
        assert_eq!((run(&format!("srun {READ}")), downloaded()), (expected, first));
        assert_eq!(ebbtide("stage status")["nodes"][0]["datasets"][0]["state"], "ready");

        until("the agent's phases are in", || phases()["staging"]["samples"] == 1);
        println!("measured: {}", run("ebbtide latency"));
        let p50 = |phase: &str| phases()[phase]["p50"].as_f64().unwrap();
        // Load can only lengthen a phase, so how close they come is printed above and not asserted.
        assert!(p50("provision") >= 2.9 && p50("boot") >= 4.9 && p50("staging") > 0.0, "{}", phases());
        let parts: f64 =
            ["capacity_wait", "provision", "boot", "scripts", "staging", "register"].map(p50).iter().sum();
        assert!((parts - p50("total")).abs() < 0.1, "{}", phases());

        run("ebbtide calibrate --output measured.toml");
        run("echo '1 0 0 600 1 -1 -1 1 600 -1 1 1 1 1 1 1 -1 -1' >job.swf");
        let calibrated = ebbtide("calibrate")["timing"]["provision"].clone();
        assert!(
            (text(&calibrated).trim_end_matches('s').parse::<f64>().unwrap() - p50("provision")).abs() < 0.6
        );
        assert_eq!(ebbtide("simulate --trace job.swf --cloud measured.toml")["boots"], 1);
    });
}

#[test]
fn an_image_without_the_agent_has_coarser_phases_and_failed_boots_count() {
    let setup =
        Setup { policy: policy("", "boot_timeout = \"12s\""), options: &["--no-agent"], ..Setup::default() };
    sandbox_with(setup, || {
        run("srun -w t-a-0 true");
        post(json!({ "kind": "template", "name": "tmpl", "never_boots": true }));
        refused("srun -w t-a-1 true");
        let pool = ebbtide("latency --by zone --since 1h")["pools"][0].clone();
        let samples = |phase: &str| pool["phases_s"][phase]["samples"].as_u64().unwrap();
        assert_eq!(["provision", "boot", "scripts", "total"].map(samples), [2, 1, 0, 1]);
        assert_eq!(
            (&pool["samples"], &pool["failed"], &pool["groups"][0]["name"]),
            (&json!(2), &json!(1), &json!("us-central1-a"))
        );
        assert_eq!(ebbtide("latency --until 1h")["pools"][0]["samples"], 0);
    });
}

#[test]
fn a_missing_bucket_fails_the_node_at_once_with_the_cause_in_its_reason_and_in_why() {
    sandbox(policy("", STAGE), "", || {
        let cause = "staging: dataset meshes: the bucket lab does not exist";
        // The boot is allowed over an hour.
        let said = refused("timeout 120 srun -w t-a-0 touch ran");
        assert!(said.1 != 124 && !std::fs::exists("ran").unwrap(), "{said:?}");
        until_only(&[]);
        for subject in ["1", "t-a-0"] {
            assert!(run(&format!("ebbtide why {subject}")).contains(cause));
        }
        assert!(run("grep 'reason set to: boot failed: ' $EBBTIDE_SANDBOX/slurmctld.log").contains(cause));
        assert!(run("cat $EBBTIDE_SANDBOX/vms/t-a-0/console").contains("the boot failed: dataset meshes"));
    });
}

#[test]
fn long_staging_trips_neither_the_timeout_nor_the_breaker() {
    sandbox(policy("", &format!("boot_timeout = \"6s\"\nbreaker = {{ failures = 1 }}\n{STAGE}")), "", || {
        let expected = upload_dataset();
        post(json!({ "kind": "download", "how": "hold", "object": "big", "after_bytes": 1000 }));
        let id = sbatch("-o out", "cd $EBBTIDE_DATA/meshes && cat big sub/small | cksum");
        until("the download is held", || emulator("storage")["held"] == 1);
        pass_polls(9);
        post(json!({ "kind": "release" }));
        until_job(id, "COMPLETED");
        assert_eq!((run("cat out"), restarts(id), lifetimes().len()), (expected, 0, 1));
    });
}

#[test]
fn a_refresh_leaves_a_running_job_its_version_and_tmpdisk_is_private() {
    sandbox(
        policy(
            "",
            &format!(
                "machine_type = \"n2-standard-4\"\n{STAGE}\nrefresh = \"10s\"\n[pool.a.agent]\ntmpdisk = \"1G\""
            ),
        ),
        "",
        || {
            upload_dataset();
            let old = run("cat small");
            let script = "echo $TMPDIR >tmpdir; touch $TMPDIR/x; until [ -e go ]; do sleep 0.2; done; cat $EBBTIDE_DATA/meshes/sub/small";
            let id = sbatch("-o out --gres=tmpdisk:1G --mem=100", script);
            until("the job has its version", || std::path::Path::new("tmpdir").exists());
            run("echo new >small");
            upload("small", "sub%2Fsmall");
            let read = "srun -w t-a-0 --mem=100 sh -c 'cat $EBBTIDE_DATA/meshes/sub/small'";
            until("a new job sees the change", || run(read) == "new");
            let private = run("cat tmpdir").replace("/vm/", "/vms/t-a-0/");
            assert_eq!(run(&format!("stat -c %a {private}")), "700");
            run("touch go");
            until_job(id, "COMPLETED");
            assert_eq!(run("cat out"), old);
            until("the job's directory has gone", || !std::path::Path::new(&private).exists());
        },
    );
}

#[test]
fn a_job_whose_prolog_slurm_skips_still_gets_its_data_and_directory() {
    sandbox(policy("", &format!("{STAGE}\n[pool.a.agent]\ntmpdisk = \"1G\"")), "", || {
        let expected = upload_dataset();
        // Slurm 22.05 skips it only in a race.
        run(
            "sed -i '1a [ $SLURM_SCRIPT_CONTEXT != prolog_slurmd ] || exit 0' $EBBTIDE_SANDBOX/ebbtide-agent-job",
        );
        assert_eq!(srun(READ), expected);
        assert_eq!(run("srun sh -c 'stat -c %a $EBBTIDE_TMPDISK'"), "700");
        until("no job's directory is left", || {
            run("ls $EBBTIDE_SANDBOX/vms/t-a-0/ssd/ebbtide/jobs").is_empty()
        });
    });
}

#[test]
fn a_spare_is_kept_warm_and_made_up_when_a_job_takes_it() {
    sandbox(policy("", "min_idle = 1"), "", || {
        until_node("t-a-0", "idle");
        let id = hold_job("--exclusive");
        until_node("t-a-1", "idle");
        assert_eq!(job(id, "NodeList"), "t-a-0");
        finish(id);
        until_only(&["t-a-1"]);
        pass_polls(5);
        assert_eq!((vms().len(), lifetimes().len()), (1, 2));
    });
}

#[test]
fn a_job_that_asks_for_a_reboot_keeps_its_vm() {
    sandbox(policy("", "node_count_static = 1"), "[timing]\nboot = \"3s\"", || {
        until_node("t-a-0", "idle");
        until_job(sbatch("--reboot", "true"), "COMPLETED");
        // Slurm 24.11 calls no hook for this, and starts the job on the node as it is.
        let resets = usize::from(run("sinfo --version").contains("22.05"));
        assert_eq!((lifetimes().len(), calls("POST", "/reset").len()), (1, resets));
        assert_eq!(events("--kind reboot").len(), resets);
    });
}

#[test]
fn s13_a_preemption_notice_signals_the_job_which_is_requeued_once() {
    let pool = "capacity = [{ kind = \"spot\" }]\n[pool.a.agent]\npreempt_signal = \"USR1\"";
    sandbox(policy("", pool), "[timing]\npreemption_notice = \"8s\"", || {
        let id = sbatch(
            "",
            "trap \"echo saved >>heard\" USR1; touch armed; until [ -e done-$SLURM_JOB_ID ]; do sleep 0.2; done",
        );
        until("the job is ready for it", || std::path::Path::new("armed").exists());
        post(json!({ "kind": "preempt", "vm": "t-a-0" }));
        until("the job runs again", || restarts(id) == 1 && job(id, "State") == "RUNNING");
        finish(id);
        assert_eq!((run("cat heard").as_str(), restarts(id)), ("saved", 1));
    });
}

#[test]
fn s20_a_node_that_returns_with_a_blank_ssd_stages_before_it_takes_a_job() {
    let pool = format!("machine_type = \"g2-standard-4\"\nnode_count_dynamic_max = 1\n{STAGE}");
    sandbox(policy("", &pool), "", || {
        let expected = upload_dataset();
        assert_eq!(run(&format!("srun {READ}")), expected);
        // A dynamic node would otherwise give up its VM.
        until_node("t-a-0", "idle");
        run("ebbtide hold t-a-0");
        post(json!({ "kind": "download", "how": "hold", "object": "big", "after_bytes": 1000 }));
        post(json!({ "kind": "maintenance", "vm": "t-a-0", "starts_in": "0s", "lasts": "4s" }));
        until("the guest is off", || !try_run("pgrep -x slurmd").status.success());
        run("cd $EBBTIDE_SANDBOX/vms/t-a-0; chmod -R u+w ssd; rm -r ssd/*");
        until("it is staging again", || emulator("storage")["held"] == 1);
        assert!(!try_run("pgrep -x slurmd").status.success(), "slurmd started before the data was there");
        until("the dataset is not advertised", || {
            ebbtide("stage status")["nodes"][0]["datasets"][0]["version"].is_null()
        });
        until_node("t-a-0", "maintenance");
        post(json!({ "kind": "release" }));
        until_node("t-a-0", "idle");
        assert_eq!((run(&format!("srun {READ}")), lifetimes().len()), (expected, 1));
    });
}
