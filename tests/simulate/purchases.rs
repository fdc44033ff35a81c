//! What `ebbtide plan` says to buy, against arithmetic done elsewhere.

use std::fs;

use serde_json::Value;

use crate::site::*;

const TEXTBOOK: &str = "--cloud cloud.toml --scheduler easy --cores-per-node 1";

fn site(nodes: u32, prices: &str) -> Site {
    let pool = format!("node_count_dynamic_max = {nodes}\nidle_timeout = '0s'\nprice = {{ {prices} }}");
    Site::new(&pool).with("cloud.toml", NO_DELAYS)
}

/// Ten nodes are busy all day, and ten more for six hours.
fn a_day(prices: &str, search: &str) -> Value {
    let site = site(60, prices).with("day.swf", &swf([[(0, 86_400, 1); 10], [(0, 21_600, 1); 10]].concat()));
    site.report(&format!("plan --trace day.swf {TEXTBOOK} {search}"), None)
}

fn costs(plan: &Value) -> Vec<f64> {
    plan["candidates"].as_array().unwrap().iter().map(|one| number(&one["cost_usd"]["total"])).collect()
}

#[test]
fn the_hand_check_gives_3000_2040_and_2880_a_day() {
    for (price, key, unused) in
        [("reservation", "reserve", "idle"), ("commitment", "commit", "unused_commitment")]
    {
        let plan = a_day(&format!("on_demand = 10, {price} = 6"), &format!("--pool a --{key} 0..20:10"));
        assert_eq!(costs(&plan), [3000.0, 2040.0, 2880.0]);
        assert_eq!(number(&plan["candidates"][2]["cost_usd"][unused]), 10.0 * 18.0 * 6.0);
        assert_eq!([&plan["best"][key], &plan["lower_bound_usd"]].map(number), [10.0, 2040.0]);
        assert_eq!(plan["availability_only"], false);
    }
}

#[test]
fn at_equal_rates_a_reservation_buys_availability_only() {
    let plan = a_day("on_demand = 10", "--reserve 0,10");
    assert_eq!((costs(&plan), number(&plan["best"]["reserve"])), (vec![3000.0; 2], 0.0));
    assert!(plan["availability_only"] == true && plan["notes"].to_string().contains("availability only"));
}

#[test]
fn a_commitment_covers_a_reservation_unless_that_has_its_own_discount() {
    assert_eq!(costs(&a_day("on_demand = 10, commitment = 6", "--reserve 20 --commit 20")), [2880.0]);
    let stacked = a_day("on_demand = 10, commitment = 6, reservation = 7", "--reserve 20 --commit 20");
    assert_eq!(costs(&stacked), [20.0 * 24.0 * (7.0 + 6.0)]);
}

#[test]
fn the_size_follows_the_term_the_growth_and_the_margin() {
    let plan = a_day("on_demand = 10, commitment = 6, commitment_3y = 2", "--commit 0..60 --growth 2");
    let each = |list: &str, at: &str| -> Vec<f64> {
        plan[list].as_array().unwrap().iter().map(|row| number(row.pointer(at).unwrap())).collect()
    };
    // At a fifth of the price, a node that works a quarter of the day is worth it.
    assert_eq!((number(&plan["best"]["commit"]), each("terms", "/commit")), (20.0, vec![20.0, 40.0]));
    assert_eq!(each("sensitivity", "/growth"), [1.0, 1.6, 2.4]);
    assert_eq!(each("sensitivity", "/best/commit"), [10.0, 16.0, 24.0]);
    assert_eq!(
        each("sensitivity", "/chosen/cost_usd/total")[2],
        20.0 * 24.0 * 6.0 + (4.0 * 24.0 + 24.0 * 6.0) * 10.0
    );
}

#[test]
fn foresight_pays_for_each_gap_or_a_restart() {
    // One node, with gaps of 30 s and of an hour. A restart is 60 s of booting and 30 s of deleting.
    let site =
        site(1, "on_demand = 3600").with("gaps.swf", &swf([(0, 1000, 1), (1110, 1000, 1), (5800, 1000, 1)]));
    let plan = site.report("plan --trace gaps.swf --scheduler easy --idle-timeout 1m --margin 0", None);
    assert_eq!(number(&plan["lower_bound_usd"]), 3000.0 + 30.0 + 90.0);
    assert_eq!(costs(&plan), [3000.0 + 30.0 + 2.0 * (60.0 + 90.0)]);
}

/// A VM is inside or outside a reservation for life. A job takes the free slots, and buys the rest.
#[test]
fn a_reservation_costs_what_its_slots_and_their_overflow_come_to() {
    let jobs: Vec<_> = (0..150).map(|n| (n * 600, 301 + n * 7919 % 31 * 100, 1 + n * 31 % 7)).collect();
    let span = jobs.iter().map(|job| job.0 + job.1).max().unwrap();
    let by_hand = |slots: u32| {
        let (mut inside, mut bought): (Vec<(u32, u32)>, _) = (Vec::new(), 0);
        for &(submit, run, nodes) in &jobs {
            inside.retain(|(end, _)| *end > submit);
            let taken = nodes.min(slots - inside.iter().map(|(_, taken)| taken).sum::<u32>());
            inside.push((submit + run, taken));
            bought += (nodes - taken) * run;
        }
        f64::from(slots * span + 2 * bought)
    };
    let site = site(60, "on_demand = 7200, reservation = 3600").with("jobs.swf", &swf(jobs.clone()));
    let plan = site.report(&format!("plan --trace jobs.swf {TEXTBOOK} --reserve 0..20:4 --margin 0"), None);
    assert_eq!(costs(&plan), [0, 4, 8, 12, 16, 20].map(by_hand));
}

/// Each log, with its right answers.
fn logs() -> Vec<(std::path::PathBuf, Value)> {
    let Some(expected) = shared("expected-elastic.json") else { return Vec::new() };
    let expected: Value = serde_json::from_str(&fs::read_to_string(expected).unwrap()).unwrap();
    ["KTH-SP2.swf.gz", "NASA-iPSC-1993-3.1-cln.swf.gz"]
        .map(|log| (shared(log).unwrap(), expected[log].clone()))
        .into()
}

fn assert_near(found: &Value, key: &str, wanted: &Value, log: &Value) {
    let share = number(&found["cost_usd"]["total"]) / (number(&log["busy_node_s"]) / 3600.0);
    println!("{key} at {}: {} nodes for {share:.4}, against {wanted}", wanted["price_ratio"], found[key]);
    assert!((number(&found[key]) - number(&wanted["nodes"])).abs() <= 1.0);
    // The theory has no one-minute minimum.
    assert!((share - number(&wanted["cost_over_on_demand"])).abs() < 0.01);
}

#[test]
fn commitments_equal_the_theory_on_both_logs() {
    for (trace, log) in logs() {
        let [one, three] = [0, 1].map(|term| &log["commit"][term]["price_ratio"]);
        let site = site(1000, &format!("on_demand = 1, commitment = {one}, commitment_3y = {three}"));
        let plan = site.report(&format!("plan {TEXTBOOK} --commit 0..200 --margin 0"), Some(&trace));
        assert_near(&plan["best"], "commit", &log["commit"][0], &log);
        assert_near(&plan["terms"][1], "commit", &log["commit"][1], &log);
        let bound = number(&plan["lower_bound_usd"]) / (number(&log["busy_node_s"]) / 3600.0);
        assert!((bound - number(&log["commit"][0]["cost_over_on_demand"])).abs() < 0.0001, "{bound}");
    }
}

#[test]
#[ignore = "takes minutes: cargo test --release --test simulate -- --ignored"]
fn reservations_equal_the_theory_on_both_logs() {
    for (trace, log) in logs() {
        for wanted in log["reserve"].as_array().unwrap() {
            let site = site(1000, &format!("on_demand = 1, reservation = {}", wanted["price_ratio"]));
            // A debug build has time only for sizes that reach just past the tolerance.
            let right = number(&wanted["nodes"]);
            let (low, high) = if cfg!(debug_assertions) { (right - 2.0, right + 2.0) } else { (0.0, 99.0) };
            let plan =
                site.report(&format!("plan {TEXTBOOK} --reserve {low}..{high} --margin 0"), Some(&trace));
            assert_near(&plan["best"], "reserve", wanted, &log);
        }
    }
}
