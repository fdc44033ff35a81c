//! Flex-start: long waits, withdrawals, races and expiry.

use super::*;

const FLEX: &str = "node_count_dynamic_max = 4\ncapacity = [{ kind = 'flex-start', wait = '2h' }]\n";

#[test]
fn s11_cancelling_a_waiting_job_leaves_no_request_group_or_vm() {
    for nodes in [1, 3] {
        let mut rig = Rig::new(FLEX, "timing.flex_wait = '1h'", &[job("0s", nodes, "10m")]);
        assert_eq!(rig.run_to("5m").0.client.queued().len(), 1);
        assert!(rig.0.cluster.cancel(0));
        assert_eq!(rig.run_to("6m").leaks(), Leaks::default());
        assert!(rig.run_to("2h").tries(Outcome::Created).is_empty());
    }
}

#[test]
fn s11_a_grant_that_races_a_withdrawal_is_deleted() {
    let cloud = "timing = { flex_wait = '1h', operation = '1s' }\nfaults.grant_races_cancel = 1.0";
    let mut rig = Rig::new(FLEX, cloud, &[job("0s", 3, "10m")]);
    assert!(rig.run_to("5m").0.cluster.cancel(0));
    assert_eq!(rig.run_to("8m").leaks(), Leaks::default());
    assert_eq!(rig.deletions(), 3);
    assert!(
        (0..3).all(
            |node| rig.view(node) == NodeView { power: crate::engine::Power::Off, ..NodeView::default() }
        )
    );
}

#[test]
fn a_grant_that_races_the_end_of_the_wait_serves_the_job() {
    let cloud = "timing = { flex_wait = '5h', operation = '1s' }\nfaults.grant_races_cancel = 1.0";
    let mut rig = Rig::new(FLEX, cloud, &[Job { requeueable: false, ..job("0s", 3, "10m") }]);
    assert!((7200..7400).contains(&rig.run_to("3h").start_of(0)));
    assert_eq!((rig.notes(EventKind::Withdrawn).len(), rig.leaks()), (1, Leaks::default()));
}

#[test]
fn a_grant_that_races_a_renewal_ends_well() {
    let policy = format!("boot_timeout = '5m'\n{FLEX}[slurm]\nresume_timeout = '20m'");
    let mut resets = 0;
    // Slurm's timer is renewed every ten minutes; the VM starts at each second around the sixth time.
    for (wait_s, nodes) in (3550..3610).flat_map(|wait_s| [(wait_s, 1), (wait_s, 2)]) {
        let jobs = [Job { requeueable: false, ..job("0s", nodes, "1m") }];
        let mut rig = Rig::new(&policy, &format!("timing.flex_wait = '{wait_s}s'"), &jobs);
        let start = rig.run_to("80m").start_of(0);
        assert!((wait_s + 80..wait_s + 100).contains(&start), "granted at {wait_s}, started at {start}");
        assert_eq!(rig.leaks(), Leaks::default());
        resets += rig.notes(EventKind::Reset).len();
    }
    assert!(resets > 0, "no grant fell into the race");
}

#[test]
fn s12_only_a_job_that_can_finish_lands_on_an_expiring_vm() {
    let policy = format!("idle_timeout = '1h'\n{FLEX}");
    // The first VM lives for that job's limit, the boot timeout and a margin: 40 minutes are left at 9m.
    let first = Job { limit: span("31m"), ..job("0s", 1, "5m") };
    let mut rig =
        Rig::new(&policy, "timing.flex_wait = '40s'", &[first, job("9m", 1, "2h"), job("9m", 1, "20m")]);
    rig.run_to("15m");
    assert_eq!([0, 1].map(|node| rig.0.cluster.running_on(NodeId(node))), [[2], [1]]);
    let newest = *rig.0.client.world.vms().last().unwrap();
    assert!(newest.expires.unwrap() - newest.started.unwrap() >= span("2h") + span("15m"));
    rig.run_to("4h");
    assert!((0..3).all(|job| (rig.result(job).fate, rig.result(job).requeues) == (Fate::Completed, 0)));
}

#[test]
fn a_static_flex_start_node_is_renewed() {
    let policy = "node_count_static = 1\ncapacity = [{ kind = 'flex-start', run_duration = '1h' }]";
    let mut rig = Rig::new(policy, "timing.flex_wait = '1m'", &[job("0s", 1, "1m"), job("150m", 1, "10m")]);
    assert_eq!(rig.run_to("165m").start_of(1), 9000);
    assert_eq!((rig.tries(Outcome::Created).len(), rig.notes(EventKind::Lost).len()), (3, 0));
}

#[test]
fn vms_that_come_and_go_while_the_request_is_queued_cost_the_job_nothing() {
    // A delete that takes no time leaves the listings no stop to show.
    for delete in ["30s", "0s"] {
        let cloud = format!("timing = {{ flex_wait = '90m', delete = '{delete}' }}");
        let mut rig = Rig::new(FLEX, &cloud, &[Job { requeueable: false, ..job("0s", 3, "10m") }]);
        for minutes in [5, 20, 35, 50, 65, 80] {
            rig.run_to(&format!("{minutes}m")).apply("kind = 'false-start'\ncount = 2\nlasts = '70s'");
        }
        assert!((5400..5700).contains(&rig.run_to("3h").start_of(0)));
        assert!(rig.notes(EventKind::Waiting).iter().any(|text| text.contains("taken back")));
        let troubles = rig.records().filter(|(_, record)| record.kind.is_trouble());
        assert_eq!((troubles.count(), rig.leaks()), (0, Leaks::default()));
    }
}

#[test]
fn a_job_still_runs_if_a_vm_that_is_taken_back_had_registered() {
    let mut rig = Rig::new(FLEX, "timing.flex_wait = '30m'", &[job("0s", 3, "10m")]);
    rig.run_to("5m").apply("kind = 'false-start'\ncount = 2\nlasts = '5m'");
    assert!(rig.run_to("3h").start_of(0) < 3000);
    assert_eq!(rig.leaks(), Leaks::default());
}
