//! Clusters that have got into a corner, and must find their way out.

use super::*;
use crate::engine::{self, Operation, Power};
use crate::sim::faults;

const SHORT_LIVED: &str = "node_count_dynamic_max = 2\nreuse = true\nidle_timeout = '1h'\n\
                           capacity = [{ kind = 'flex-start', wait = '2h', run_duration = '20m' }]";

#[test]
fn a_seed_tells_the_same_story_each_time() {
    let story = faults::narrate(11);
    assert!(story.0.len() > 50);
    assert_eq!(story, faults::narrate(11));
}

#[test]
fn a_textbook_queue_keeps_jobs_off_vms_that_expire_under_them() {
    for scheduler in [Scheduler::Fcfs, Scheduler::Easy] {
        let jobs = vec![job("0s", 2, "1m"), job("15m", 2, "12m")];
        let mut rig =
            Rig::of(Setup { scheduler, ..setup(SHORT_LIVED, "timing.flex_wait = '10s'", jobs, &[]) });
        rig.run_to("2h");
        assert_eq!((rig.result(1).fate, rig.result(1).requeues), (Fate::Completed, 0));
    }
}

#[test]
fn no_job_waits_for_ever_on_nodes_that_expire_in_turn() {
    // Each VM expires before a request that is sent at its start is granted.
    let mut rig =
        Rig::new(SHORT_LIVED, "timing.flex_wait = '25m'", &[job("0s", 1, "1m"), job("30m", 2, "1m")]);
    assert!(rig.run_to("6h").start_of(1) < 3 * 3600);
}

#[test]
fn spares_are_not_started_in_a_loop_in_a_closed_pool() {
    let mut rig =
        Rig::new("node_count_dynamic_max = 4\nmin_idle = 2", &stock("on-demand", 0), &[job("0s", 1, "1m")]);
    let starts = |rig: &Rig| rig.notes(EventKind::Started).len();
    let before = starts(rig.run_to("1h"));
    assert!((1..=20).contains(&(starts(rig.run_to("2h")) - before)), "{before}, then {}", starts(&rig));
}

#[test]
fn a_spare_makes_way_for_a_node_whose_hold_has_ended() {
    let policy = "node_count_static = 1\nnode_count_dynamic_max = 1\nmin_idle = 1\nidle_timeout = '1m'";
    let mut rig = Rig::new(policy, "", &[job("0s", 1, "1s")]);
    let until = rig.run_to("10m").0.now + span("20m");
    rig.0.tell(engine::Event::Operate(Operation::Hold(vec![NodeId(0)], Some(until))));
    assert_eq!(rig.run_to("29m").view(1).power, Power::On);
    assert_eq!(rig.run_to("35m").view(1).power, Power::Off);
}

#[test]
fn a_cap_passes_over_a_misconfigured_rung_and_buys_nothing() {
    let policy = "node_count_dynamic_max = 1\ncapacity = [{ kind = 'on-demand', instance_template = 'gone' }, \
                  { kind = 'reservation', name = 'r' }, { kind = 'spot' }]";
    let cloud = format!("{}[[template]]\nname = 'gone'\nmissing = true", reservation(1));
    let mut rig = Rig::new(policy, &cloud, &[job("0s", 1, "1h")]);
    rig.0.tell(engine::Event::Capped { pool: PoolId(0), reason: Some("spent".into()) });
    assert_eq!(rig.run_to("5m").capacities_under(0), [Capacity::Reservation]);
    assert_eq!(rig.tries(Outcome::Pending).len(), 1);
}

#[test]
fn a_step_of_the_clock_delays_no_job_and_keeps_no_idle_vm() {
    for step in [span("2h"), span("2h") * -1] {
        let mut rig = Rig::new("node_count_dynamic_max = 2", "", &[job("0s", 1, "1m"), job("4m", 2, "1m")]);
        rig.run_to("3m").0.step_clock(step);
        assert!(rig.run_to("20m").start_of(1) < 6 * 60);
        assert_eq!(rig.leaks(), Leaks::default());
    }
}
