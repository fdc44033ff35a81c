//! Sweeps, `ebbtide compare` and `--compare-actual`.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::site::*;

fn site() -> Site {
    Site::new(SPOT_POOL).with("small.toml", &SMALL.replace("jobs = 200", "jobs = 60"))
}

#[test]
fn each_run_of_a_sweep_equals_the_same_inputs_run_alone() {
    let site = site().with("warm.toml", &policy(&format!("{SPOT_POOL}\nidle_timeout = '1h'")));
    let sweep = site.json("small.toml --sweep idle=0s,1h --sweep timing.boot=5s,4m --seeds 2 --seed 7", None);
    let row = &sweep["results"][3];
    assert_eq!(row["name"], "idle=1h timing.boot=4m");
    let site = site.with("cloud.toml", "timing.boot = '4m'\nfaults.spot_lifetime = '3h'");
    let alone = [7, 8].map(|seed| {
        site.json(&format!("small.toml --policy warm.toml --cloud cloud.toml --seed {seed}"), None)
    });
    assert_eq!(row["runs"].as_array().unwrap(), &alone);
    let [one, other] = alone.map(|run| number(&run["cost_usd"]["total"]));
    assert_eq!(
        [&row["cost_usd"]["min"], &row["cost_usd"]["max"]].map(number),
        [one.min(other), one.max(other)]
    );
    assert!(one != other && fs::read_dir(site.0.path()).unwrap().count() == 4, "it left files behind");
}

#[test]
fn compare_gives_every_policy_the_same_jobs_and_ranks_none_that_turns_some_away() {
    let site = site()
        .with("twin.toml", &policy(&format!("{SPOT_POOL} # the same")))
        .with("tiny.toml", &policy("node_count_dynamic_max = 1\ncapacity = [{ kind = 'spot' }]"));
    let found = site.report("compare policy.toml twin.toml tiny.toml --scenario small.toml --seeds 3", None);
    let [first, twin, tiny] = [0, 1, 2].map(|index| &found["results"][index]);
    assert!(first["runs"] == twin["runs"] && number(&twin["extra_cost_usd"]["max"]) == 0.0);
    assert!(number(&tiny["extra_cost_usd"]["max"]) < 0.0 && tiny["complete"] == false);
    assert!(found["answer"].as_str().unwrap().starts_with("policy.toml costs least"));
}

#[test]
fn a_killed_sweep_carries_on_where_it_stopped() {
    let (site, sweep) = (site(), "simulate small.toml --sweep node_count_dynamic_max=4..13 --seeds 3");
    let done = || number(&site.report(&format!("{sweep} --dry-run"), None)["done"]);
    let journals = || {
        let dirs = fs::read_dir(site.0.path()).unwrap().flatten();
        dirs.filter_map(|dir| fs::read_dir(dir.path()).ok()).flatten().flatten().map(|file| file.path())
    };
    let mut child = site.command(sweep).env("RAYON_NUM_THREADS", "1").stdout(Stdio::null()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(90);
    while !journals().any(|file| fs::read_to_string(file).unwrap().contains('\n')) {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!((1.0..30.0).contains(&done()));
    // A mark in a saved result shows that it was not computed again, and a torn line must do no harm.
    let journal = journals().next().unwrap();
    let saved = fs::read_to_string(&journal).unwrap();
    fs::write(&journal, saved.replacen("\"source\":\"", "\"source\":\"MARK", 1) + "{\"version\":1,\"ke")
        .unwrap();
    assert_eq!(number(&site.report(&format!("{sweep} --dry-run --seed 99"), None)["done"]), 0.0);
    let resumed = site.report(sweep, None).to_string();
    assert_eq!((resumed.matches("MARK").count(), done()), (1, 0.0));
    assert_eq!(resumed.replace("MARK", ""), site.report(sweep, None).to_string());
}

#[test]
fn recorded_waits_are_set_beside_simulated_ones() {
    // The second job waited 400 s. On one node it waits 600 s.
    let trace = "JobID|Submit|Start|End|NNodes\n1|2024-01-01T00:00:00|2024-01-01T00:00:00|2024-01-01T00:10:00|1\n\
                 2|2024-01-01T00:00:00|2024-01-01T00:06:40|2024-01-01T00:16:40|1\n";
    let site = Site::new("node_count_static = 1").with("jobs.psv", trace);
    let found = &site.json("--trace jobs.psv --scheduler fcfs --compare-actual", None)["compare_actual"];
    let pair = |key: &str| ["actual", "simulated", "error"].map(|side| number(&found[key][side]));
    assert_eq!([pair("mean_wait_s"), pair("node_s")], [[200.0, 300.0, 0.5], [1200.0, 1200.0, 0.0]]);
}

#[test]
fn bad_input_exits_with_2_and_names_cause_and_cure() {
    let site = site();
    for (arguments, words) in [
        ("simulate small.toml --sweep idle", "KEY=VALUE"),
        ("simulate small.toml --sweep idle_timeuot=1m", "idle_timeout"),
        ("simulate small.toml --sweep timing.bot=1m", "`boot`"),
        ("simulate small.toml --sweep pool.a.capacity.3.wait=1m", "counting from 0"),
        ("simulate small.toml --sweep node_count_static=0..200 --seeds 100", "over the limit"),
        ("simulate small.toml --compare-actual", "recorded waits"),
        ("compare policy.toml --scenario small.toml", "two or more"),
    ] {
        let message = site.refusal(arguments);
        assert!(message.contains(words), "{arguments}: {message}");
    }
}

#[test]
fn no_input_of_a_comparison_is_dropped_in_silence() {
    let variants = "policy = 'policy.toml'\ntrace = 'jobs.psv'\n[variant.utc]\n\
        [variant.paris]\ntimezone = 'Europe/Paris'\ncloud = 'absent.toml'\n";
    // In Paris the clocks went forward between the two.
    let jobs = "JobID|Submit|Elapsed|NNodes\n1|2024-03-31T01:00:00|10:00|1\n2|2024-03-31T05:00:00|10:00|1\n";
    let site = site().with("zones.toml", variants).with("jobs.psv", jobs);
    let mut command = site.command("compare --scenario zones.toml --cloud /dev/stdin --seeds 2 --json");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(&mut child.stdin.take().unwrap(), b"timing.boot = '10m'").unwrap();
    let found: serde_json::Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    let runs = [0, 1].map(|row| found["results"][row]["runs"][1].clone());
    assert!(runs.iter().all(|run| number(&run["wait_s"]["p50"]) > 600.0), "{found}");
    assert!((number(&runs[0]["makespan_s"]) - number(&runs[1]["makespan_s"]) - 3600.0).abs() < 60.0);

    assert!(site.refusal("simulate small.toml --sweep seed=1,2 --seed 7").contains("beside --seed"));
    assert!(site.refusal("simulate zones.toml --variant utc --csv ./jobs.psv").contains("one of the inputs"));
    assert!(site.refusal("plan small.toml --html policy.toml").contains("one of the inputs"));
    assert!(site.refusal("simulate policy.toml --trace jobs.psv").contains("put --policy before it"));
    let site = site.with("held.toml", &policy("capacity = [{ kind = 'reservation', name = 'r' }]"));
    assert!(
        site.refusal("simulate small.toml --policy held.toml").contains("[[reservation]]\n  name = \"r\"")
    );
    let site = site.with("typo.toml", "event = [{ at = '1h', kind = 'reservation', name = 'x', count = 1 }]");
    assert!(site.refusal("simulate small.toml --cloud typo.toml").contains("no [[reservation]] names"));
}
