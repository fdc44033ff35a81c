//! Slow, failed and unseen boots, and what becomes of a VM after its job.

use super::*;
use crate::engine::{self, DrainOwner, Power};

#[test]
fn s21_listings_that_lag_behind_500_vms_cause_no_deletion_and_no_breaker_trip() {
    let cloud = "timing.provision = { median = '20s', p95 = '50s' }\n\
                 faults = { listing_lag = '90s', listing_omits = 0.1, listing_omits_address = 0.1 }";
    let mut rig = Rig::new("node_count_dynamic_max = 500", cloud, &[job("0s", 500, "10m")]);
    rig.run_to("80s");
    assert!(rig.0.client.world.list(rig.0.now).count() < 480);
    assert_eq!(rig.run_to("10m").capacities_under(0).len(), 500);
    assert_eq!((rig.deletions(), rig.pool(0).breaker, rig.result(0).requeues), (0, None, 0));
    assert!(
        rig.0
            .cluster
            .node_ids()
            .all(|id| rig.0.cluster.detail(id).address != engine::NodeAddress::Placeholder)
    );
}

#[test]
fn s26_a_vm_that_boots_after_the_resume_timeout_is_deleted_through_503s() {
    let policy = "node_count_dynamic_max = 1\nboot_timeout = '5m'\n[slurm]\nresume_timeout = '6m'";
    let mut rig = Rig::new(policy, "timing.boot = '8m'", &[Job { requeueable: false, ..job("0s", 1, "1m") }]);
    // With the service away, it is Slurm that gives up.
    rig.run_to("1m").0.crash(span("6m"), true);
    assert_eq!((rig.run_to("419s").view(0).power, rig.view(0).drain_owner), (Power::Off, DrainOwner::Slurm));
    rig.0.transport.odds[crate::sim::transport::TransportFault::SlowCall as usize] = 1.0;
    rig.run_to("7m").apply("kind = 'outage'\nlasts = '5m'");
    assert_eq!(rig.run_to("11m").leaks().vms, 1);
    assert!(rig.0.client.world.vms()[0].booted && rig.notes(EventKind::DeleteFailed).len() > 1);
    assert_eq!(rig.run_to("20m").leaks(), Leaks::default());
    assert_eq!((rig.view(0).power, rig.view(0).drain_owner), (Power::Off, DrainOwner::None));
}

#[test]
fn s32_vms_that_never_register_trip_only_their_pools_breaker_and_a_reset_forgets_them() {
    let policy = "node_count_dynamic_max = 8\nboot_timeout = '5m'\nbreaker = { failures = 3, trial_after = '6h' }\n\
                  [pool.b]\nmachine_type = 'n2-standard-2'\ninstance_template = 'good'\nzones = ['us-central1-a']\n\
                  node_count_dynamic_max = 1";
    let jobs = vec![job("0s", 3, "1m"), job("4m", 3, "1m"), job("20m", 1, "1m")];
    let mut rig =
        Rig::of(setup(policy, "[[template]]\nname = 't'\nnever_boots = true", jobs, &["a", "a", "b"]));
    assert!(rig.run_to("6m").pool(0).breaker.is_some());
    // The second job's VMs are older than the reset, and fail after it.
    rig.apply("kind = 'template'\nname = 't'\nnever_boots = false")
        .0
        .tell(engine::Event::ResetBreaker(PoolId(0)));
    rig.run_to("30m");
    assert_eq!(
        (rig.notes(EventKind::BreakerOpen).len(), rig.pool(0).breaker, rig.pool(1).breaker),
        (1, None, None)
    );
    assert_eq!(
        [0, 1, 2].map(|job| (rig.result(job).fate, rig.result(job).requeues)),
        [1, 1, 0].map(|n| (Fate::Completed, n))
    );
}

#[test]
fn s32_boots_that_slurm_timed_out_while_the_service_was_away_count_too() {
    let policy = "node_count_dynamic_max = 3\nboot_timeout = '5m'\nbreaker.failures = 3\n[slurm]\nresume_timeout = '6m'";
    let mut rig = Rig::new(policy, "[[template]]\nname = 't'\nnever_boots = true", &[job("0s", 3, "1m")]);
    rig.run_to("1m").0.crash(span("6m"), false);
    assert!(rig.run_to("419s").view(0).down);
    assert!(rig.run_to("9m").pool(0).breaker.is_some());
    assert_eq!((rig.leaks(), rig.tries(Outcome::Pending).len()), (Leaks::default(), 1));
}

#[test]
fn s33_a_slow_boot_within_its_timeout_is_left_alone() {
    let mut rig = Rig::new(
        "node_count_dynamic_max = 2\nboot_timeout = '15m'",
        "timing.boot = '7m'",
        &[job("0s", 1, "1m")],
    );
    assert!(rig.run_to("7m").view(0).unresponsive);
    assert_eq!((rig.run_to("10m").start_of(0), rig.result(0).requeues), (441, 0));
    assert_eq!(
        rig.records().map(|(_, record)| record.kind.name()).collect::<Vec<_>>(),
        ["attempt", "attempt", "registered"]
    );
}

#[test]
fn s35_a_later_job_reuses_the_vm_unless_the_partition_is_exclusive() {
    for (exclusive, boots) in [(false, 1), (true, 2)] {
        let policy = format!(
            "node_count_dynamic_max = 2\nidle_timeout = '5m'\n[partition.x]\npools = ['a']\nexclusive = {exclusive}"
        );
        let warnings =
            Policy::parse(Path::new("test"), &format!("{POOL}{ONE_ZONE}{policy}")).unwrap().warnings;
        assert_eq!(warnings.iter().any(|warning| warning.cause.contains("has no effect")), exclusive);
        let (starts, summary) =
            replay(setup(&policy, "", vec![job("0s", 1, "1m"), job("201s", 1, "1m")], &[]));
        assert_eq!((summary.boots, starts[1] == 201), (boots, !exclusive));
    }
}
