//! The checks, run by hand. What follows from a failure needs Slurm, and is in `tests/e2e/health.rs`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn each_check_says_what_is_wrong_and_none_outlasts_its_time() {
    let lab = Lab::start();
    let (sick, share) = (lab.path("sick"), lab.path("share"));
    std::os::unix::fs::symlink("/proc", &share).unwrap();
    let when_sick = |name: &str, timeout: &str, script: &str| {
        let script = format!("[ ! -e {} ] || {{ {script}; }}", sick.display());
        format!("{{ name = '{name}', timeout = '{timeout}', run = ['/bin/sh', '-c', '{script}'] }}")
    };
    lab.create_vm(&format!(
        "[pool.p.health]\nlocal_ssd = true\nmounts = ['{}']\ncommands = [{}, {}]",
        share.display(),
        when_sick("fan", "1m", "seq 100000; echo it has stopped >&2; exit 3"),
        when_sick("slow", "1s", "sleep 600 & echo $! >child; wait"),
    ));
    fail(&mut lab.ebbtide(&["agent", "health"]), 2, "not set up");
    lab.agent(&["boot"]);
    assert_eq!(lab.agent(&["health"]).matches(" ok").count(), 4);

    fs::write(sick, "").unwrap();
    fs::remove_file(&share).unwrap();
    fs::create_dir(&share).unwrap();
    fs::remove_dir_all(lab.path("ssd")).unwrap();
    let output = lab.ebbtide(&["agent", "health", "--json"]).output().unwrap();
    let said: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &said["healthy"]), (Some(1), &json!(false)));
    let expected =
        ["cannot write in", "nothing is mounted", "it has stopped (exit status: 3)", "no answer in 1s"];
    for (index, words) in expected.into_iter().enumerate() {
        assert!(said["checks"][index]["failure"].as_str().unwrap().contains(words), "{said}");
    }
    let child = format!("/proc/{}/cmdline", fs::read_to_string(lab.path("child")).unwrap().trim());
    until("the command's child is dead", || fs::read(&child).unwrap_or_default().is_empty());
}
