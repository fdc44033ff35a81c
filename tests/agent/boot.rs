//! `ebbtide agent` on an emulated VM, with a plain directory for Local SSD and scripts for Slurm's commands.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use ebbtide::agent::Cause;
use ebbtide::agent::report::DatasetState;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::json;

use crate::harness::*;

const DATASET: &str = "stage = [{name = 'set', source = 'gs://lab/set/'}]";
const CURRENT: &str = "ssd/ebbtide/data/set";

fn node_with(pool: &str) -> (Lab, Tree) {
    let (lab, files) = (Lab::start(), tree(&[("a", 100), ("d/b", 2000)]));
    lab.put(&files);
    lab.create_vm(pool);
    (lab, files)
}

/// Each command logs its arguments. `scontrol` keeps the node's reason in a file.
fn fake_slurm(lab: &Lab) {
    let script = r#"#!/bin/sh
cd "${0%/*}" || exit
case "$*" in
show*) cat reason; exit ;;
*=drain*) printf 'State=IDLE+DRAIN\nReason=%s\n' "${4#reason=}" >reason ;;
*=undrain) : >reason ;;
esac
echo "${0##*/} $*" >>log
"#;
    write_tree(&lab.path("slurm"), &tree(&[("log", 0), ("reason", 0)]));
    for name in ["slurm/scancel", "slurm/scontrol"] {
        fs::write(lab.path(name), script).unwrap();
        fs::set_permissions(lab.path(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
}

fn slurm_log(lab: &Lab) -> String {
    fs::read_to_string(lab.path("slurm/log")).unwrap()
}

fn start_watch(lab: &Lab) -> Running {
    let polls = || {
        let calls = lab.get("/emulator/calls");
        calls
            .as_array()
            .unwrap()
            .iter()
            .filter(|call| call["path"].as_str().unwrap().ends_with("/attributes/"))
            .count()
    };
    let (before, watch) = (polls(), Running::start(&mut lab.ebbtide(&["agent", "watch"])));
    until("the agent watches", || polls() > before);
    watch
}

/// Runs both prologs, and returns `$EBBTIDE_DATA` and `$TMPDIR`.
fn start_job(lab: &Lab, job: &str, user: u32) -> (PathBuf, Option<PathBuf>) {
    lab.agent(&["prolog", "--job", job, "--uid", &user.to_string()]);
    let exports = succeed(lab.ebbtide(&["agent", "task-prolog"]).env("SLURM_JOB_ID", job));
    let value = |start: &str| exports.lines().find_map(|line| line.strip_prefix(start)).map(PathBuf::from);
    (value("export EBBTIDE_DATA=").unwrap(), value("export TMPDIR="))
}

#[test]
fn a_boot_stages_as_the_vm_and_publishes_its_phases() {
    let (lab, files) = node_with(DATASET);
    lab.event(json!({"kind": "bucket", "name": "lab", "access": "token"}));
    let uptime =
        || fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse::<f64>().unwrap();
    let start = uptime();
    let powered_on = format!("--powered-on={start}");
    for command in [&["mark", "scripts"][..], &["mark", "install"], &["boot"]] {
        lab.agent(&[command, &[&powered_on]].concat());
    }
    assert_holds(&lab.path(CURRENT), &files);
    let report = lab.published_report();
    let phases = report.phases();
    assert_eq!(
        Vec::from_iter(phases.marked.iter().map(|each| &each.0)),
        ["scripts", "install", "disks", "staging"]
    );
    let total = phases.boot.unwrap() + phases.scripts.unwrap() + phases.staging.unwrap();
    assert!(total.secs_f64() > 0.0 && total.secs_f64() <= uptime() - start + 0.02, "{phases:?}");
    assert_eq!((report.datasets[0].state, report.datasets[0].bytes_done), (DatasetState::Ready, 2100));
    fail(&mut lab.ebbtide(&["agent", "mark", "ready"]), 2, "cannot name a phase");
}

#[test]
fn many_marks_stay_within_the_rate_limit() {
    let (lab, _) = node_with("");
    (0..15).for_each(|index| drop(lab.agent(&["mark", &format!("step{index}")])));
    lab.agent(&["boot"]);
    assert!(lab.get("/emulator/calls").as_array().unwrap().iter().all(|call| call["status"] == 200));
    assert_eq!(lab.published_report().marks.len(), 18);
}

#[test]
fn a_token_that_expires_in_mid_transfer_is_renewed() {
    let (lab, files) = node_with(&format!("{DATASET}\nagent.parallelism = 1"));
    lab.event(json!({"kind": "download", "how": "hold"}));
    let mut boot = Running::start(&mut lab.ebbtide(&["agent", "boot"]));
    until("progress is reported", || {
        lab.local_report().datasets.first().is_some_and(|set| set.bytes_total == 2100)
    });
    assert!(!lab.local_report().is_ready() && !lab.path(CURRENT).exists());
    lab.event(json!({"kind": "expire-tokens"}));
    lab.event(json!({"kind": "release"}));
    assert!(boot.0.wait().unwrap().success());
    assert_holds(&lab.path(CURRENT), &files);
}

#[test]
fn a_failed_boot_withholds_slurmd_and_says_why() {
    for (event, timeout, cause) in [
        (json!({"kind": "bucket", "name": "lab", "access": "list-only"}), "1h", Cause::Denied),
        (json!({"kind": "download", "how": "corrupt", "count": 99}), "1h", Cause::Checksum),
        (json!({"kind": "download", "how": "hold"}), "1s", Cause::Timeout),
    ] {
        let (lab, _) = node_with(&format!("{DATASET}\nagent.stage_timeout = '{timeout}'"));
        lab.event(event);
        fail(&mut lab.ebbtide(&["agent", "boot"]), 1, "ebbtide:");
        let report = lab.published_report();
        assert!(!report.is_ready() && !lab.path(CURRENT).exists());
        assert_eq!(report.failure.unwrap().cause, cause);
    }
}

#[test]
fn a_restart_keeps_sound_data_and_replaces_what_is_damaged_or_gone() {
    let (lab, files) = node_with(DATASET);
    let boot = || {
        let before = lab.count("bytes_downloaded");
        lab.agent(&["boot"]);
        assert_holds(&lab.path(CURRENT), &files);
        lab.count("bytes_downloaded") - before
    };
    assert_eq!(boot(), 2100);
    let (data, _) = start_job(&lab, "7", geteuid().as_raw());
    lab.restart();
    assert_eq!((boot(), data.exists()), (0, false));

    lab.restart();
    damage(&lab.path(CURRENT).join("a"));
    lab.event(json!({"kind": "bucket", "name": "lab", "access": "denied"}));
    fail(&mut lab.ebbtide(&["agent", "boot"]), 1, "denied");
    assert!(!lab.path(CURRENT).exists());
    fail(&mut lab.ebbtide(&["agent", "prolog", "--job", "8", "--uid", "0"]), 1, "not staged");
    lab.event(json!({"kind": "bucket", "name": "lab", "access": "token"}));
    assert_eq!(boot(), 100);

    lab.restart();
    fs::remove_dir_all(lab.path("ssd")).unwrap();
    assert_eq!(boot(), 2100);
}

#[test]
fn a_job_keeps_its_version_through_a_refresh_and_loses_its_directory_at_its_end() {
    let (lab, old) = node_with(&format!("{DATASET}\nagent.tmpdisk = '1G'"));
    lab.agent(&["boot"]);
    let user = if geteuid().is_root() { 4321 } else { geteuid().as_raw() };
    let (first, Some(private)) = start_job(&lab, "1", user) else { panic!("no TMPDIR") };
    let facts = fs::metadata(&private).unwrap();
    assert_eq!((facts.uid(), facts.mode() & 0o777), (user, 0o700));
    let (old_tree, mut new) = (first.join("set").canonicalize().unwrap(), old.clone());
    new.insert("a".into(), noise(101));
    lab.put(&tree(&[("a", 101)]));
    assert!(lab.agent(&["refresh", "--dry-run"]).contains("would fetch 1 file (101 B)"));
    assert!(lab.agent(&["refresh", "set"]).contains("fetched 1 file (101 B)"));
    let (second, _) = start_job(&lab, "2", user);
    assert_holds(&first.join("set"), &old);
    assert_holds(&second.join("set"), &new);
    std::os::unix::fs::symlink(&second, private.join("elsewhere")).unwrap();
    lab.agent(&["epilog", "--job", "1"]);
    assert!(!private.exists() && !old_tree.exists());
    assert_holds(&second.join("set"), &new);

    lab.event(json!({"kind": "bucket", "name": "lab", "access": "denied"}));
    fail(&mut lab.ebbtide(&["agent", "refresh"]), 1, "denied");
    let set = &lab.local_report().datasets[0];
    assert_eq!((set.state, set.failure.as_ref().unwrap().cause), (DatasetState::Ready, Cause::Denied));
    assert_holds(&lab.path(CURRENT), &new);
}

#[test]
fn the_agent_needs_no_privilege() {
    let (lab, files) = node_with(&format!("{DATASET}\nagent.tmpdisk = '1G'"));
    let user = if geteuid().is_root() { 65534 } else { geteuid().as_raw() };
    // The build directory may be closed to that user.
    succeed(std::process::Command::new("cp").arg(env!("CARGO_BIN_EXE_ebbtide")).arg(lab.path("ebbtide")));
    std::os::unix::fs::chown(lab.path(""), Some(user), None).unwrap();
    let script = format!(
        "./ebbtide agent boot && ./ebbtide agent prolog --job 1 --uid {user} && eval \"$(./ebbtide agent task-prolog --job 1)\" &&
         mkdir -p $TMPDIR/a/b && chmod 500 $TMPDIR/a && ./ebbtide agent epilog --job 1 && test ! -e $TMPDIR"
    );
    let mut shell = std::process::Command::new("sh");
    shell.args(["-uc", &script]).current_dir(lab.path("")).uid(user).env_clear();
    succeed(shell.envs(lab.ebbtide(&[]).get_envs().filter_map(|(key, value)| Some((key, value?)))));
    assert_holds(&lab.path(CURRENT), &files);
}

#[test]
fn a_running_node_refreshes_on_command_and_at_its_interval() {
    let timed = "{name = 'timed', source = 'gs://lab/set/', refresh = '1s'}";
    let (lab, _) = node_with(&DATASET.replace(']', &format!(", {timed}]")));
    lab.agent(&["boot"]);
    let watch = start_watch(&lab);
    let arrives = |dataset: &str, file: &str| {
        until(file, || lab.path(&format!("ssd/ebbtide/data/{dataset}/{file}")).exists())
    };
    lab.put(&tree(&[("first", 1)]));
    arrives("timed", "first");
    assert!(!lab.path(CURRENT).join("first").exists());
    kill_process(Pid::from_child(&watch.0), Signal::HUP).unwrap();
    arrives("set", "first");
    lab.put(&tree(&[("second", 1)]));
    lab.event(json!({"kind": "metadata", "vm": NODE, "key": "ebbtide-refresh", "value": "1"}));
    arrives("set", "second");
}

#[test]
fn a_node_that_loses_its_data_drains_until_it_has_it_again_and_spares_an_admins_drain() {
    let (lab, files) = node_with(DATASET);
    fake_slurm(&lab);
    lab.agent(&["boot"]);
    let _watch = start_watch(&lab);
    lab.event(json!({"kind": "download", "how": "hold"}));
    fs::rename(lab.path("ssd"), lab.path("lost")).unwrap();
    until("it stages again", || lab.count("held") == 1);
    assert!(slurm_log(&lab).contains("nodename=hpc-p-0 state=drain") && !slurm_log(&lab).contains("undrain"));
    assert_eq!(lab.local_report().datasets[0].version, None);
    lab.event(json!({"kind": "release"}));
    until("the drain is lifted", || slurm_log(&lab).contains("undrain"));
    assert_holds(&lab.path(CURRENT), &files);

    let settled = || fs::read_to_string(lab.path("run/state.json")).unwrap().contains(r#""drained":false"#);
    until("the repair is over", settled);
    fs::write(lab.path("slurm/reason"), "State=IDLE+DRAIN\nReason=bad memory").unwrap();
    fs::rename(lab.path("ssd"), lab.path("lost-again")).unwrap();
    until("the second repair is over", || lab.path(CURRENT).exists() && settled());
    assert_eq!(slurm_log(&lab).lines().count(), 2);
}

#[test]
fn a_preemption_notice_signals_the_nodes_jobs_even_during_a_transfer() {
    let (lab, _) = node_with(&format!("{DATASET}\nagent.preempt_signal = 'USR1'"));
    fake_slurm(&lab);
    lab.agent(&["boot"]);
    let watch = start_watch(&lab);
    lab.put(&tree(&[("slow", 10)]));
    lab.event(json!({"kind": "download", "how": "hold"}));
    kill_process(Pid::from_child(&watch.0), Signal::HUP).unwrap();
    until("a refresh is stuck", || lab.count("held") == 1);
    assert_eq!(slurm_log(&lab), "");
    lab.event(json!({"kind": "preempt", "vm": NODE}));
    until("the notice is handled", || lab.local_report().preempted);
    assert_eq!(slurm_log(&lab), "scancel --signal=USR1 --full --state=RUNNING --nodelist=hpc-p-0\n");
}

#[test]
fn a_skipped_prolog_is_made_up_only_for_a_job_that_runs_here_and_has_had_none() {
    let (lab, files) = node_with(&format!("{DATASET}\nagent.tmpdisk = '1G'"));
    fake_slurm(&lab);
    let user = geteuid().as_raw();
    fs::write(lab.path("slurm/squeue"), format!("#!/bin/sh\necho 6 {user}; echo 7 {user}")).unwrap();
    fs::set_permissions(lab.path("slurm/squeue"), PermissionsExt::from_mode(0o755)).unwrap();
    lab.agent(&["boot"]);
    let work = start_job(&lab, "6", user).1.unwrap().join("work");
    fs::write(&work, "").unwrap();
    let _watch = start_watch(&lab);
    let socket = UnixDatagram::unbound().unwrap();
    for job in [6u32, 8] {
        until("the agent listens", || {
            socket.send_to(&job.to_be_bytes(), lab.path("run/prolog.sock")).is_ok()
        });
    }

    let exports = succeed(&mut lab.ebbtide(&["agent", "task-prolog", "--job", "7"]));
    assert!(exports.contains("export EBBTIDE_DATA=") && exports.contains("export TMPDIR="), "{exports}");
    assert_holds(&lab.path("ssd/ebbtide/jobs/7/data/set"), &files);
    assert!(work.exists() && !lab.path("ssd/ebbtide/jobs/8").exists());
}
