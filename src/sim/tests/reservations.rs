//! Reserved capacity: used first, never by accident, and billed used or not.

use super::*;
use crate::provider::StockState;
use crate::report::Part;

const THEN_ON_DEMAND: &str =
    "node_count_dynamic_max = 6\ncapacity = [{ kind = 'reservation', name = 'r' }, { kind = 'on-demand' }]";
const THEN_FLEX: &str =
    "capacity = [{ kind = 'reservation', name = 'r' }, { kind = 'flex-start', wait = '3h' }]";
const SLOW_QUEUE: &str = "timing.flex_wait = '2h'\n";

#[test]
fn s7_a_reservation_that_cannot_be_read_is_used_and_shown_as_unknown() {
    let mut rig = Rig::new(THEN_ON_DEMAND, &(reservation(4) + "readable = false"), &[job("0s", 2, "10m")]);
    assert_eq!(rig.run_to("5m").capacities_under(0), [Capacity::Reservation; 2]);
    let status = rig.pool(0).stocks[0];
    assert_eq!((status.state, status.ours), (StockState::Unknown, 2));
}

#[test]
fn s8_a_misspelt_reservation_is_an_error_and_buys_nothing() {
    for readable in [true, false] {
        let policy = format!(
            "zones = ['us-central1-a', 'us-central1-b']\n{}",
            THEN_ON_DEMAND.replace("'r'", "'typo'")
        );
        let mut rig = Rig::new(&policy, &reservation(4), &[job("0s", 2, "10m")]);
        rig.0.client.may_read_reservations = readable;
        rig.run_to("2h");
        assert!(rig.tries(Outcome::Pending).iter().all(|(_, step, _)| step.label == Capacity::Reservation));
        assert!(rig.tries(Outcome::Created).is_empty());
        assert!(
            rig.notes(EventKind::Failed)
                .iter()
                .all(|why| why.starts_with("configuration error") && why.contains("`typo`"))
        );
        assert!(rig.result(0).requeues > 0);
    }
}

#[test]
fn a_full_reservation_that_cannot_be_read_is_no_typo_to_a_job_in_another_zone() {
    let policy = format!("zones = ['us-central1-a', 'us-central1-b']\n{THEN_ON_DEMAND}");
    let cloud = reservation(0) + &stock("on-demand", 0);
    let mut rig = Rig::new(&policy, &cloud, &[job("0s", 1, "1m"), job("5m", 2, "1m")]);
    rig.0.client.may_read_reservations = false;
    // A new service has none of the first readings.
    rig.0.crash(Span::ZERO, false);
    // The second job gets the first one's VM, which is in the zone without the reservation.
    assert!(rig.run_to("10m").start_of(1) < 420);
    assert_eq!(rig.notes(EventKind::Failed), [""; 0]);
}

#[test]
fn a_job_is_not_held_to_a_zone_in_which_its_pool_has_nothing() {
    let policy = "zones = ['us-central1-a', 'us-central1-b']\nnode_count_dynamic_max = 2\n\
                  capacity = [{ kind = 'reservation', name = 'r' }]\n\
                  [pool.b]\nmachine_type = 'n2-standard-2'\ninstance_template = 't'\nzones = ['us-central1-b']\n\
                  node_count_static = 1\n[partition.both]\npools = ['a', 'b']";
    let mut rig = Rig::new(policy, &reservation(2), &[job("0s", 3, "1m")]);
    assert_eq!((rig.run_to("5m").start_of(0), rig.result(0).requeues), (81, 0));
}

#[test]
fn a_job_takes_the_free_slots_and_buys_the_rest() {
    let mut rig = Rig::new(THEN_ON_DEMAND, &reservation(2), &[job("0s", 5, "10m")]);
    let [reserved, paid] = [Capacity::Reservation, Capacity::OnDemand];
    assert_eq!(rig.run_to("5m").capacities_under(0), [reserved, reserved, paid, paid, paid]);
    let left: Vec<_> = rig.run_to("1h").0.client.world.vms().iter().map(|vm| vm.capacity).collect();
    assert_eq!(left, [reserved; 2], "idle reserved VMs stay, and paid ones go");
}

#[test]
fn a_job_that_waits_while_dynamic_reserved_nodes_fall_idle_ends_up_on_reserved_capacity() {
    // It cannot be requeued, so the idle VMs have to give up their slots.
    let jobs = [job("0s", 2, "10m"), Job { requeueable: false, ..job("3m", 2, "30m") }];
    let policy = format!("node_count_dynamic_max = 4\n{THEN_FLEX}");
    let mut rig = Rig::new(&policy, &format!("{SLOW_QUEUE}{}", reservation(2)), &jobs);
    assert_eq!(rig.run_to("10m").leaks().open_requests, 1);
    assert_eq!(rig.run_to("15m").capacities_under(1), [Capacity::Reservation; 2]);
    assert_eq!(rig.leaks(), Leaks { vms: 2, ..Leaks::default() });
}

#[test]
fn a_job_that_waits_while_static_reserved_nodes_fall_idle_ends_up_on_reserved_capacity() {
    let policy = format!("node_count_static = 2\nnode_count_dynamic_max = 2\n{THEN_FLEX}");
    let jobs = [job("0s", 2, "10m"), job("3m", 2, "30m")];
    let mut rig = Rig::new(&policy, &format!("{SLOW_QUEUE}{}", reservation(2)), &jobs);
    assert_eq!(rig.run_to("9m").leaks().open_requests, 1);
    assert_eq!(rig.run_to("11m").capacities_under(1), [Capacity::Reservation; 2]);
    assert_eq!((rig.result(1).requeues, rig.leaks()), (1, Leaks { vms: 2, ..Leaks::default() }));
}

#[test]
fn a_reservation_is_billed_in_full_from_the_first_arrival_to_the_last_end() {
    let (_, summary) = replay(setup(THEN_ON_DEMAND, &reservation(4), vec![job("0s", 1, "1h")], &[]));
    assert_eq!(summary.node_s.total, 4.0 * summary.makespan_s);
    assert_eq!((summary.node_s[Part::Busy], summary.node_s[Part::Booting]), (3600.0, 60.0));
    assert!(summary.node_s[Part::UnusedReservation] > 3.0 * summary.makespan_s);
}

#[test]
fn an_automatic_or_degraded_reservation_gives_what_it_holds_and_no_more() {
    let policy =
        "node_count_dynamic_max = 4\ncapacity = [{ kind = 'reservation', name = 'r' }, { kind = 'spot' }]";
    for cloud in [reservation(2) + "specific = false", reservation(3) + "degraded = 1"] {
        let mut rig = Rig::new(policy, &cloud, &[job("0s", 3, "1h")]);
        let mut expected = [Capacity::Reservation, Capacity::Reservation, Capacity::Spot];
        expected.sort();
        assert_eq!(rig.run_to("30m").capacities_under(0), expected);
    }
}
