//! Stock, quota, Spot and placement.

use super::*;
use crate::engine::AttemptDetail;

fn quota(limit: u32) -> String {
    format!("[[quota]]\nmetric = \"CPUS\"\nregion = \"us-central1\"\nlimit = {limit}\n")
}

#[test]
fn s2_a_job_over_quota_leaves_no_vm_and_is_tried_a_bounded_number_of_times() {
    let mut rig = Rig::new("node_count_dynamic_max = 2", &quota(12), &[job("0s", 2, "10m")]);
    rig.run_to("1h");
    assert_eq!(rig.leaks(), Leaks::default());
    assert!(rig.tries(Outcome::Created).is_empty());
    assert!(rig.notes(EventKind::Failed)[0].contains("quota CPUS"), "{:?}", rig.notes(EventKind::Failed));
    assert!((2..=8).contains(&rig.tries(Outcome::Pending).len()), "{:?}", rig.tries(Outcome::Pending));
}

#[test]
fn s3_a_job_too_wide_for_the_quota_holds_no_vms_and_a_small_one_behind_it_runs() {
    let jobs = [job("0s", 256, "1h"), job("5s", 10, "10m")];
    let mut rig = Rig::new("node_count_dynamic_max = 256", &quota(800), &jobs);
    rig.run_to("1h");
    assert!(rig.start_of(1) < 300, "{}", rig.start_of(1));
    assert!(!rig.result(0).launched);
    assert_eq!(rig.tries(Outcome::Created).iter().map(|(.., nodes)| nodes.len()).collect::<Vec<_>>(), [10]);
}

#[test]
fn s5_on_demand_is_asked_when_the_spot_wait_ends_and_the_extra_price_is_recorded() {
    let policy =
        "node_count_dynamic_max = 4\ncapacity = [{ kind = 'spot', wait = '5m' }, { kind = 'on-demand' }]";
    let mut rig = Rig::new(policy, &stock("spot", 0), &[job("0s", 1, "1m")]);
    rig.run_to("10m");
    let asked = rig.tries(Outcome::Pending);
    let (at, _, nodes) = asked.iter().find(|(_, step, _)| step.label == Capacity::OnDemand).unwrap();
    // A Spot request that is under way at minute five is seen to its end.
    assert!((300..=322).contains(at), "{at}");
    assert_eq!(*nodes, asked[0].2);
    assert_eq!(rig.tries(Outcome::Created)[0].1.detail, AttemptDetail::ExtraCost(3.0));
    assert_eq!((rig.result(0).fate, rig.result(0).requeues), (Fate::Completed, 0));
}

#[test]
fn s10_no_placement_policy_holds_more_than_its_limit() {
    let policy = "node_count_dynamic_max = 60\nplacement = { scope = 'pool', max_distance = 1 }";
    let mut rig = Rig::new(policy, "", &[job("0s", 15, "10m"), job("10s", 15, "10m"), job("2m", 30, "5m")]);
    rig.run_to("6m");
    let sizes: Vec<u32> = rig.0.client.world.policies().map(|policy| policy.members).collect();
    assert!(sizes.iter().all(|size| *size <= 22) && sizes.iter().sum::<u32>() == 60, "{sizes:?}");
    assert_eq!(rig.run_to("30m").leaks(), Leaks::default());
}

#[test]
fn s15_a_preempted_exclusive_job_runs_again() {
    let policy = "node_count_dynamic_max = 1\ncapacity = [{ kind = 'spot' }]\n[partition.x]\npools = ['a']\nexclusive = true";
    let mut rig = Rig::new(policy, "", &[job("0s", 1, "10m")]);
    rig.run_to("5m").apply("kind = 'preempt'\nvm = 'c-a-0'").run_to("30m");
    assert_eq!(rig.result(0).requeues, 1);
    // The notice, a poll, the node's rest and a boot.
    assert!(rig.start_of(0) < 300 + 30 + 10 + 60 + 85, "{}", rig.start_of(0));
    assert_eq!(rig.leaks(), Leaks::default());
}

#[test]
fn a_job_that_cannot_be_requeued_skips_spot() {
    let policy = "node_count_dynamic_max = 2\ncapacity = [{ kind = 'spot' }, { kind = 'on-demand' }]";
    let mut rig =
        Rig::new(policy, "", &[Job { requeueable: false, ..job("0s", 1, "10m") }, job("0s", 1, "10m")]);
    rig.run_to("5m");
    assert_eq!([rig.capacities_under(0), rig.capacities_under(1)], [[Capacity::OnDemand], [Capacity::Spot]]);
}

#[test]
fn a_pool_that_is_dry_for_ten_minutes_requeues_no_job_more_than_three_times() {
    let jobs: Vec<_> = (0..12).map(|index| job(&format!("{}s", index * 40), 1 + index % 4, "2m")).collect();
    let mut rig = Rig::new("node_count_dynamic_max = 16", &stock("on-demand", 0), &jobs);
    rig.run_to("10m")
        .apply("kind = 'stock'\nzone = 'us-central1-a'\ncapacity = 'on-demand'\ncount = 64")
        .run_to("1h");
    assert!(rig.result(0).requeues > 0);
    for index in 0..jobs.len() {
        assert!(rig.start_of(index) > 600 && rig.result(index).requeues <= 3, "{:?}", rig.result(index));
    }
}

#[test]
fn a_stockout_moves_to_the_next_zone_behind_the_nodes_names() {
    let policy = "zones = ['us-central1-a', 'us-central1-b']\nnode_count_dynamic_max = 4";
    let mut rig =
        Rig::new(policy, &stock("on-demand", 3), &[Job { requeueable: false, ..job("0s", 4, "5m") }]);
    rig.run_to("4m");
    let world = &rig.0.client.world;
    assert_eq!(
        world.vms().iter().map(|vm| world.zone_name(vm.zone)).collect::<Vec<_>>(),
        ["us-central1-b"; 4]
    );
    assert!(rig.run_to("10m").start_of(0) < 110);
}

#[test]
fn a_dry_pool_steers_jobs_to_the_partitions_other_pool() {
    let policy = "node_count_dynamic_max = 8\n[pool.b]\nmachine_type = 'g2-standard-8'\ninstance_template = 't'\n\
                  zones = ['us-central1-b']\nnode_count_dynamic_max = 8\nprice.on_demand = 4\n\
                  [partition.both]\npools = ['a', 'b']";
    let mut rig = Rig::new(policy, &stock("on-demand", 0), &[job("0s", 1, "20m"), job("30s", 2, "20m")]);
    rig.run_to("4m");
    assert_eq!([rig.capacities_under(0).len(), rig.capacities_under(1).len()], [1, 2]);
    assert_eq!([rig.result(0).requeues, rig.result(1).requeues], [1, 0]);
}
