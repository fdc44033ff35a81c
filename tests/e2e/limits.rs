//! Oversized, endless and deeply nested input is refused by the real programs, under a cap on memory and time.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::harness::*;

/// The time is the processor's, which a loaded machine does not stretch.
const CAPPED: &str = "timeout 120 prlimit --data=268435456 --cpu=10";
const JOB: &str = "1 0 0 600 1 -1 -1 1 600 -1 1 1 1 1 1 1 -1 -1";

/// `bomb` inflates to 5 GB, and the others are nested a hundred thousand deep.
fn write_hostile_files(directory: &Path) {
    let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    write!(member, "{JOB}\n;{}\n", " ".repeat(1_000_000)).unwrap();
    fs::write(directory.join("bomb"), member.finish().unwrap().repeat(5000)).unwrap();
    let deep = |head: &str, level: &str, tail: &str| format!("{head}{}{tail}", level.repeat(100_000));
    fs::write(directory.join("lists"), deep("a = ", "[", "")).unwrap();
    fs::write(directory.join("tables"), deep("a = ", "{a=", "")).unwrap();
    fs::write(directory.join("keys"), deep("", "a.", "a = 1")).unwrap();
    fs::write(directory.join("json"), deep("{\"meta\":", "[", "")).unwrap();
}

/// Runs `command` with each of the files in place of `%`. `/dev/stdin` is a line that never ends.
#[track_caller]
fn assert_each(directory: &Path, command: &str, code: i32, files: &[(&str, &str)]) {
    for (file, words) in files {
        let command = command.replace('%', file);
        let feed = "< <(tr '\\0' x </dev/zero 2>/dev/null)";
        let output = try_run(&format!("cd {}; {CAPPED} env {command} {feed}", directory.display()));
        let said = String::from_utf8_lossy(&output.stderr);
        let clear = said.contains(words) && said.len() < 2000;
        assert!(output.status.code() == Some(code) && clear, "{command}: {}: {said:.2000}", output.status);
    }
}

#[test]
fn files_past_their_limits_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let here = scratch.path();
    write_hostile_files(here);
    fs::write(here.join("policy"), policy("", "")).unwrap();
    fs::write(here.join("job.swf"), JOB).unwrap();
    let toml = |limit, packed| {
        let nested = ["lists", "tables", "keys"].map(|file| (file, "recurs"));
        [[("/dev/zero", limit), ("/dev/stdin", limit), ("bomb", packed)], nested].concat()
    };
    assert_each(here, &format!("{EBBTIDE} check --policy %"), 2, &toml("1 MiB", "1 MiB"));
    let simulate = format!("{EBBTIDE} simulate --policy policy");
    assert_each(here, &format!("{simulate} --trace job.swf --cloud %"), 2, &toml("4 MiB", "4 MiB"));
    assert_each(here, &format!("{simulate} %"), 2, &toml("4 MiB", "as TOML"));
    let yaml = [("/dev/zero", "4 MiB"), ("/dev/stdin", "4 MiB"), ("bomb", "UTF-8"), ("json", "32 levels")];
    assert_each(here, &format!("{EBBTIDE} import %"), 2, &yaml);
    let long = "over the limit";
    let traces = [("/dev/zero", long), ("-", long), ("bomb", long), ("json", "64 levels")];
    assert_each(here, &format!("{simulate} --trace %"), 2, &traces);
}

#[test]
fn the_service_outlives_bad_requests_and_a_bad_resume_file_loses_no_hook_call() {
    sandbox(policy("", ""), "", || {
        let here = Path::new(".");
        write_hostile_files(here);
        let service = run("cat $EBBTIDE_SANDBOX/service.pid");
        run(&format!("prlimit --pid {service} --data=536870912"));
        let files = [("/dev/zero", "32 MiB"), ("/dev/stdin", "32 MiB"), ("bomb", "JSON"), ("json", "JSON")];
        assert_each(here, "SLURM_RESUME_FILE=% ebbtide-resume other-1", 0, &files);
        until("every call has been heard", || events("--kind hook").len() == files.len());

        let file = |name| Box::new(fs::File::open(name).unwrap());
        let requests: [(Box<dyn Read>, &str); 4] = [
            (file("/dev/zero"), "1 MiB"),
            (Box::new(io::repeat(b'x')), "1 MiB"),
            (file("bomb"), "the request"),
            (file("json"), "does not understand"),
        ];
        for (mut request, words) in requests {
            let mut socket = UnixStream::connect(dir().join("state/control.sock")).unwrap();
            // It hangs up on one that is too long.
            let _ = io::copy(&mut request, &mut socket).and_then(|_| socket.write_all(b"\n"));
            let mut reply = Vec::new();
            let _ = socket.read_to_end(&mut reply);
            assert!(String::from_utf8_lossy(&reply).contains(words), "{}", reply.escape_ascii());
        }
        run("ebbtide status");
        assert_eq!(run("cat $EBBTIDE_SANDBOX/service.pid"), service);
    });
}
