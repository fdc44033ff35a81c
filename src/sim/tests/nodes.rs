//! Staging, spares and stragglers; and jobs that join a node whose VM is still on its way.

use super::*;
use crate::engine::{Power, StopReason};
use crate::report::Part;

const STAGE: &str = "[[pool.a.stage]]\nname = 'd'\nsource = 'gs://lab/d/'";

fn shared(at: &str, run: &str) -> Job {
    Job { exclusive: false, ..job(at, 1, run) }
}

#[test]
fn staging_is_paid_once_per_vm_and_may_outlast_the_boot_timeout() {
    let policy = format!("node_count_dynamic_max = 1\nboot_timeout = '2m'\n{STAGE}");
    let jobs = vec![job("0s", 1, "10m"), job("43m", 1, "10m"), job("3h", 1, "10m")];
    let (starts, summary) = replay(setup(&policy, "timing.staging = '30m'", jobs, &[]));
    assert!((1880..1890).contains(&starts[0]) && starts[1] < 43 * 60 + 5, "{starts:?}");
    assert_eq!((summary.boots, summary.requeues, summary.node_s[Part::Staging]), (2, 0, 3600.0));
    assert_eq!(summary.staging_usd_per_job, 1.3333);
}

#[test]
fn spares_are_warm_in_their_hours_and_are_made_up_when_taken() {
    // Generated time begins on a Monday at midnight.
    let policy = "node_count_dynamic_max = 6\nmin_idle = [{ count = 2, days = 'mon', hours = '8-10' }]";
    let mut rig = Rig::new(policy, "", &[job("0s", 1, "1m"), job("9h", 1, "20m"), job("2d", 1, "1m")]);
    let mut up_at = |at: &str| {
        rig.run_to(at);
        (0..6).filter(|node| rig.view(*node).power == Power::On).count()
    };
    assert_eq!(
        ["7h59m", "8h5m", "8h55m", "9h5m", "9h40m", "10h10m", "33h"].map(&mut up_at),
        [0, 2, 2, 3, 2, 0, 0]
    );
    assert!(rig.start_of(1) < 9 * 3600 + 5);
}

#[test]
fn a_straggler_is_replaced_once_but_not_when_the_whole_job_is_slow() {
    let jobs = [job("0s", 20, "1m"), job("1h", 3, "1m"), job("1h4m", 4, "1m"), job("6h", 4, "1m")];
    let mut rig = Rig::new("node_count_dynamic_max = 20\nboot_timeout = '30m'", "", &jobs);
    let stragglers = |rig: &Rig| {
        rig.records().filter(|(_, record)| record.kind == RecordKind::Delete(StopReason::Straggler)).count()
    };
    // The third job takes three warm nodes and one new one.
    rig.run_to("1h3m")
        .apply("kind = 'timing'\nboot = '20m'")
        .run_to("1h5m")
        .apply("kind = 'timing'\nboot = '1m'")
        .run_to("5h");
    assert!(
        rig.start_of(2) < 3840 + 300 && rig.result(2).requeues == 0 && stragglers(&rig) == 1,
        "{}",
        rig.start_of(2)
    );
    rig.apply("kind = 'timing'\nboot = '20m'").run_to("7h");
    assert_eq!((stragglers(&rig), rig.result(3).fate), (1, Fate::Completed));
}

#[test]
fn a_long_job_that_joins_a_queued_node_gets_a_vm_that_lasts() {
    let policy = "node_count_dynamic_max = 1\ncapacity = [{ kind = 'flex-start' }]";
    for joins_at in ["3m", "10m40s"] {
        let mut rig = Rig::new(policy, "", &[shared("0s", "5m"), shared(joins_at, "10h")]);
        rig.run_to("12h");
        assert_eq!((rig.result(1).fate, rig.result(1).requeues), (Fate::Completed, 0), "{joins_at}");
    }
}

#[test]
fn spot_in_a_mixed_pool_is_kept_from_static_nodes_and_from_jobs_that_come_later() {
    let mixed = "capacity = [{ kind = 'spot' }, { kind = 'on-demand' }]";
    let delicate = |at| Job { requeueable: false, ..shared(at, "1h") };
    let mut rig =
        Rig::new(&format!("node_count_dynamic_max = 2\n{mixed}"), "", &[shared("0s", "1h"), delicate("10s")]);
    rig.run_to("10m");
    assert_eq!([0, 1].map(|job| rig.capacities_under(job)), [[Capacity::OnDemand]; 2]);
    let mut rig = Rig::new(&format!("node_count_static = 1\n{mixed}"), "", &[delicate("0s")]);
    assert_eq!(rig.run_to("10m").capacities_under(0), [Capacity::OnDemand]);
}

#[test]
fn a_stockout_in_one_jobs_zone_does_not_close_the_pool() {
    let policy =
        "zones = ['us-central1-a', 'us-central1-b']\nnode_count_static = 1\nnode_count_dynamic_max = 3";
    let mut rig = Rig::new(policy, &stock("on-demand", 1), &[job("0s", 2, "1m")]);
    rig.run_to("40s");
    assert!(
        rig.notes(EventKind::Failed)[0].contains("its other nodes are in us-central1-a")
            && rig.pool(0).blocked.is_none()
    );
    assert!(rig.run_to("10m").result(0).requeues <= 3);
}

#[test]
fn a_power_down_that_has_no_effect_is_repeated_at_a_steady_pace_and_recorded_once() {
    let mut rig = Rig::new("node_count_dynamic_max = 1\nidle_timeout = '5m'", "", &[job("0s", 1, "1m")]);
    rig.run_to("5m").0.transport.odds[crate::sim::transport::TransportFault::LostCommand as usize] = 1.0;
    rig.run_to("15m").0.transport.odds.fill(0.0);
    assert_eq!(rig.run_to("17m").deletions(), 1);
    assert_eq!(
        rig.records().filter(|(_, record)| matches!(record.kind, RecordKind::PowerDown(_))).count(),
        1
    );
}
