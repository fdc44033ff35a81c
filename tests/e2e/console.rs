//! `ebbtide console`, and the consoles that the service saves before it deletes a faulty VM.

use serde_json::json;

use crate::harness::*;

const NEVER_BOOTS: &str = "[[template]]\nname = \"tmpl\"\nnever_boots = true";

#[test]
fn the_console_of_a_failed_boot_outlasts_its_vm_and_only_root_and_slurms_user_see_it() {
    let pool = "boot_timeout = \"5s\"\nbreaker = { failures = 1, trial_after = \"1h\" }";
    sandbox(policy("", pool), NEVER_BOOTS, || {
        assert!(String::from_utf8_lossy(&try_run("ebbtide console t-a-0").stdout).contains("it has no VM"));
        let code = |nodes| refused(&format!("ebbtide console '{nodes}'")).1;
        assert_eq!(["t-a-0", "t-b-0", "../memory", "t-a-[0-64]", "t-a-[0"].map(code), [1, 2, 2, 2, 2]);
        refused("srun -w t-a-0 true");
        until_only(&[]);
        let shown = run("ebbtide console 't-a-[0-1]'");
        assert!(
            shown.starts_with("t-a-0: the console of its last failed VM") && shown.contains("mount.nfs"),
            "{shown}"
        );
        assert!(shown.contains("t-a-1: it has no VM"), "{shown}");
        let console = &ebbtide("console --lines 1 t-a-0")["consoles"][0];
        assert!(
            console["source"] == "saved" && text(&console["text"]).ends_with("exit status 32"),
            "{console}"
        );
        assert_eq!(text(&console["text"]).lines().count(), 1);
        until("the breaker shows it", || run("ebbtide status").contains("mount.nfs"));

        let nobody = as_nobody();
        let is_refused = |nobody| {
            refused(&format!("{nobody} ebbtide console t-a-0")).0.contains("only root and Slurm's user")
        };
        if let Some(nobody) = nobody {
            assert!(is_refused(nobody));
            for command in ["status", "status --json", "events", "why t-a-0"] {
                assert!(!run(&format!("{nobody} ebbtide {command}")).contains("mount.nfs"), "{command}");
            }
            assert_eq!(
                run(&format!("{nobody} grep -rlsF mount.nfs $EBBTIDE_SANDBOX/{{state,service.log}} || true")),
                ""
            );
        }
        kill_service();
        assert!(run("ebbtide console t-a-0").contains("mount.nfs") && nobody.is_none_or(is_refused));
    });
}

#[test]
fn a_node_with_a_vm_shows_its_live_console_and_an_ordinary_delete_reads_none() {
    sandbox(policy("", "boot_timeout = \"5s\""), NEVER_BOOTS, || {
        refused("srun -w t-a-0 true");
        until_only(&[]);
        post(json!({ "kind": "template", "name": "tmpl", "never_boots": false }));
        edit_policy("boot_timeout = \"5s\"", "boot_timeout = \"2m\"");
        run("ebbtide reload");
        let id = hold_job("-w t-a-0");
        until_job(id, "RUNNING");
        post(json!({ "kind": "console", "vm": "t-a-0", "text": "\u{1b}[2Jall\u{7} is\u{9b} well\r\n" }));
        let live = run("ebbtide console t-a-0");
        assert!(live.starts_with("t-a-0: the live console") && live.ends_with("\nall is well"), "{live:?}");
        assert!(live.contains("--saved") && run("ebbtide console --saved t-a-0").contains("mount.nfs"));
        let reads = calls("GET", "serialPort").len();
        finish(id);
        until_only(&[]);
        assert_eq!(calls("GET", "serialPort").len(), reads);
    });
}

#[test]
fn a_console_that_does_not_answer_delays_the_delete_but_does_not_stop_it() {
    sandbox(policy("", "boot_timeout = \"5s\""), NEVER_BOOTS, || {
        post(json!({ "kind": "stall", "path": "serialPort", "when": "before" }));
        refused("srun -w t-a-0 true");
        until_only(&[]);
        let told = events("--kind console");
        assert!(text(&told[0]["reason"]).contains("could not be saved: no answer in 10s"), "{told:?}");
        post(json!({ "kind": "release" }));
    });
}
