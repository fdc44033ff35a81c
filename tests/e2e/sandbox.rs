//! The sandbox itself, seen from outside.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::harness::*;

#[test]
fn it_exits_with_the_commands_status_and_has_only_loopback() {
    let output = try_run(&format!("{EBBTIDE} sandbox -- sh -c 'ip -o link | cut -d: -f2; exit 7'"));
    assert_eq!((String::from_utf8_lossy(&output.stdout).trim(), output.status.code()), ("lo", Some(7)));
}

#[test]
fn no_process_outlives_it_however_it_is_stopped() {
    for (signal, code) in [("INT", Some(130)), ("TERM", Some(143)), ("KILL", None)] {
        let script =
            "sbatch -Q -o /dev/null --wrap 'setsid sleep 999'; srun true; echo $EBBTIDE_SANDBOX; sleep 999";
        let mut child = Command::new(EBBTIDE)
            .args(["sandbox", "--", "sh", "-c", script])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let dir = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let members = || run(&format!("grep -lsz '^SLURM_CONF={dir}/' /proc/[0-9]*/environ | wc -l || true"));
        assert!(members().parse::<u32>().unwrap() > 5);
        run(&format!("kill -{signal} {}", child.id()));
        assert_eq!(child.wait().unwrap().code(), code);
        until("its processes have gone", || members() == "0");
        assert!(code.is_none() || !std::path::Path::new(&dir).exists());
        let _ = std::fs::remove_dir_all(dir);
    }
}

#[test]
fn it_works_for_an_ordinary_user() {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let at = dir.path().display();
    run(&format!("chmod 755 {at}; cp {EBBTIDE}{{,-agent,-resume,-suspend,-resume-fail,-prolog}} {at}"));
    let user = if run("id -u") == "0" { "setpriv --reuid=65534 --regid=65534 --clear-groups" } else { "" };
    let said = run(&format!(
        "cd {at}; {user} ./ebbtide sandbox -- srun -N2 sh -c 'echo $(hostname) $(id -u) $(cut -d. -f1 /proc/uptime)' | sort"
    ));
    let words: Vec<&str> = said.split_whitespace().collect();
    assert!(words[0] == "demo-cpu-0" && words[3] == "demo-cpu-1" && words[1] != "0", "{said}");
    if try_run("test -e /proc/self/ns/time").status.success() {
        assert!(words[2].parse::<u32>().unwrap() < 60, "the VM has the host's uptime: {said}");
    }
}
