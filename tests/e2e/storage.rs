//! The state directory and the shared one, when they fill up, vanish or are replaced under the service.

use std::fs;

use serde_json::json;

use crate::harness::*;

/// How often the service has said that it restored something.
fn restorations() -> usize {
    fs::read_to_string(dir().join("service.log")).unwrap().matches("state_restored").count()
}

/// Stops the service for the length of an accident, which would otherwise race with its writes.
fn while_stopped(service: impl std::fmt::Display, accident: &str) {
    run(&format!("kill -STOP {service}; {accident}; kill -CONT {service}"));
}

#[test]
fn a_change_that_cannot_be_stored_is_an_error_until_there_is_room() {
    sandbox(policy("", ""), "", || {
        kill_service();
        if !try_run("mkdir shared; mount -t tmpfs -o size=1m,mode=755 full shared").status.success() {
            revive_service();
            return println!("skipped: a small disk cannot be mounted here");
        }
        let full = format!("{}/shared", run("pwd"));
        edit_policy("[cloud]", &format!("shared_dir = \"{full}\"\n[cloud]"));
        revive_service();
        assert!(refused("cat /dev/zero > shared/filler").0.contains("No space"));
        for command in
            ["hold t-a-0", "pause", "maintenance schedule t-a-1 --at 1d --for 1h", "breaker reset a"]
        {
            let (said, code) = refused(&format!("ebbtide {command}"));
            let is_honest = said.contains("is in force, but is not stored") && said.contains(&full);
            assert!(is_honest && code == 1, "{command}: {said}");
        }
        edit_policy("\"2s\"", "\"3s\"");
        let said = refused("ebbtide reload").0;
        assert!(said.contains("the old policy stays in force") && said.contains(&full), "{said}");
        let status = ebbtide("status");
        assert!(status["memory_unsaved"] == true && status["paused"] == true, "{status}");
        assert!(status["policy"]["applied"] != status["policy"]["wanted"]);
        assert!(run("ebbtide status").contains(&format!("Not stored: cannot write to {full}")));
        assert!(run("curl -sSf 127.0.0.1:9787/metrics").contains("ebbtide_stored 0"));

        run("rm shared/filler");
        until("all is stored", || ebbtide("status")["storage_errors"] == json!([]));
        run("rm -r shared/*");
        until("the memory and the policy are back", || {
            try_run("ls shared/memory.json shared/last-good.toml").status.success()
        });
        kill_service();
        revive_service();
        assert!(ebbtide("status")["paused"] == true && node("t-a-0")["held_until"].is_string());
    });
}

#[test]
fn a_state_directory_that_vanishes_or_is_replaced_is_made_again_with_all_that_it_held() {
    sandbox(policy("", ""), "", || {
        run("cp -a $EBBTIDE_SANDBOX/state old; ebbtide hold t-a-3");
        post(json!({ "kind": "stall", "method": "POST", "path": "bulkInsert", "when": "after" }));
        let id = hold_job("-w t-a-0");
        until("the create is held", || emulator("stalled") != json!([]));
        run("ebbtide pause");
        let service = run("cat $EBBTIDE_SANDBOX/service.pid");
        let accidents = [
            "rm -r state/*",
            "mv state gone",
            "mv state gone-too; cp -a $OLDPWD/old state",
            "rm -r state/spool",
            "rm state/control.sock",
            "rm state/lock",
            "rm state/journal.db-wal",
            "echo {} >state/memory.json",
        ];
        let is_whole = "ebbtide status; cd $EBBTIDE_SANDBOX/state; grep t-a-3 memory.json
                        ls lock last-good.toml spool/wake.sock spool/prolog.sock journal.db journal.db-wal";
        for accident in accidents {
            let before = restorations();
            while_stopped(&service, &format!("cd $EBBTIDE_SANDBOX; {accident}"));
            until(&format!("it has recovered from {accident}"), || try_run(is_whole).status.success());
            // The month's spend is saved now and then, which also puts the memory right.
            until("it says so", || restorations() > before || accident.contains("memory.json"));
            assert!(refused("ebbtide serve").0.contains("another ebbtide service"), "{accident}");
        }
        assert_eq!(run("cat $EBBTIDE_SANDBOX/service.pid"), service);
        run("ls $EBBTIDE_SANDBOX/state/journal.replaced-*.db; ebbtide-suspend other-1");
        until("hooks are heard", || !events("--node other-1").is_empty());

        kill_service();
        let intents = "import sqlite3,sys; print(len(sqlite3.connect(sys.argv[1]).execute('select * from intents').fetchall()))";
        assert_eq!(run(&format!("python3 -c \"{intents}\" $EBBTIDE_SANDBOX/state/journal.db")), "1");
        edit_policy("version", "versoin");
        post(json!({ "kind": "release" }));
        revive_service();
        assert!(ebbtide("status")["paused"] == true && node("t-a-3")["held_until"].is_string());
        assert_eq!(events("--kind paused").len(), 1);
        until_job(id, "RUNNING");
        assert_eq!(calls("POST", "bulkInsert").len(), 1);
    });
}

/// The unit leaves all around the state directory read-only, and systemd makes the directory at each start.
#[test]
fn holds_outlast_the_restart_that_a_removed_state_directory_needs_under_the_unit() {
    sandbox(policy("", ""), "", || {
        kill_service();
        let (here, emulator) = (run("pwd"), run("echo $EBBTIDE_EMULATOR"));
        let rest = policy(&format!("endpoint = \"{emulator}\""), "");
        fs::write("own.toml", format!("state_dir = \"{here}/lib/ebbtide\"\n{rest}")).unwrap();
        let unit = "mkdir -p lib/ebbtide run; mount --bind lib/ebbtide lib/ebbtide; mount --rbind lib lib
                    mount -o remount,bind,ro lib
                    HOME=$PWD STATE_DIRECTORY=$PWD/lib/ebbtide RUNTIME_DIRECTORY=$PWD/run exec ebbtide serve --policy own.toml";
        let start = || {
            let child =
                std::process::Command::new("unshare").args(["--mount", "sh", "-ec", unit]).spawn().unwrap();
            until("it answers", || try_run("ebbtide status --policy own.toml").status.success());
            child
        };
        let mut service = start();
        run("ebbtide pause --policy own.toml; echo oops >>own.toml");
        while_stopped(service.id(), "rm -r lib/ebbtide");
        until("it has stopped", || service.try_wait().unwrap().is_some());
        let mut service = start();
        assert_eq!(ebbtide("status --policy own.toml")["paused"], true);
        service.kill().and_then(|()| service.wait()).unwrap();
    });
}
