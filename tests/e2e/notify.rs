//! Notifications, to real HTTP servers on loopback and to real commands.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::*;

pub const SECRET: &str = "T0-B0-s3cr3tpath";
/// As a status: the connection is left open, and never answered.
const HANG: u16 = 0;

/// A server that repeats the request's path in its reply, as error pages do.
#[derive(Default)]
pub struct Webhook {
    status: AtomicU16,
    /// Each body, with the status that it got.
    received: Mutex<Vec<(u16, Value)>>,
}

impl Webhook {
    /// Writes its URL to `file`.
    pub fn start(file: &str, status: u16) -> Arc<Webhook> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        run(&format!("umask 077; echo http://{}/{SECRET} >{file}", listener.local_addr().unwrap()));
        let hook = Arc::new(Webhook { status: status.into(), ..Webhook::default() });
        let server = hook.clone();
        std::thread::spawn(move || {
            let mut held = Vec::new();
            for stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let head: Vec<String> =
                    (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                assert_eq!(head[0], format!("POST /{SECRET} HTTP/1.1"));
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let body = serde_json::from_reader(reader.take(length.unwrap())).unwrap();
                let status = server.status.load(Ordering::SeqCst);
                server.received.lock().unwrap().push((status, body));
                match status {
                    HANG => held.push(stream),
                    _ => drop(write!(
                        &stream,
                        "HTTP/1.1 {status} {SECRET}\r\nconnection: close\r\n\r\n{SECRET}"
                    )),
                }
            }
        });
        hook
    }

    pub fn answered(&self, status: u16) -> Vec<Value> {
        let received = self.received.lock().unwrap();
        received.iter().filter(|one| one.0 == status).map(|one| one.1.clone()).collect()
    }
}

/// `HERE` stands for the test's directory.
pub fn destination(file: &str, rest: &str) -> String {
    format!("[[notify]]\nwebhook_file = 'HERE/{file}'\n{rest}\n")
}

/// Adds destinations to the running service's policy.
pub fn notify(tables: &str) {
    let here = std::env::current_dir().unwrap();
    edit_policy("[pool.a]", &format!("{}\n[pool.a]", tables.replace("HERE", here.to_str().unwrap())));
    run("ebbtide reload");
}

#[test]
fn a_tripped_breaker_is_told_once_to_each_destination_despite_failures_and_restarts() {
    let pool = "boot_timeout = '2s'\nbreaker = { failures = 1, trial_after = '1h' }";
    sandbox(policy("", pool), "[[template]]\nname = 'tmpl'\nnever_boots = true", || {
        let (stuck, flaky) = (Webhook::start("stuck.url", HANG), Webhook::start("flaky.url", 503));
        let (slack, other) = (Webhook::start("slack.url", 200), Webhook::start("other.url", 200));
        let tables = [
            destination("stuck.url", ""),
            destination("flaky.url", ""),
            destination("slack.url", "format = 'slack'\nkinds = ['breaker_open']"),
            destination("other.url", "kinds = ['budget_cap']"),
            "[[notify]]\ncommand = ['/usr/bin/tee', '-a', 'HERE/mail']".into(),
        ];
        notify(&tables.concat());
        sbatch("", "true");
        until("it has been retried", || flaky.answered(503).len() >= 2 && stuck.answered(HANG).len() == 1);
        let waiting = || run("jq '.waiting | length' $EBBTIDE_SANDBOX/state/notifications.json");
        until("the others have it", || waiting() == "2");

        kill_service();
        flaky.status.store(200, Ordering::SeqCst);
        stuck.status.store(200, Ordering::SeqCst);
        revive_service();
        until("nothing waits", || waiting() == "0");
        let [told] = &flaky.answered(200)[..] else { panic!("not told exactly once") };
        assert_eq!(
            (told, &told["kind"], &told["pool"]),
            (&flaky.answered(503)[0], &json!("breaker_open"), &json!("a"))
        );
        let subject = "t (sandbox), pool a: a breaker has tripped";
        assert!(matches!(&slack.answered(200)[..], [one] if text(&one["text"]).starts_with(subject)));
        assert_eq!((run("cat mail").matches(subject).count(), other.answered(200).len()), (1, 0));
        let log = fs::read_to_string(dir().join("service.log")).unwrap();
        assert!(log.contains("it answered 503") && !log.contains(SECRET), "{log}");
    });
}

#[test]
fn the_test_command_names_each_fault_and_never_the_url() {
    let scratch = tempfile::tempdir().unwrap();
    let here = scratch.path().display();
    let good = Webhook::start(&format!("{here}/good"), 204);
    let _gone = Webhook::start(&format!("{here}/gone"), 404);
    run(&format!(
        "cd {here}; install -m 644 good open; umask 077; echo {SECRET} >junk; echo http://127.0.0.1:9/{SECRET} >shut"
    ));
    let files = ["good", "gone", "open", "junk", "shut", "absent"].map(|file| destination(file, "")).concat();
    let mail =
        "[[notify]]\ncommand = ['/usr/bin/tee', 'HERE/{user} $(id)']\n[[notify]]\ncommand = ['/bin/false']";
    let ebbtide = |tables: &str, arguments: &str| {
        fs::write(format!("{here}/policy"), policy("", &tables.replace("HERE", &here.to_string()))).unwrap();
        let output = try_run(&format!("{EBBTIDE} --policy {here}/policy {arguments} 2>&1"));
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(!said.contains(SECRET), "{said}");
        (said, output.status.code().unwrap())
    };
    assert!(
        ebbtide(&files, "notify --dry-run").0.contains("good: not sent") && good.answered(204).is_empty()
    );
    let (said, code) = ebbtide(&(files + mail), "notify --user ana");
    let expected =
        ["sent", "404", "chmod 600", "not hold", "refused", "No such file", "sent", "exit status: 1"];
    assert_eq!((code, said.lines().count()), (1, expected.len()), "{said}");
    assert!(said.lines().zip(expected).all(|(line, words)| line.contains(words)), "{said}");
    assert_eq!(good.answered(204)[0]["user"], "ana");
    assert!(fs::read_to_string(format!("{here}/ana $(id)")).unwrap().contains("Owner: ana"));

    for key in ["webhook_file", "webhook"] {
        assert_eq!(ebbtide(&format!("[[notify]]\n{key} = 'https://127.0.0.1/{SECRET}'"), "check").1, 2);
    }
}

#[test]
fn a_job_s_owner_is_mailed_once_of_maintenance_even_if_the_service_restarts() {
    sandbox(policy("", "machine_type = 'g2-standard-4'"), "", || {
        let hook = Webhook::start("hook.url", 200);
        notify(
            &(destination("hook.url", "") + "[[notify]]\ncommand = ['/usr/bin/tee', '-a', 'HERE/to-{user}']"),
        );
        let id = hold_job("-w t-a-0 -t 1800");
        until_job(id, "RUNNING");
        post(json!({ "kind": "maintenance", "vm": "t-a-0", "starts_in": "20h", "lasts": "1h" }));
        let all_sent = || run("jq '.waiting | length' $EBBTIDE_SANDBOX/state/notifications.json") == "0";
        until("both are told", || hook.answered(200).len() == 2 && all_sent());
        kill_service();
        revive_service();
        until("the job is found again", || ebbtide("maintenance impact")["jobs"][0].is_object());
        pass_polls(2);
        post(json!({ "kind": "cancel-maintenance", "vm": "t-a-0" }));
        let kinds = || hook.answered(200).iter().map(|told| text(&told["kind"])).collect::<Vec<_>>();
        until("the end is told", || kinds().contains(&"maintenance_over".to_owned()));
        assert_eq!(kinds(), ["maintenance_announced", "job_at_risk", "maintenance_over"]);
        let mail = run("cat to-$(id -un)");
        println!("{mail}");
        assert!(
            mail.matches("Details:").count() == 1 && mail.contains(&format!("job {id} may not")),
            "{mail}"
        );
    });
}
