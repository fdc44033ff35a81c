//! `ebbtide ssh` and `scontrol reboot`. `gcloud`, `ssh` and `kubectl` are stand-ins that connect to nothing.

use std::fs;
use std::process::{Command, Output};

use serde_json::json;

use crate::harness::*;

/// Records its arguments. It runs the line that would go to the node in a shell here.
const STAND_IN: &str = r#"#!/bin/sh
printf '%s\n' "${0##*/}" "$@" >called
for last; do :; done
case $last in --command=*) exec /bin/sh -c "${last#*=}" ;; printf*) exec /bin/sh -c "$last" ;; esac
"#;
const AWKWARD: [&str; 7] = ["printf", "[%s]", "two  words", "it's", "$HOME;*", "", "-n"];
const PRINTED: &str = "[two  words][it's][$HOME;*][][-n]";

/// Runs `ebbtide ssh` with a stand-in for each program that it may run.
pub fn ssh(arguments: &[&str]) -> Output {
    fs::write("stand-in", STAND_IN).unwrap();
    run("mkdir -p stand-ins; for name in gcloud kubectl ssh; do install stand-in stand-ins/$name; done");
    ssh_on_path(&run("echo $PWD/stand-ins:$PATH"), arguments)
}

pub fn ssh_on_path(path: &str, arguments: &[&str]) -> Output {
    run("rm -f called");
    Command::new(EBBTIDE).arg("ssh").args(arguments).env("PATH", path).output().unwrap()
}

pub fn called() -> String {
    fs::read_to_string("called").unwrap_or_default().lines().collect::<Vec<_>>().join("|")
}

#[track_caller]
pub fn assert_refused(output: Output, code: i32, words: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains(words), "{said}");
    assert_eq!((output.status.code(), called()), (Some(code), String::new()), "{said}");
}

fn reboots(node: &str) -> Vec<String> {
    events(&format!("--kind reboot --node {node}")).iter().map(|event| text(&event["reason"])).collect()
}

#[track_caller]
fn until_rebooted(node: &str, times: usize, words: &str) {
    until(&format!("an event says {words:?} of {node}"), || {
        reboots(node).iter().filter(|reason| reason.contains(words)).count() == times
    });
}

/// Pool `a` is on Compute Engine and pool `lab` is the site's own. Each has one static node.
fn two_providers() -> String {
    let lab = format!(
        "node_count_static = 1\n[pool.lab]\nmachine = {{ vcpus = 2, memory_gib = 4 }}\nnode_count_static = 1\n\
         capacity = [{{ provider = 'lab', image = 'one' }}]\n\
         [provider.lab]\nkind = 'command'\nprogram = '{}/tests/data/faulty-provider'",
        env!("CARGO_MANIFEST_DIR")
    );
    policy("", &lab)
}

#[test]
fn ssh_goes_the_way_of_the_nodes_provider_with_or_without_the_service() {
    sandbox(two_providers(), "", || {
        ["t-a-0", "t-lab-0"].iter().for_each(|name| until_node(name, "idle"));
        let address = |name| text(&node(name)["address"]);
        let iap = "gcloud|compute|ssh|t-a-0|--project=lab|--zone=us-central1-a|--tunnel-through-iap";
        let plain = format!("ssh|-o|HostKeyAlias=t-lab-0|--|{}", address("t-lab-0"));
        let shells = || {
            for (name, expected) in [("t-a-0", iap), ("t-lab-0", &plain)] {
                let output = ssh(&[name]);
                assert!(output.status.success() && called() == expected, "{} {output:?}", called());
            }
        };
        shells();
        for name in ["t-a-0", "t-lab-0"] {
            let output = ssh(&[&[name, "--"], &AWKWARD[..]].concat());
            assert_eq!(String::from_utf8_lossy(&output.stdout), PRINTED);
            let output = ssh(&[name, "--", "printf 1; exit 42"]);
            assert_eq!((output.stdout, output.status.code()), (b"1".to_vec(), Some(42)));
        }
        ssh(&["--direct", "-t", "ana@t-a-0", "--", "top"]);
        assert_eq!(called(), format!("ssh|-o|HostKeyAlias=t-a-0|-l|ana|-t|--|{}|top", address("t-a-0")));

        // What a dry run prints can be pasted into a shell.
        let line = ssh(&[&["--dry-run", "t-a-0", "--"], &AWKWARD[..]].concat()).stdout;
        assert_eq!(called(), "");
        assert_eq!(run(&format!("PATH=$PWD/stand-ins; {}", String::from_utf8(line).unwrap())), PRINTED);
        assert_eq!(ebbtide("ssh --dry-run t-a-0")["command"], json!(Vec::from_iter(iap.split('|'))));

        assert_refused(
            ssh_on_path("/nonexistent", &["t-a-0"]),
            1,
            "install the Google Cloud CLI, or add --direct",
        );
        assert_refused(ssh_on_path("/nonexistent", &["t-lab-0"]), 1, "install OpenSSH");
        assert_refused(ssh(&["t-a-[0-1]"]), 2, "that is 2 nodes");
        assert_refused(ssh(&["a b@t-a-0"]), 2, "no user's name");
        let refusals = || {
            assert_refused(ssh(&["t-a-1"]), 1, "t-a-1 has no VM");
            assert_refused(ssh(&["login"]), 2, "no node of a pool");
        };
        refusals();
        kill_service();
        shells();
        refusals();
    });
}

#[test]
fn scontrol_reboot_keeps_the_vm_and_shows_in_the_events() {
    sandbox(two_providers(), "", || {
        ["t-a-0", "t-lab-0"].iter().for_each(|name| until_node(name, "idle"));
        let boot_time = || run("SLURM_TIME_FORMAT=%s scontrol show node t-a-0 | grep -o 'BootTime=[0-9]*'");
        let (first_boot, id) = (boot_time(), hold_job("-p a -w t-a-0"));
        until_job(id, "RUNNING");
        run("scontrol reboot ASAP nextstate=resume reason='new kernel' t-a-0; scontrol reboot t-lab-0");
        until_rebooted("t-a-0", 1, "when its jobs have ended");
        finish(id);
        for name in ["t-a-0", "t-lab-0"] {
            until_rebooted(name, 1, "back from its reboot");
            until_node(name, "idle");
        }
        assert_ne!(boot_time(), first_boot);
        srun("-p a -w t-a-0 true");
        srun("-p lab true");

        run("scontrol reboot nextstate=down t-a-0");
        until_rebooted("t-a-0", 1, "keeps it down");
        pass_polls(2);
        run("scontrol update nodename=t-a-0 state=resume");
        until_node("t-a-0", "idle");
        assert_eq!((lifetimes().len(), restarts(id), reboots("t-a-0").len()), (1, 0, 5));
        for kind in ["failed", "delete", "drain_restored"] {
            assert_eq!(events(&format!("--kind {kind}")).len(), 0, "{kind}");
        }
    });
}

#[test]
fn scontrol_reboot_keeps_jobs_off_the_node_through_a_reconfiguration() {
    sandbox(policy("", "node_count_static = 1"), "", || {
        // A real machine's slurmd also outlives the order to reboot for a while.
        let wait = "until [ -e $0.go ]; do sleep 0.2; done; exec $0.now";
        fs::copy(dir().join("reboot"), dir().join("reboot.now")).unwrap();
        let slow = format!("#!/bin/sh\nsetsid -f sh -c '{wait}' $0 >/dev/null 2>&1\n");
        fs::write(dir().join("reboot"), slow).unwrap();
        until_node("t-a-0", "idle");
        // Slurm rounds boot times, and would take a boot just before the order for the reboot.
        let up = now();
        until("the boot is well past", || now() > up + 4.0);
        run("scontrol reboot t-a-0");
        let is_reserved = || run("scontrol show reservations").contains("ebbtide_t_withdrawn");
        until("the node is reserved", is_reserved);
        run("scontrol reconfigure");
        assert!(!try_run("srun --immediate=2 -w t-a-0 true").status.success());
        let id = sbatch("-w t-a-0", "true");
        fs::write(dir().join("reboot.go"), "").unwrap();
        until_job(id, "COMPLETED");
        assert_eq!((restarts(id), lifetimes().len(), is_reserved()), (0, 1, false));
    });
}

#[test]
fn a_node_that_ignores_the_order_to_reboot_gets_a_new_vm() {
    let policy = policy("", "node_count_static = 1\nboot_timeout = '15s'");
    sandbox_with(Setup { policy, cloud: "", options: &["--slurm-conf", "RebootProgram=/bin/true"] }, || {
        until_node("t-a-0", "idle");
        run("scontrol reboot reason=stuck t-a-0");
        until("it is up on a second VM", || lifetimes().len() == 2 && node("t-a-0")["state"] == "idle");
        assert_eq!(reboots("t-a-0"), ["Slurm has told it to reboot"]);
    });
}
