//! Fault seeds that once broke an invariant. A change to how plans are drawn gives them other meanings.

use crate::sim::faults;

fn passes(seeds: &[u64]) {
    seeds.iter().for_each(|&seed| assert_eq!(faults::replay(seed, false), None, "seed {seed}"));
}

fn passes_with_upkeep(seeds: &[u64]) {
    seeds.iter().for_each(|&seed| assert_eq!(faults::replay(seed, true), None, "seed {seed}"));
}

#[test]
fn every_command_has_a_reason_and_a_node_gets_one_at_a_time() {
    passes(&[36, 5797, 10596]);
}

#[test]
fn an_admins_drain_comes_back_even_if_a_job_took_the_node_first() {
    passes(&[2712, 2733, 5783, 9617, 13367]);
}

#[test]
fn a_stopped_vm_that_starts_again_harms_no_job() {
    passes(&[910]);
}

#[test]
fn a_stray_vm_hides_neither_the_real_one_nor_a_deadline() {
    passes(&[992, 4262, 5000, 15559, 101296]);
}

#[test]
fn a_textbook_queue_keeps_jobs_off_vms_that_expire_under_them() {
    passes(&[56617]);
}

#[test]
fn a_node_that_comes_up_before_its_failure_is_sent_stays() {
    passes(&[18961, 39773, 46902]);
}

#[test]
fn no_vm_is_reset_on_the_strength_of_a_renewal_that_was_lost() {
    passes(&[14170, 26860, 30198]);
}

#[test]
fn a_seed_tells_the_same_story_each_time() {
    let story = faults::narrate(11);
    assert!(story.0.len() > 50);
    assert_eq!(story, faults::narrate(11));
}

#[test]
fn spares_are_not_started_in_a_loop_in_a_closed_pool() {
    passes(&[9595, 34904]);
}

#[test]
fn a_vm_is_not_replaced_while_its_reset_may_be_on_its_way() {
    passes(&[15717, 80233]);
}

#[test]
fn a_duplicate_is_judged_again_after_a_pause() {
    passes_with_upkeep(&[1136, 1494, 1800, 2476, 3108, 3224, 3296]);
}

#[test]
fn a_node_whose_host_could_not_be_reported_is_replaced() {
    passes_with_upkeep(&[22, 2048, 2338, 2560, 2820, 2866, 2986, 3132, 3984, 4154, 4178, 4508]);
}

#[test]
fn an_open_breaker_with_no_node_to_try_holds_up_no_rollout() {
    passes_with_upkeep(&[4052]);
}

#[test]
fn a_spare_makes_way_for_a_node_whose_hold_has_ended() {
    passes_with_upkeep(&[17974]);
}

#[test]
fn a_cap_passes_over_a_misconfigured_rung_and_buys_nothing() {
    passes_with_upkeep(&[6578, 7784, 10456, 17320, 18546, 19712, 19988]);
}

#[test]
fn a_late_listing_of_maintenance_that_is_over_costs_no_vm() {
    passes_with_upkeep(&[45520, 52118, 75382, 98852]);
}

#[test]
fn a_node_that_has_been_away_is_not_sent_again_for_the_same_cause() {
    passes_with_upkeep(&[51722, 70940, 81622, 82390, 89830]);
}

/// With the faults of upkeep or without, as `ebbtide faults` runs them.
fn passes_as_drawn(seeds: &[u64]) {
    seeds.iter().for_each(|&seed| assert_eq!(faults::narrate(seed).1, None, "seed {seed}"));
}

#[test]
fn a_stopped_vm_is_kept_from_registering_before_it_is_deleted() {
    passes_as_drawn(&[
        104542, 144556, 172896, 226086, 239712, 253472, 393096, 395496, 459652, 463628, 565136,
    ]);
    passes_as_drawn(&[
        660274, 736886, 739080, 794682, 858204, 863935, 878242, 905486, 926960, 962086, 987895,
    ]);
}

#[test]
fn a_vm_that_no_job_waits_for_is_not_reset() {
    passes_as_drawn(&[449541, 466500]);
}

#[test]
fn old_news_of_a_stop_evicts_no_job_and_fails_no_node() {
    passes_as_drawn(&[108800, 243770, 575599, 599696, 602760, 787138, 815505]);
}

#[test]
fn an_admins_drain_outlasts_a_suspension_that_no_reading_shows() {
    passes_as_drawn(&[243175, 476471]);
}

#[test]
fn a_node_that_falls_sick_as_its_admin_resumes_it_is_repaired() {
    passes_as_drawn(&[338230, 410362, 500996, 520672, 594822, 792154]);
}

#[test]
fn no_job_waits_for_ever_on_nodes_that_expire_in_turn_or_stay_sick() {
    passes_as_drawn(&[103466, 270261, 454362, 579578, 604070, 876022, 906916, 970456]);
}

#[test]
fn a_duplicate_is_judged_on_its_latest_sighting() {
    passes_as_drawn(&[240986, 595224, 715182, 813354, 973022]);
}

#[test]
fn a_rollout_does_not_replace_the_replacement() {
    passes_as_drawn(&[778170]);
}
