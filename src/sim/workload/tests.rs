//! Generated workloads have the statistics that their tables state.

use super::*;

fn build(text: &str) -> Result<Trace, String> {
    let workload = toml::from_str(text).map_err(|error| error.message().to_owned())?;
    generate(&workload, 1).map_err(|error| error.to_string())
}

fn offset_s(job: &Job) -> i64 {
    (job.submit - Workload::START).secs()
}

#[track_caller]
fn assert_near(found: usize, expected: f64) {
    assert!((found as f64 / expected - 1.0).abs() < 0.05, "{found} is not near {expected}");
}

const MIXED: &str = r#"
    jobs = 20000
    jobs_per_hour = 60
    [[class]]
    name = "mpi"
    weight = 3
    partition = "h4d"
    nodes = { choice = [2, 8], weights = [4, 1] }
    run = { median = "10m", p95 = "2h" }
    limit_factor = 2
    [[class]]
    cpus = { min = 1, max = 4 }
    run = { mean = "1h" }
    limit = "2h"
"#;

#[test]
fn draws_do_not_change_between_releases() {
    let jobs = build(MIXED).unwrap().jobs;
    let draws: Vec<_> =
        jobs[..5].iter().map(|job| (offset_s(job), job.nodes, job.cpus, job.run.secs())).collect();
    assert_eq!(
        draws,
        [(112, 2, 2, 691), (189, 2, 2, 621), (205, 2, 2, 1454), (379, 0, 1, 2819), (398, 2, 2, 1740)]
    );
}

#[test]
fn classes_follow_their_weights_and_distributions() {
    let trace = build(MIXED).unwrap();
    let count = |test: &dyn Fn(&Job) -> bool| trace.jobs.iter().filter(|job| test(job)).count();
    let mpi = |job: &Job| trace.names.get(job.partition) == "h4d";
    assert_near(count(&mpi), 15_000.0);
    assert_near(count(&|job| job.nodes == 8 && job.exclusive), 3000.0);
    assert_near(count(&|job| mpi(job) && job.run <= Span::from_mins(10)), 7500.0);
    assert!((650..850).contains(&count(&|job| mpi(job) && job.run > Span::from_hours(2))));
    assert_near(count(&|job| job.nodes == 0 && job.cpus >= 3), 2500.0);
    assert_near(count(&|job| !mpi(job) && job.run < Span::from_hours(1)), 5000.0 * 0.632);
    assert_eq!(count(&|job| job.limit != if mpi(job) { job.run * 2 } else { Span::from_hours(2) }), 0);
    assert_eq!(count(&|job| job.run > job.limit || job.run <= Span::ZERO), 0);
}

#[test]
fn changing_run_times_leaves_arrivals_and_sizes_alone() {
    let shape = |text: &str| -> Vec<_> {
        build(text).unwrap().jobs.iter().map(|job| (job.submit, job.cpus)).collect()
    };
    assert_eq!(shape(MIXED), shape(&MIXED.replace(r#"{ mean = "1h" }"#, r#""5m""#)));
}

#[test]
fn rhythm_moves_arrivals_and_keeps_the_mean() {
    let text = "duration = '28d'\njobs_per_hour = 30\ndaily = [0, 1, 3, 0]\nweekly = [1, 1, 1, 1, 1, 0, 0]\n\
                class = [{ run = '1m' }]";
    let jobs = build(text).unwrap().jobs;
    assert_near(jobs.len(), 28.0 * 24.0 * 30.0);
    let hours = || jobs.iter().map(|job| offset_s(job) / 3600);
    assert!(hours().all(|hour| (6..18).contains(&(hour % 24)) && hour / 24 % 7 < 5));
    assert_near(hours().filter(|hour| hour % 24 >= 12).count(), jobs.len() as f64 * 0.75);
}

#[test]
fn a_burst_is_one_class_spread_evenly() {
    let text = "jobs = 40\nbursts = { every = '30d', jobs = 4, over = '1m' }\n\
                class = [{ run = '1m' }, { run = '2m' }]";
    for burst in build(text).unwrap().jobs.chunks(4) {
        assert!(burst.windows(2).all(|pair| offset_s(&pair[1]) - offset_s(&pair[0]) == 15));
        assert!(burst.iter().all(|job| job.run == burst[0].run));
    }
}

#[test]
fn overlapping_bursts_and_single_jobs_arrive_in_order() {
    let text = "duration = '100d'\njobs_per_hour = 5\nbursts = { every = '30m', jobs = 5, over = '2h' }\n\
                class = [{ run = '1m' }]";
    let jobs = build(text).unwrap().jobs;
    assert!(jobs.is_sorted_by_key(|job| job.submit));
    assert_near(jobs.len(), 2400.0 * 15.0);
}

#[test]
fn mistakes_name_the_key_or_the_cure() {
    for (top, class, message) in [
        ("jobs_per_hour = 1", "run = '1m'", "workload.jobs: set it, or duration"),
        ("jobs = 5", "run = '1m'", "workload.jobs_per_hour: set it above 0"),
        ("jobs = 5\njobs_per_hour = nan", "run = '1m'", "workload.jobs_per_hour"),
        ("jobs = 5\njobs_per_hour = 1e-300", "run = '1m'", "raise jobs_per_hour"),
        ("duration = '3000d'\njobs_per_hour = 1e6", "run = '1m'", "limit of 20000000 jobs"),
        ("jobs = 5\njobs_per_hour = 1\ndaily = []", "run = '1m'", "workload.daily: give 24"),
        ("jobs = 5\njobs_per_hour = 1\ndaily = [0, 0]", "run = '1m'", "above 0"),
        ("jobs = 5\njobs_per_hour = 1", "run = '1m', nodes = 1, cpus = 1", "class[0].cpus"),
        ("jobs = 5\njobs_per_hour = 1", "run = '1m', nodes = 0", "0 is not between 1 and"),
        ("jobs = 5\njobs_per_hour = 1", "run = 60", "a duration in quotes"),
        ("jobs = 5\njobs_per_hour = 1", "run = { median = '2h' }", "{ median, p95 }"),
        ("jobs = 5\njobs_per_hour = 1", "run = { median = '2h', p95 = '1h' }", "below the median"),
        ("jobs = 5\njobs_per_hour = 1", "run = { min = '2h', max = '1h' }", "above max"),
        ("jobs = 5\njobs_per_hour = 1", "run = '1m', node = 2", "unknown field `node`"),
    ] {
        let error = build(&format!("{top}\nclass = [{{ {class} }}]")).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}
