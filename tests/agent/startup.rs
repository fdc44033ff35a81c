//! The files in `systemd/`. The start-up script installs under a scratch root, with scripts for the system's tools.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use serde_json::json;

use crate::harness::*;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/systemd");
const PROGRAM: &str = env!("CARGO_BIN_EXE_ebbtide");

#[test]
fn the_units_pass_systemd_analyze() {
    if Command::new("systemd-analyze").arg("--version").output().is_err() {
        return eprintln!("skipped: systemd-analyze is not installed");
    }
    let directory = tempfile::tempdir().unwrap();
    let units = ["ebbtide-agent.service", "ebbtide-agent-boot.service"].map(|name| {
        let text = fs::read_to_string(format!("{FILES}/{name}")).unwrap();
        fs::write(directory.path().join(name), text).unwrap();
        directory.path().join(name)
    });
    let output = Command::new("systemd-analyze").arg("verify").args(units).output().unwrap();
    assert!(output.status.success() && !printed(&output).contains("ebbtide"), "{}", printed(&output));
}

#[test]
fn the_start_up_script_fetches_the_key_and_starts_a_gated_slurmd_last() {
    let lab = Lab::start();
    lab.create_vm("");
    let key = noise(1024);
    lab.json(lab.upload("keys/munge key", &key));
    lab.event(json!({"kind": "bucket", "name": "lab", "access": "token"}));
    let bin = lab.path("root/usr/local/bin");
    fs::create_dir_all(&bin).unwrap();
    symlink(PROGRAM, bin.join("ebbtide")).unwrap();
    let job_script = lab.path("root/usr/bin/ebbtide-agent-job");
    fs::create_dir(job_script.parent().unwrap()).unwrap();
    fs::write(job_script, "").unwrap();
    for tool in ["systemctl", "chown", "slurmd", "scancel", "munged", "mdadm", "mkfs.ext4", "apt-get"] {
        fs::write(bin.join(tool), "#!/bin/sh\necho \"${0##*/} $*\" >>log\n").unwrap();
        fs::set_permissions(bin.join(tool), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let mut script = Command::new(format!("{FILES}/node-startup.sh"));
    script.current_dir(lab.path("")).env_clear().env("DESTDIR", lab.path("root"));
    script.envs(lab.ebbtide(&[]).get_envs().filter_map(|(key, value)| Some((key, value?))));
    fail(&mut script, 1, "add the metadata item munge-key");
    lab.restart();

    let items = [
        ("munge-key", "gs://lab/keys/munge key"),
        ("slurm-controller", "ctl:6817"),
        ("site-script", "ebbtide agent mark mounts; echo site >>log"),
    ];
    for (key, value) in items {
        lab.event(json!({"kind": "metadata", "vm": NODE, "key": key, "value": value}));
    }
    succeed(&mut script);
    let installed = lab.path("root/etc/munge/munge.key");
    assert!(fs::read(&installed).unwrap() == key && fs::metadata(installed).unwrap().mode() & 0o777 == 0o400);
    let unit = fs::read_to_string(lab.path("root/etc/systemd/system/slurmd.service.d/ebbtide.conf")).unwrap();
    assert!(unit.contains("Requires=ebbtide-agent-boot.service") && unit.contains("--conf-server ctl:6817"));
    assert!(unit.contains("\nWants=munge.service\n") && !unit.contains("boot.service munge"), "{unit}");
    let link = fs::read_link(bin.join("ebbtide-agent-job")).unwrap();
    assert_eq!(link.to_str(), Some("/usr/bin/ebbtide-agent-job"));
    let log = fs::read_to_string(lab.path("log")).unwrap();
    assert!(log.ends_with("munge.service\nsite\nsystemctl restart slurmd.service\n"), "{log}");
    let marks = lab.local_report().marks.into_iter().map(|mark| mark.name);
    assert_eq!(Vec::from_iter(marks), ["install", "configure", "site", "mounts"]);
}
