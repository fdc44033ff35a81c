//! The HTML reports in real Chromium, and the CSV file, with hostile names in the trace.

use crate::browser;
use crate::site::*;

const NAMES: [&str; 2] = ["<script>document.title='run'</script>", "=1+1"];
const SECTIONS: [&str; 5] =
    ["Nodes over time", "Where the money went", "Waits", "Start-up phases", "Assumptions"];

/// A year, with a job every third day.
fn site() -> Site {
    let row = |n: u32| {
        let (name, at) = (NAMES[n as usize % 2], 1_700_000_000 + n * 259_200);
        format!("{n}|{name}|{name}|{name}|{at}|{at}|{}|{}\n", at + 200_000, 1 + n % 3)
    };
    let rows: String = (0..122).map(row).collect();
    Site::new("node_count_dynamic_max = 8")
        .with("jobs.psv", &format!("JobID|JobName|User|Account|Submit|Start|End|NNodes\n{rows}"))
}

/// Checks what every report must be, and returns its document.
fn page(site: &Site, command: &str) -> String {
    let report = site.report(&format!("{command} --trace jobs.psv --scheduler easy --html page.html"), None);
    let (source, dom) = (site.read("page.html"), browser::dom(site.path("page.html")));
    assert!(source.len() < 2_000_000);
    for outside in ["src=", "href=", "://", "@import"] {
        assert!(!source.contains(outside), "{outside}");
    }
    assert!(
        !dom.contains("<script")
            && dom.contains("<td>&lt;script&gt;document.title='run'&lt;/script&gt;</td>")
    );
    assert!(dom.contains("<td>=1+1</td>") && !dom.contains("NaN"));
    let places = SECTIONS.map(|title| dom.find(&format!("<h2>{title}</h2>")).expect(title));
    assert!(places.is_sorted() && dom.find("class=\"answer\"").unwrap() < places[0]);
    assert!(
        report["answer"]
            .as_str()
            .is_none_or(|answer| dom.contains(&answer.replace('<', "&lt;").replace('>', "&gt;")))
    );
    for label in [">Nodes</text>", ">Time (UTC)</text>", ">Cost (USD)</text>", "\ndemand: 3.0</title>"] {
        assert!(dom.contains(label), "{label}");
    }
    dom
}

#[test]
fn the_report_of_a_simulation() {
    assert!(page(&site(), "simulate --compare-actual").contains("Against the recorded history"));
}

#[test]
fn the_report_of_a_comparison() {
    let site = site().with("<script>.toml", &policy("node_count_static = 3"));
    assert!(
        page(&site, "compare policy.toml <script>.toml --seeds 1").contains("<td>&lt;script&gt;.toml</td>")
    );
}

#[test]
fn the_report_of_a_plan() {
    let dom = page(&site(), "plan --commit 0..4000 --static 0,3 --max-p95-wait 5m");
    for part in [
        "The frontier of cost against wait",
        ">Lower bound</text>",
        "Target&nbsp;</text>",
        "If demand is different",
    ] {
        assert!(dom.contains(part), "{part}");
    }
}

#[test]
fn a_formula_stays_text_in_the_csv() {
    let site = site();
    site.json("--trace jobs.psv --scheduler easy --csv jobs.csv", None);
    let mut rows = csv::Reader::from_path(site.path("jobs.csv")).unwrap().into_records().map(Result::unwrap);
    for wanted in [NAMES[0], "'=1+1"] {
        let row = rows.next().unwrap();
        assert_eq!([&row[1], &row[2]], [wanted; 2]);
    }
}
