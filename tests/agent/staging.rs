//! `ebbtide stage`, from the emulator's Cloud Storage and from directories.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use ebbtide::agent::stage::CHUNK_BYTES;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::*;

const SET: &str = "gs://lab/set";
const CHUNK: usize = CHUNK_BYTES as usize;

fn lab_with(files: &Tree) -> Lab {
    let lab = Lab::start();
    lab.put(files);
    lab
}

#[track_caller]
fn assert_fails(lab: &Lab, outcome: &Value, cause: &str) {
    assert_eq!(outcome["failure"]["cause"], cause, "{outcome}");
    assert_eq!(fs::read_dir(lab.path("")).unwrap().count(), 0, "it left a work directory");
}

#[test]
fn pages_of_large_empty_gzip_and_oddly_named_objects_arrive_byte_for_byte() {
    let mut files =
        tree(&[("a/b/c", 9), ("big", CHUNK + 7), ("empty", 0), ("é %2F?#+\t\\..", 5), ("-rf", 1)]);
    let lab = lab_with(&files);
    files.insert("text".into(), b"line\n".repeat(99_999));
    lab.json(lab.upload("set/text", &gzip(&files["text"])).query(&[("contentEncoding", "gzip")]));
    for other in ["set/", "set/folder/", "settle"] {
        lab.json(lab.upload(other, b""));
    }
    lab.event(json!({"kind": "bucket", "name": "lab", "page_size": 2}));
    assert_eq!(lab.stage(SET, &[])["files"], 6);
    assert_holds(&lab.path("out"), &files);
    assert!(lab.path("out/folder").is_dir() && lab.count("listings") == 4);
    assert_eq!(lab.stage(SET, &["--verify"])["changed"], false);
}

#[test]
fn a_refresh_fetches_only_what_changed_and_a_dry_run_nothing() {
    let mut files = tree(&[("kept", 1000), ("replaced", 200), ("gone/x", 30)]);
    let lab = lab_with(&files);
    assert_eq!(lab.stage(SET, &["--dry-run"])["fetched_bytes"], 1230);
    assert_eq!((fs::read_dir(lab.path("")).unwrap().count(), lab.count("downloads")), (0, 0));
    let first = lab.stage(SET, &[]);
    assert_eq!(lab.stage(SET, &[])["version"], first["version"]);
    let changes = tree(&[("replaced", 201), ("gone", 4)]);
    lab.put(&changes);
    lab.send(lab.request(Method::DELETE, "/storage/v1/b/lab/o/set%2Fgone%2Fx"));
    assert_eq!(lab.stage(SET, &["--dry-run"])["fetched_bytes"], 205);
    assert_holds(&lab.path("out"), &files);
    assert_ne!(lab.stage(SET, &[])["version"], first["version"]);
    files.remove("gone/x");
    files.extend(changes);
    assert_holds(&lab.path("out"), &files);
    assert_eq!(lab.count("bytes_downloaded"), 1230 + 205);
    assert!(!lab.path(".out.ebbtide/1").exists());
}

#[test]
fn cut_connections_and_server_errors_are_ridden_out() {
    let mut files = tree(&[("plain", 900_000)]);
    let lab = lab_with(&files);
    files.insert("zipped".into(), noise(700_000));
    lab.json(lab.upload("set/zipped", &gzip(&files["zipped"])).query(&[("contentEncoding", "gzip")]));
    lab.event(
        json!({"kind": "download", "how": "cut", "object": "plain", "after_bytes": 200_000, "count": 3}),
    );
    lab.event(json!({"kind": "download", "how": "cut", "object": "zipped", "after_bytes": 5000, "count": 3}));
    lab.event(json!({"kind": "fail", "path": "/b/lab/o", "count": 2}));
    lab.event(json!({"kind": "fail", "path": "plain", "status": 429}));
    let outcome = lab.stage(SET, &[]);
    assert_holds(&lab.path("out"), &files);
    assert_eq!((&outcome["fetched_bytes"], lab.count("downloads")), (&outcome["bytes"], 8));
}

#[test]
fn corruption_is_fetched_again_and_never_published() {
    for size in [100, CHUNK + 1] {
        let files = tree(&[("file", size)]);
        let lab = lab_with(&files);
        lab.event(json!({"kind": "download", "how": "corrupt", "after_bytes": 50, "count": 99}));
        assert_fails(&lab, &lab.stage(SET, &[]), "checksum");
        lab.event(json!({"kind": "release"}));
        lab.event(json!({"kind": "download", "how": "corrupt"}));
        lab.stage(SET, &[]);
        assert_holds(&lab.path("out"), &files);
    }
}

#[test]
fn an_object_replaced_in_mid_transfer_is_never_mixed_with_its_successor() {
    let lab = lab_with(&tree(&[("file", CHUNK + 100)]));
    lab.event(json!({"kind": "download", "how": "hold", "after_bytes": 10}));
    let mut staging = Running::start(&mut lab.ebbtide(&["stage", SET, "out", "--parallelism", "1"]));
    until("the first chunk is held", || lab.count("held") == 1);
    let newer = tree(&[("file", CHUNK + 101)]);
    lab.put(&newer);
    lab.event(json!({"kind": "release"}));
    assert!(staging.0.wait().unwrap().success());
    assert_holds(&lab.path("out"), &newer);
    let calls = lab.get("/emulator/calls");
    assert!(
        calls.as_array().unwrap().iter().any(|call| call["status"] == 404),
        "the generation was not pinned"
    );
}

/// Kills a transfer of `a` and the five chunks of `big`, with two chunks done and two in flight.
fn kill_in_mid_transfer() -> (Lab, Tree) {
    let files = tree(&[("a", 1000), ("big", 4 * CHUNK + 9)]);
    let lab = lab_with(&files);
    lab.event(json!({"kind": "download", "how": "hold", "object": "big", "skip": 2, "count": 2, "after_bytes": 999}));
    let staging = Running::start(&mut lab.ebbtide(&["stage", SET, "out", "--parallelism", "2"]));
    until("both transfers are held", || lab.count("held") == 2);
    drop(staging);
    until("the server sees the hang-ups", || lab.count("held") == 0);
    assert!(!lab.path("out").exists());
    assert_eq!(fs::metadata(lab.path(".out.ebbtide/1")).unwrap().mode() & 0o77, 0);
    (lab, files)
}

#[test]
fn kill_9_loses_only_the_chunks_in_flight() {
    let (lab, files) = kill_in_mid_transfer();
    let outcome = lab.stage(SET, &[]);
    assert_holds(&lab.path("out"), &files);
    assert_eq!(outcome["fetched_bytes"], 2 * CHUNK + 9);
    assert_eq!(lab.count("bytes_downloaded"), outcome["bytes"].as_u64().unwrap() + 2 * 999);
}

#[test]
fn an_outage_keeps_what_was_fetched_and_any_other_failure_does_not() {
    let (lab, files) = kill_in_mid_transfer();
    lab.event(json!({"kind": "fail", "path": "/storage/", "count": 1}));
    let failure = &lab.stage(SET, &["--patience", "0s"])["failure"];
    assert!(failure["cause"] == "unreachable" && failure.to_string().contains("resumes"), "{failure}");
    assert_eq!(lab.stage(SET, &[])["fetched_bytes"], 2 * CHUNK + 9);

    lab.put(&tree(&[("new", 100)]));
    lab.event(json!({"kind": "download", "how": "corrupt", "count": 99}));
    assert_eq!(lab.stage(SET, &[])["failure"]["cause"], "checksum");
    assert!(!lab.path(".out.ebbtide/2").exists() && !lab.path(".out.ebbtide/manifests/2.db").exists());
    assert_holds(&lab.path("out"), &files);
}

#[test]
fn a_staging_that_waited_for_one_that_fails_still_succeeds() {
    let (lab, files) = (lab_with(&tree(&[("big", CHUNK + 1)])), tree(&[("other", 7)]));
    write_tree(&lab.path("in"), &files);
    lab.event(json!({"kind": "download", "how": "hold"}));
    let mut first = Running::start(&mut lab.ebbtide(&["stage", SET, "out", "--parallelism", "1"]));
    until("the first is held", || lab.count("held") == 1);
    let mut second = Running::start(&mut lab.ebbtide(&["stage", "in", "out"]));
    let waiter = format!(" {} ", second.0.id());
    until("the second waits for the lock", || fs::read_to_string("/proc/locks").unwrap().contains(&waiter));
    lab.event(json!({"kind": "bucket", "name": "lab", "access": "denied"}));
    lab.event(json!({"kind": "release"}));
    assert!(!first.0.wait().unwrap().success() && second.0.wait().unwrap().success());
    assert_holds(&lab.path("out"), &files);
}

#[test]
fn a_chunk_that_a_power_cut_lost_is_fetched_again() {
    let (lab, files) = kill_in_mid_transfer();
    damage(&lab.path(".out.ebbtide/1/big"));
    let manifest = rusqlite::Connection::open(lab.path(".out.ebbtide/manifests/1.db")).unwrap();
    manifest.execute("UPDATE notes SET value = 'an earlier boot' WHERE key = 'boot'", []).unwrap();
    drop(manifest);
    assert_eq!(lab.stage(SET, &[])["fetched_bytes"], 3 * CHUNK + 9);
    assert_holds(&lab.path("out"), &files);
}

#[test]
fn names_that_would_leave_the_directory_refuse_the_dataset() {
    let long = "x".repeat(256);
    for name in
        ["../escape", "a/../../../escape", "/escape", "a//b", "./a", "../", "nul\0", "good/child", &long]
    {
        let lab = lab_with(&tree(&[("good", 1), (name, 1)]));
        assert_fails(&lab, &lab.stage(SET, &[]), "bad_name");
        assert_eq!(lab.count("downloads"), 0, "{name}");
    }
}

#[test]
fn each_failure_of_the_source_has_its_cause() {
    let lab = lab_with(&tree(&[("file", 10)]));
    for missing in ["gs://absent/set", "gs://lab/absent", "absent"] {
        assert_fails(&lab, &lab.stage(missing, &[]), "missing_source");
    }
    for access in ["denied", "list-only", "token"] {
        lab.event(json!({"kind": "bucket", "name": "lab", "access": access}));
        assert_fails(&lab, &lab.stage(SET, &[]), "denied");
    }
    lab.event(json!({"kind": "fail", "path": "/storage/", "count": 999}));
    assert_fails(&lab, &lab.stage(SET, &["--patience", "0s"]), "unreachable");
}

#[test]
fn the_cause_of_a_failed_connection_fits_in_a_drains_reason() {
    let lab = lab_with(&tree(&[("file", 1)]));
    let mut stage = lab.ebbtide(&["stage", SET, "out", "--patience", "0s"]);
    let said = stage.env("STORAGE_EMULATOR_HOST", "127.0.0.1:9").output().unwrap().stderr;
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("cannot reach 127.0.0.1: Connection refused") && said.len() < 160, "{said}");
}

#[test]
fn bad_usage_exits_with_2_and_touches_nothing() {
    let (lab, mine) = (Lab::start(), tree(&[("mine", 3)]));
    write_tree(&lab.path("full"), &mine);
    fail(&mut lab.ebbtide(&["stage", SET, "full"]), 2, "new or empty directory");
    fail(&mut lab.ebbtide(&["stage", "full", "full/copy"]), 2, "into itself");
    fail(&mut lab.ebbtide(&["stage", "s3://lab", "out"]), 2, "gs://BUCKET");
    assert_holds(&lab.path("full"), &mine);
    assert_eq!(fs::read_dir(lab.path("")).unwrap().count(), 1);
}

#[test]
fn a_directory_keeps_its_links_and_modes_and_an_edit_of_equal_size_is_seen() {
    let (lab, mut files) = (Lab::start(), tree(&[("bin/tool", 70), ("big", CHUNK + 3), ("secret", 8)]));
    files.extend((0..1500).map(|index| (format!("many/{index}"), noise(index % 50))));
    write_tree(&lab.path("in"), &files);
    fs::set_permissions(lab.path("in/bin/tool"), PermissionsExt::from_mode(0o4755)).unwrap();
    fs::set_permissions(lab.path("in/secret"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("..", lab.path("in/up")).unwrap();
    fs::create_dir(lab.path("out")).unwrap();
    lab.stage("in", &[]);
    assert_holds(&lab.path("out"), &files);
    let facts = |name: &str| fs::metadata(lab.path(name)).unwrap();
    assert_eq!(["out/bin/tool", "out/secret"].map(|name| facts(name).mode() & 0o7777), [0o555, 0o440]);
    assert_eq!(fs::read_link(lab.path("out/up")).unwrap().to_str(), Some(".."));
    let modified = facts("in/secret").modified().unwrap();
    assert_eq!(facts("out/secret").modified().unwrap(), modified);
    files.insert("secret".into(), b"8 others".into());
    fs::write(lab.path("in/secret"), &files["secret"]).unwrap();
    fs::File::open(lab.path("in/secret")).unwrap().set_modified(modified).unwrap();
    assert_eq!(lab.stage("in", &[])["fetched_bytes"], 8);
    assert_holds(&lab.path("out"), &files);
}

#[test]
fn a_manifest_in_another_format_is_not_believed() {
    let files = tree(&[("file", 10)]);
    let lab = lab_with(&files);
    lab.stage(SET, &[]);
    let manifest = rusqlite::Connection::open(lab.path(".out.ebbtide/manifests/1.db")).unwrap();
    manifest.execute_batch("PRAGMA user_version = 2").unwrap();
    drop(manifest);
    assert_eq!(lab.stage(SET, &[])["fetched_bytes"], 10);
    fs::write(lab.path(".out.ebbtide/manifests/2.db"), noise(9000)).unwrap();
    assert_eq!(lab.stage(SET, &[])["fetched_bytes"], 10);
    assert_holds(&lab.path("out"), &files);
}
