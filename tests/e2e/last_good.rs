//! A policy file that is refused, at a start as at a reload: the last good one stays in force, and no VM is lost.

use std::fs;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::harness::*;

const GPU_POOL: &str = "\n[pool.gpu]\ninstance_template = \"tmpl\"\nmachine_type = \"n2-standard-2\"\n\
                        zones = [\"us-central1-a\"]\nnode_count_static = 1";

fn restart_with(text: &str) {
    kill_service();
    fs::write(dir().join("ebbtide.toml"), text).unwrap();
    revive_service();
}

#[track_caller]
fn assert_refused(version: &Value, words: &str) {
    let policy = &ebbtide("status")["policy"];
    assert!(policy["applied"] == *version && text(&policy["error"]).contains(words), "{policy}");
    assert!(run("ebbtide status").contains(words));
    assert!(text(&events("--kind policy_refused").pop().unwrap()["reason"]).contains(words));
    assert!(run("grep ERROR $EBBTIDE_SANDBOX/service.log | tail -n 1").contains(words));
    assert!(run("curl -sSf 127.0.0.1:9787/").contains(words));
    assert!(run("ebbtide doctor 2>&1 || true").contains(words));
}

#[test]
fn a_start_falls_back_on_the_last_good_policy_and_all_else_keeps_working() {
    let good = policy("", "");
    sandbox(good.clone(), "", || {
        let version = ebbtide("status")["policy"]["applied"].clone();
        for (tail, words) in [("oops = 1", "oops"), ("[pool.b\nzones = = 3", "not valid TOML")] {
            restart_with(&format!("{good}{tail}"));
            assert_refused(&version, words);
            assert_eq!(refused("ebbtide check").1, 2);
            assert!(refused("ebbtide doctor").0.contains(&format!("keeps version {}", text(&version))));
        }
        kill_service();
        run("rm $EBBTIDE_POLICY");
        revive_service();
        assert_refused(&version, "cannot be read");
        let id = sbatch("", "true");
        until_job(id, "COMPLETED");
        assert!(!events("--kind hook").is_empty(), "Slurm's hooks still find the spool");
        for command in ["cost", "latency", "budget", "nodes", "maintenance impact", "teardown --dry-run"] {
            run(&format!("ebbtide {command}"));
        }
        run(&format!(
            "ebbtide why {id}; ebbtide --policy $EBBTIDE_POLICY hold t-a-1; ebbtide breaker reset a"
        ));

        fs::write(dir().join("ebbtide.toml"), format!("{good}# corrected")).unwrap();
        run("ebbtide reload");
        let policy = &ebbtide("status")["policy"];
        assert!(policy["applied"] != version && policy["error"].is_null(), "{policy}");
    });
}

#[test]
fn an_edit_that_would_lose_sight_of_a_vm_is_refused_and_a_vm_of_no_pool_is_shown() {
    let (good, without) = (policy("", GPU_POOL), policy("", ""));
    sandbox(good.clone(), "", || {
        let id = hold_job("-p gpu");
        until_job(id, "RUNNING");
        let version = ebbtide("status")["policy"]["applied"].clone();
        let renamed = good.replace("cluster = \"t\"", "cluster = \"u\"");
        let edits = [
            (&without, "pool `gpu` still has VMs"),
            (&good.replace("pool.gpu", "pool.gpus"), "pool `gpu` still has VMs"),
            (&renamed, "`cluster` cannot change"),
            (&good.replace("\"lab\"", "\"lap\""), "`cloud.project` cannot change"),
        ];
        for (edited, words) in edits {
            fs::write(dir().join("ebbtide.toml"), edited).unwrap();
            for command in ["ebbtide reload --dry-run", "ebbtide reload"] {
                assert!(refused(command).0.contains(words), "{command}");
            }
            restart_with(edited);
            assert_refused(&version, words);
            assert_eq!(node("t-gpu-0")["state"], "busy");
        }

        assert!(refused("ebbtide teardown --yes").0.contains("the service has cluster t in project lab"));

        // The first release stored no policy.
        let upgrade_with = |text: &str| {
            kill_service();
            run("rm $EBBTIDE_SANDBOX/state/last-good.toml");
            fs::write(dir().join("ebbtide.toml"), text).unwrap();
            revive_service();
        };
        upgrade_with(&renamed);
        assert_refused(&version, "`cluster` cannot change");
        upgrade_with(&without);
        let stray = &ebbtide("status")["strays"][0];
        assert_eq!((&stray["name"], &stray["pool"]), (&json!("t-gpu-0"), &json!("gpu")));
        let shown = run("ebbtide status");
        assert!(shown.contains("instances delete t-gpu-0 --zone us-central1-a --project lab"), "{shown}");
        assert!(run("curl -sSf 127.0.0.1:9787/").contains("not managed: t-gpu-0"));
        assert!(run("curl -sSf 127.0.0.1:9787/metrics").contains("ebbtide_stray_vms 1.0"));

        fs::write(dir().join("ebbtide.toml"), &good).unwrap();
        apply();
        until_node("t-gpu-0", "busy");
        assert_eq!((&ebbtide("status")["strays"], restarts(id)), (&json!([]), 0));
        finish(id);
        run("ebbtide teardown --yes");
        restart_with(&renamed);
        assert_eq!(ebbtide("status")["cluster"], "u");
    });
}

#[test]
fn a_pool_whose_request_is_still_queued_cannot_be_dropped_by_a_restart() {
    let queued = GPU_POOL.replace(
        "node_count_static = 1",
        "node_count_dynamic_max = 1\ncapacity = [{ kind = \"flex-start\" }]",
    );
    let queued = queued.replace("n2-standard-2", "h4d-highmem-192").replace("tmpl", "big");
    sandbox(policy("", &queued), "[timing]\nflex_wait = \"1h\"", || {
        let id = sbatch("-p gpu -t 30", "true");
        until("it is queued", || story(id) == ["flex-start a pending"]);
        let version = ebbtide("status")["policy"]["applied"].clone();
        restart_with(&policy("", ""));
        assert_refused(&version, "pool `gpu` still has VMs or requests for them (t-gpu-0)");
    });
}

/// The sandbox overrides `state_dir` and the endpoint, so these need a policy file and a service of their own.
struct OwnService(Option<Child>);

const OWN: &str = "EBBTIDE_POLICY=$PWD/own.toml";

impl OwnService {
    /// Returns its status once it has heard from the cloud.
    fn restart_with(&mut self, text: &str) -> Value {
        if let Some(mut child) = self.0.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        fs::write("own.toml", text).unwrap();
        let mut command = Command::new(EBBTIDE);
        self.0 = Some(command.args(["serve", "--policy", "own.toml"]).env("HOME", dir()).spawn().unwrap());
        let status = || serde_json::from_slice(&try_run(&format!("{OWN} ebbtide status --json")).stdout);
        until("it is back", || {
            status().is_ok_and(|is: Value| is["ready"] == true || is["cloud_error"].is_string())
        });
        status().unwrap()
    }
}

#[test]
fn the_state_directory_and_the_endpoint_change_only_once_nothing_is_left() {
    sandbox(policy("", "node_count_static = 1"), "", || {
        until_node("t-a-0", "idle");
        kill_service();
        let (here, emulator) = (run("pwd"), run("echo $EBBTIDE_EMULATOR"));
        let own = |state: &str, endpoint: &str| {
            let cloud = format!("endpoint = \"{endpoint}\"\npoll_interval = \"1s\"");
            let rest = policy(&cloud, "node_count_static = 1\n[slurm]\npoll_interval = \"1s\"");
            format!("state_dir = \"{here}/{state}\"\n{rest}")
        };
        let mut service = OwnService(None);
        let version = service.restart_with(&own("first", &emulator))["policy"]["applied"].clone();
        run(&format!("{OWN} ebbtide hold t-a-3"));
        let is_held = |status: &Value| status["nodes"][3]["held_until"].is_string();
        let edits = [
            (own("frist", &emulator), "`state_dir` cannot change while there are VMs"),
            (own("first", &emulator).replace("state_dir", "state_dri"), "state_dri"),
            (own("first", "http://127.0.0.1:1"), "`cloud.endpoint` cannot change while there are VMs"),
            (format!("shared_dir = \"/proc/none\"\n{}", own("first", &emulator)), "correct `shared_dir`"),
        ];
        for (calls, (edited, words)) in (1..).zip(edits) {
            let status = service.restart_with(&edited);
            assert!(status["policy"]["applied"] == version && is_held(&status), "{status}");
            assert!(text(&status["policy"]["error"]).contains(words), "{status}");
            run(&format!("{OWN} ebbtide-suspend other-1"));
            let heard = format!("{OWN} ebbtide events --kind hook | grep -c other-1");
            until("the hook is heard", || try_run(&heard).stdout == format!("{calls}\n").as_bytes());
        }
        assert!(!fs::exists("frist").unwrap());

        let status =
            service.restart_with(&format!("shared_dir = \"{here}/shared\"\n{}", own("first", &emulator)));
        assert!(status["policy"]["error"].is_null() && is_held(&status), "{status}");
        run(&format!("{OWN} ebbtide teardown --yes"));
        let status = service.restart_with(&own("second", &emulator));
        assert!(status["policy"]["error"].is_null() && is_held(&status), "{status}");
        assert!(run(&format!("{OWN} ebbtide events")).contains("other-1"), "the history has moved too");
        assert!(fs::exists("second/control.sock").unwrap());
    });
}

#[test]
fn a_standby_refuses_what_the_active_service_would_and_takes_over_with_its_policy() {
    let setup = Setup { policy: policy("", GPU_POOL), cloud: "", options: &["--backup"] };
    sandbox_with(setup, || {
        let on_backup = |command: &str| format!("$EBBTIDE_SANDBOX/on backup ebbtide {command}");
        until_node("t-gpu-0", "idle");
        edit_policy("\"2s\"", "\"3s\"");
        run("ebbtide reload");
        let version = ebbtide("status")["policy"]["applied"].clone();
        edit_policy("pool.gpu", "pool.gpus");
        assert!(refused(&on_backup("reload")).0.contains("pool `gpu` still has VMs"));
        assert!(run(&on_backup("status")).contains("is refused: pool `gpu`"));

        run("cd $EBBTIDE_SANDBOX; touch service.hold slurmctld.hold; kill $(cat service.pid slurmctld.pid)");
        let status = || serde_json::from_str::<Value>(&run(&on_backup("status --json"))).unwrap();
        until("the backup acts", || status()["ready"] == true);
        assert_eq!(status()["policy"]["applied"], version);
        assert!(run(&on_backup("events --kind policy_refused")).contains("t-gpu-0"));
    });
}

#[test]
fn an_upgrade_runs_on_a_node_line_that_only_the_first_release_took() {
    sandbox(policy("", "node_conf = { Weight = 5 }"), "", || {
        kill_service();
        edit_policy("Weight = 5", "Sockets = 3");
        run("rm $EBBTIDE_SANDBOX/state/last-good.toml");
        for _ in 0..2 {
            revive_service();
            assert!(text(&ebbtide("status")["policy"]["error"]).contains("Sockets=3"));
            assert_eq!(run("srun -w t-a-0 hostname"), "t-a-0");
            kill_service();
        }
    });
}
