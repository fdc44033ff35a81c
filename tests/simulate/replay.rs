//! `ebbtide simulate` and `ebbtide faults`, as users run them: against right answers where those exist.

use std::fs;
use std::path::Path;
use std::process::Command;

use rayon::prelude::*;
use serde_json::Value;

use crate::site::*;

const XDMOD_COLUMNS: &str = "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,\
    End,Elapsed,ExitCode,State,NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName";

#[test]
fn textbook_waits_equal_the_reference_on_every_row() {
    let Some(expected) = shared("expected.csv") else { return };
    let rows: Vec<_> = csv::Reader::from_path(expected).unwrap().into_records().map(Result::unwrap).collect();
    assert_eq!(rows.len(), 8);
    rows.par_iter().for_each(|row| {
        let site = Site::new(&format!("node_count_static = {}", &row[1]));
        let found =
            site.json(&format!("--scheduler {} --cores-per-node 1", &row[2]), shared(&row[0]).as_deref());
        let keys = [
            "/jobs",
            "/skipped",
            "/wait_s/total",
            "/wait_s/mean",
            "/wait_s/max",
            "/bounded_slowdown_mean",
            "/makespan_s",
            "/node_s/busy",
        ];
        for (key, wanted) in keys.iter().zip(row.iter().skip(3)) {
            assert_eq!(
                number(found.pointer(key).unwrap()),
                wanted.parse::<f64>().unwrap(),
                "{key} of {row:?}"
            );
        }
        let whole_machine = row[1].parse::<f64>().unwrap() * number(&found["makespan_s"]);
        assert_eq!((number(&found["node_s"]["total"]), number(&found["boots"])), (whole_machine, 0.0));
    });
}

#[test]
fn boots_and_idle_time_equal_the_theory_at_each_timeout() {
    let Some(expected) = shared("expected-elastic.json") else { return };
    let expected: Value = serde_json::from_str(&fs::read_to_string(expected).unwrap()).unwrap();
    let logs = ["KTH-SP2.swf.gz", "NASA-iPSC-1993-3.1-cln.swf.gz"];
    let cases: Vec<_> = logs
        .iter()
        .flat_map(|log| expected[log]["timeouts"].as_array().unwrap().iter().map(move |row| (log, row)))
        .collect();
    assert_eq!(cases.len(), 8);
    cases.par_iter().for_each(|(log, row)| {
        let pool = format!("node_count_dynamic_max = 1000\nidle_timeout = '{}s'", row["timeout_s"]);
        let site = Site::new(&pool).with("cloud.toml", NO_DELAYS);
        let found =
            site.json("--cloud cloud.toml --scheduler easy --cores-per-node 1", shared(log).as_deref());
        let found =
            [&found["boots"], &found["node_s"]["idle"], &found["node_s"]["busy"], &found["wait_s"]["total"]];
        let wanted = [&row["boots"], &row["idle_node_s"], &expected[log]["busy_node_s"], &0.into()];
        assert_eq!(found.map(number), wanted.map(number), "{log} {row}");
    });
}

#[test]
fn maintenance_at_a_weeks_notice_costs_the_kth_log_no_job() {
    let Some(log) = shared("KTH-SP2.swf.gz") else { return };
    let scenario = format!("{ROOT}/simulations/responses-to-maintenance.toml --cores-per-node 1");
    let losses: Vec<[f64; 3]> = (["ahead", "nothing"].par_iter())
        .map(|variant| Site::new("").json(&format!("{scenario} --variant {variant}"), Some(&log)))
        .map(|found| [&found["requeues"], &found["failed"], &found["node_s"]["lost"]].map(number))
        .collect();
    assert!(losses[0] == [0.0; 3] && losses[1][0] > 50.0, "{losses:?}");
}

#[test]
fn a_learned_timeout_stays_near_perfect_foresight() {
    let Some(expected) = shared("expected-elastic.json") else { return };
    let expected: Value = serde_json::from_str(&fs::read_to_string(expected).unwrap()).unwrap();
    [("KTH-SP2.swf.gz", 1.15), ("NASA-iPSC-1993-3.1-cln.swf.gz", 1.50)].par_iter().for_each(|(log, most)| {
        let pool = "node_count_dynamic_max = 1000\nidle_timeout = 'auto'\nrestart_cost = '300s'";
        let site = Site::new(pool).with("cloud.toml", NO_DELAYS);
        let found =
            site.json("--cloud cloud.toml --scheduler easy --cores-per-node 1", shared(log).as_deref());
        let overhead = number(&found["node_s"]["idle"]) + 300.0 * number(&found["boots"]);
        let ratio = overhead / number(&expected[log]["offline_overhead_node_s"]);
        println!("{log}: {ratio:.4} times the optimum");
        assert!((1.0..=*most).contains(&ratio), "{log}: {ratio}");
    });
}

#[test]
fn waits_follow_erlang_c_within_five_percent() {
    let scenario = "policy = 'policy.toml'\nscheduler = 'fcfs'\nseed = 1\n\
                    [workload]\njobs = 1_000_000\njobs_per_hour = 8\nclass = [{ run.mean = '1h' }]";
    let site = Site::new("node_count_static = 10").with("erlang.toml", scenario);
    let (servers, load) = (10.0, 8.0);
    let blocking = (1..=10).fold(1.0, |blocking, k| load * blocking / (f64::from(k) + load * blocking));
    let wanted = blocking / (1.0 - load / servers * (1.0 - blocking)) * 3600.0 / (servers - load);
    let found = number(&site.json("erlang.toml", None)["wait_s"]["mean"]);
    assert!((wanted - 736.5).abs() < 0.1 && (found / wanted - 1.0).abs() < 0.05, "{found} against {wanted}");
}

#[test]
fn a_sacct_export_replays_to_its_own_node_seconds() {
    let Some(trace) = shared("xdmod-phillips.psv.gz") else { return };
    let site = Site::new("node_count_static = 64");
    let found =
        site.json(&format!("--scheduler fcfs --cores-per-node 1024 --columns {XDMOD_COLUMNS}"), Some(&trace));
    assert_eq!(
        [&found["jobs"], &found["skipped"], &found["node_s"]["busy"]].map(number),
        [4024.0, 261.0, 4_841_527.0]
    );
}

/// `UPDATE_GOLDEN=1` writes the results instead.
#[test]
fn every_scenario_gives_its_golden_result() {
    let files = fs::read_dir(Path::new(ROOT).join("simulations")).unwrap().map(|entry| entry.unwrap().path());
    let scenarios: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|ending| ending == "toml")).collect();
    assert!(scenarios.len() >= 3);
    for scenario in scenarios {
        let output =
            Command::new(env!("CARGO_BIN_EXE_ebbtide")).arg("simulate").arg(&scenario).output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let (golden, found) = (scenario.with_extension("out"), String::from_utf8(output.stdout).unwrap());
        if std::env::var_os("UPDATE_GOLDEN").is_some() {
            fs::write(&golden, &found).unwrap();
        }
        assert!(found == fs::read_to_string(&golden).unwrap(), "{} has become:\n{found}", golden.display());
    }
}

#[test]
fn the_same_seed_gives_the_same_bytes_and_the_parts_sum_to_the_total() {
    let site = Site::new(SPOT_POOL).with("small.toml", SMALL);
    let [first, again, other] =
        [7, 7, 8].map(|seed| site.run(&format!("simulate small.toml --json --seed {seed}"), None).stdout);
    assert!(first == again && first != other);
    let summary: Value = serde_json::from_slice(&first).unwrap();
    for parts in [&summary["node_s"], &summary["cost_usd"]] {
        let all: f64 = parts.as_object().unwrap().values().map(number).sum();
        assert!(
            number(&parts["lost"]) > 0.0 && (all - 2.0 * number(&parts["total"])).abs() < 1e-6,
            "{parts}"
        );
    }
}

#[test]
fn the_csv_has_a_row_for_each_job_and_agrees_with_the_summary() {
    let site = Site::new(SPOT_POOL).with("small.toml", SMALL);
    let summary = site.json("small.toml --csv jobs.csv", None);
    let mut reader = csv::Reader::from_path(site.path("jobs.csv")).unwrap();
    let column = reader.headers().unwrap().iter().position(|name| name == "wait_s").unwrap();
    let waits: Vec<f64> = reader.records().map(|row| row.unwrap()[column].parse().unwrap()).collect();
    assert_eq!(waits.len(), 200);
    assert!((waits.iter().sum::<f64>() - number(&summary["wait_s"]["total"])).abs() < 1e-3);
}

#[test]
fn variants_change_a_policy_file_and_slurms_settings() {
    let variants = "[variant.plain]\n[variant.warm]\npolicy.pool.a.idle_timeout = '1h'\n\
                    [variant.brisk]\nslurm = { bf_interval = '1s', sched_interval = '1s', batch_sched_delay = '0s' }";
    let site = Site::new(SPOT_POOL).with("small.toml", &format!("{SMALL}{variants}"));
    let all = site.json("small.toml", None);
    let [plain, warm, brisk] = [0, 1, 2].map(|index| &all["variants"][index]);
    assert!(warm["name"] == "warm" && number(&warm["boots"]) < number(&plain["boots"]));
    assert_ne!(brisk["wait_s"], plain["wait_s"]);
    assert_eq!(site.json("small.toml --variant warm", None)["cost_usd"], warm["cost_usd"]);
    assert!(site.refusal("simulate small.toml --csv jobs.csv").contains("plain, warm, brisk"));
}

#[test]
fn bad_input_exits_with_2_and_names_cause_and_cure() {
    let site = Site::new("node_count_dynamic_max = 1")
        .with("wide.swf", "1 0 0 60 999 -1 -1 999 60 -1 1 1 1 1 1 1 -1 -1\n")
        .with("typo.toml", &format!("{SMALL}[slurm]\nbf_intervall = '1s'"))
        .with("no-jobs.toml", "policy = 'policy.toml'")
        .with("small.toml", SMALL)
        .with(
            "flex.toml",
            &policy("node_count_static = 1\ncapacity = [{ kind = 'flex-start' }]")
                .replace("c2-standard-60", "h4d-standard-192"),
        );
    for (arguments, words) in [
        ("simulate", "--trace"),
        ("simulate --trace absent.swf", "absent.swf"),
        ("simulate --trace wide.swf", "too large"),
        ("simulate wide.swf", "--trace"),
        ("simulate typo.toml", "bf_intervall"),
        ("simulate no-jobs.toml", "[workload]"),
        ("simulate small.toml --policy flex.toml", "price = { flex_start = … }` in [pool.a]"),
        ("simulate small.toml --cores-per-node 0", "zero"),
        ("faults --seeds 9..3", "0..10000"),
    ] {
        let message = site.refusal(arguments);
        assert!(message.contains(words), "{arguments}: {message}");
    }
}

#[test]
fn two_thousand_fault_seeds_pass_and_reach_everything() {
    let output = Site::new("").run("faults --seeds 0..2000", None);
    let [report, problem] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && report.ends_with("2000 of 2000 seeds passed\n"), "{report}{problem}");
}
