//! `doctor --live --all` on the emulator, beside a running cluster.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

const FLEX_POOL: &str = "idle_timeout = \"10h\"\n[pool.g]\nmachine_type = \"g2-standard-48\"\ninstance_template = \"gpu\"\n\
    zones = [\"us-central1-a\"]\nnode_count_dynamic_max = 1\ncapacity = [{ kind = \"flex-start\" }]";
const QUICK: &str =
    "[timing]\nprovision = \"50ms\"\ndelete = \"50ms\"\npreemption_notice = \"10ms\"\nflex_wait = \"1h\"";

/// Runs it, and calls `on_line` with each line of its progress and its process id.
fn doctor(options: &str, mut on_line: impl FnMut(&str, u32)) -> Value {
    let mut command = Command::new("ebbtide");
    command.args(["doctor", "--live", "--all", "--yes", "--json"]).args(options.split_whitespace());
    let out = fs::File::create("report.json").unwrap();
    let mut child = command.stdout(out).stderr(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap) {
        println!("{line}");
        on_line(&line, child.id());
    }
    let code = child.wait().unwrap().code();
    let report: Value = serde_json::from_str(&fs::read_to_string("report.json").unwrap()).unwrap();
    println!("{report:#}");
    assert_eq!(code, Some(i32::from(report["ok"] == false)));
    report
}

fn grant(line: &str, _: u32) {
    if line.starts_with("Waiting for Google") {
        post(json!({ "kind": "grant" }));
    }
}

fn with_verdict(report: &Value, verdict: &str) -> String {
    let rows = report["claims"]["rows"].as_array().unwrap().iter().filter(|row| row["verdict"] == verdict);
    rows.map(|row| text(&row["name"])).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_only(nodes: &[&str]) {
    assert_eq!(
        emulator("resources"),
        json!({ "vms": nodes, "groups": [], "requests": [], "templates": [], "policies": [] })
    );
    let url = "$EBBTIDE_EMULATOR/compute/v1/projects/lab/zones/us-central1-a/reservations";
    assert!(!run(&format!("curl -sSf -H 'authorization: Bearer x' {url}")).contains("doctor-"));
}

#[test]
fn every_claim_that_can_be_tried_is_confirmed_and_the_cluster_is_left_alone() {
    sandbox(policy("poll_interval = \"400ms\"", FLEX_POOL), QUICK, || {
        hide_systemd();
        let theirs = hold_job("-p a");
        until_job(theirs, "RUNNING");
        let offer = run("echo n | ebbtide doctor --live --all 2>&1");
        assert!(
            offer.contains("e2-micro VMs (on-demand)") && offer.contains("g2-standard-4 VMs (flex-start)"),
            "{offer}"
        );
        let plan = run("ebbtide doctor --live --all --yes --dry-run --record unwritten");
        assert!(plan.contains("not tried     create: ") && !fs::exists("unwritten").unwrap(), "{plan}");
        for options in
            ["</dev/null", "--yes --max-cost -1", "--yes --max-cost NaN", "--yes --record no/such/file"]
        {
            assert_eq!(refused(&format!("ebbtide doctor --live --all {options}")).1, 2);
        }
        assert!(calls("POST", "instanceTemplates").is_empty());

        let report = doctor("--record replies.jsonl", grant);
        let untried = "least-count outage reservation-early request-memory rate-quotas maintenance-state \
            maintenance-notice power-button faulty-host permissions";
        assert_eq!((with_verdict(&report, "not-tried").as_str(), &report["findings"]), (untried, &json!([])));
        assert_only(&["t-a-0"]);
        assert_eq!(
            (ebbtide("status")["strays"].as_array().map_or(0, Vec::len), lifetimes()[0]["boots"].as_u64()),
            (0, Some(1))
        );
        finish(theirs);
        assert_eq!(restarts(theirs), 0);

        // Google would delete each VM by itself, and no more were made than the offer said.
        let exchanges = emulator("exchanges");
        let made = exchanges
            .as_array()
            .unwrap()
            .iter()
            .filter(|call| text(&call["url"]).contains("/instanceTemplates?"));
        assert!(made.filter(|call| call["method"] == "POST").all(|call| {
            let properties = &call["request"]["properties"];
            let is_limited = properties["scheduling"]["maxRunDuration"].is_object();
            properties["serviceAccounts"].is_null()
                && (is_limited || properties["machineType"] == "g2-standard-4")
        }));
        for machine_type in ["e2-micro", "g2-standard-4"] {
            let stated =
                offer.split(&format!(" {machine_type} VMs")).next().unwrap().rsplit(' ').next().unwrap();
            let count = lifetimes().iter().filter(|vm| vm["machine_type"] == machine_type).count();
            assert!((1..=stated.parse().unwrap()).contains(&count), "{count} of {stated}");
        }

        let recording = fs::read_to_string("replies.jsonl").unwrap();
        for private in [
            "projects/lab",
            "emulator-token",
            "gserviceaccount",
            "ebbtide-emulator",
            "site start-up",
            "t-a-0",
        ] {
            assert!(!recording.contains(private), "{private}");
        }
        let lines: Vec<Value> = recording.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(lines.iter().all(|line| line.as_object().unwrap().len() == 5 && line["body"].is_object()));
        let bulk = lines.iter().find(|line| text(&line["url"]).contains("/bulkInsert")).unwrap();
        assert!(
            text(&bulk["url"])
                .starts_with("https://compute.googleapis.com/compute/v1/projects/example-project/")
        );
        assert_eq!(
            (&bulk["method"], &bulk["status"], text(&bulk["source"]).ends_with("/create")),
            (&json!("POST"), &json!(200), true)
        );
    });
}

#[test]
fn a_service_that_behaves_otherwise_contradicts_just_those_claims() {
    sandbox(policy("poll_interval = \"400ms\"", FLEX_POOL), &QUICK.replace("1h", "0s"), || {
        hide_systemd();
        kill_service();
        let ways =
            ["refuses-ids", "ignores-nulls", "refuses-named-instances", "rewords-reservations", "hides-beta"];
        post(json!({ "kind": "deviate", "ways": ways }));
        let report = doctor("", grant);
        let expected = "reset stock reservation-absent reservation-full id-for-name named-instances null-override reservation-mode";
        assert_eq!(with_verdict(&report, "contradicted"), expected);
        assert!(report["findings"].to_string().contains("Compute Engine contradicts `id-for-name`"));
        assert_only(&[]);

        for (way, expected) in [
            ("forgets-request-ids", "request-id operation-filters"),
            ("refuses-time-filters", "create foreign-vm resolve operation-filters"),
        ] {
            post(json!({ "kind": "deviate", "ways": [way] }));
            // That leaves out flex-start.
            let report = doctor("--max-cost 0.4", grant);
            assert_eq!(with_verdict(&report, "contradicted"), expected);
            assert_only(&[]);
        }
    });
}

#[test]
fn it_stays_under_its_cost_and_leaves_nothing_after_a_shortage_or_an_interruption() {
    sandbox(policy("poll_interval = \"400ms\"", FLEX_POOL), QUICK, || {
        hide_systemd();
        let free = doctor("--max-cost 0", grant);
        assert_eq!((with_verdict(&free, "confirmed").as_str(), lifetimes().len()), ("partial-success", 0));
        let cheap = doctor("--max-cost 0.01", grant);
        let bound = cheap["claims"]["max_cost_usd"].as_f64().unwrap();
        assert!(bound > 0.0 && bound <= 0.01 && (1..=3).contains(&lifetimes().len()));
        assert!(cheap.to_string().contains("it needs a --max-cost of "));

        post(json!({ "kind": "stock", "zone": "us-central1-a", "capacity": "on-demand", "count": 0 }));
        let short = doctor("--max-cost 0.008", grant);
        assert!(
            with_verdict(&short, "contradicted").is_empty()
                && short["findings"].to_string().contains("could not be tried")
        );
        post(json!({ "kind": "stock", "zone": "us-central1-a", "capacity": "on-demand", "count": 100 }));
        assert_only(&[]);

        // The first comes while a create is in flight, the second in a reservation, and the third in the queue.
        for (signal, moment, path) in [
            ("INT", "Trying create", "bulkInsert"),
            ("TERM", "Trying reset", "/reservations"),
            ("INT", "Waiting for", ""),
        ] {
            let report = doctor("", |line, process| {
                if line.starts_with("This tries") && signal == "INT" && !path.is_empty()
                    || line.starts_with(moment) && signal == "TERM"
                {
                    post(json!({ "kind": "stall", "method": "POST", "path": path, "when": "after" }));
                }
                if line.starts_with(moment) {
                    until("a call is in flight", || path.is_empty() || emulator("stalled") != json!([]));
                    run(&format!("kill -{signal} {process}"));
                } else if line.starts_with("Stopping") {
                    post(json!({ "kind": "release" }));
                }
            });
            assert!(
                report["findings"].to_string().contains("was interrupted")
                    && with_verdict(&report, "contradicted").is_empty()
            );
            assert_only(&[]);
        }

        post(
            json!({ "kind": "fail", "method": "DELETE", "path": "/instances/", "status": 403, "count": 100 }),
        );
        let stuck = doctor("", grant);
        let left = &stuck["claims"]["left"][0];
        assert!(
            text(&left["delete_with"]).starts_with(&format!("gcloud compute instances delete {} ", vms()[0]))
        );
        assert_eq!((with_verdict(&stuck, "confirmed").as_str(), vms().len()), ("create", 2));
    });
}
