//! The world, driven as the simulator drives it.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::machines::Capacity;
use crate::time::Span;

const H4D: &str = "h4d-standard-192";

struct Rig {
    world: World,
    zone: Zone,
    now: Time,
    changes: Vec<Change>,
}

impl Rig {
    fn new(cloud: &str, timing: Timing) -> Rig {
        let mut world = World::new(&CloudFile::parse(cloud, "test").unwrap(), timing, Time::EPOCH);
        Rig { zone: world.zone("us-central1-a"), world, now: Time::EPOCH, changes: Vec::new() }
    }

    fn order(&mut self, capacity: Capacity) -> Order {
        let machine_type = self.world.machine_type(H4D);
        let mut spec = self.world.spec(machine_type, capacity);
        spec.run_duration = (capacity == Capacity::FlexStart).then_some(Span::from_hours(1));
        if capacity == Capacity::Reservation {
            spec.affinity = Affinity::Specific(ReservationTarget::named(self.world.name("r")));
        }
        Order { zone: self.zone, spec, payload: () }
    }

    fn names(&mut self, numbers: std::ops::Range<u32>) -> Vec<Name> {
        numbers.map(|number| self.world.name(&format!("n-{number}"))).collect()
    }

    fn bulk(&mut self, order: &Order, numbers: std::ops::Range<u32>) -> Result<OperationId, Refusal> {
        let names = self.names(numbers);
        self.world.bulk_insert(self.now, order, &names, names.len() as u32, None)
    }

    fn vm(&self, name: &str) -> &Vm<()> {
        self.world.get(self.zone, self.world.find_name(name).unwrap()).unwrap()
    }

    fn delete(&mut self, name: &str) {
        let name = self.world.name(name);
        self.world.delete(self.now, self.zone, name, None).unwrap();
    }

    fn run_to(&mut self, secs: i64) {
        self.now = Time::from_secs(secs);
        self.world.advance(self.now, &mut self.changes);
    }

    fn flex_group(&mut self) -> (Zone, Name) {
        let (name, spec) = (self.world.name("g"), self.order(Capacity::FlexStart).spec);
        self.world.add_original_template(self.now, (Scope::Global, name), spec, ());
        self.world.create_group(self.now, (self.zone, name), name, None, (), None).unwrap();
        (self.zone, name)
    }

    /// Each billed stretch as seconds from, seconds to and why it ended.
    fn bills(&self) -> Vec<(i64, i64, Cause)> {
        let bills = self.changes.iter().filter_map(|change| match change.what {
            Happened::Stopped { cause, bill, .. } | Happened::Gone { cause, bill: Some(bill), .. } => {
                Some((bill.running_since.secs(), bill.end.secs(), cause))
            }
            _ => None,
        });
        bills.collect()
    }
}

#[test]
fn a_vm_is_billed_from_running_to_gone() {
    let mut rig = Rig::new("", Timing::simulator());
    let order = rig.order(Capacity::OnDemand);
    rig.bulk(&order, 0..1).unwrap();
    rig.run_to(79);
    assert_eq!((rig.vm("n-0").booted, rig.world.next_wake()), (false, Some(Time::from_secs(80))));
    rig.run_to(100);
    rig.delete("n-0");
    rig.run_to(1000);
    assert_eq!((rig.bills(), rig.world.next_wake()), (vec![(20, 130, Cause::Deleted)], None));
}

#[test]
fn zero_timings_settle_at_once_and_the_lowest_address_is_reused() {
    let mut rig = Rig::new("", Timing::zero());
    let order = rig.order(Capacity::OnDemand);
    rig.bulk(&order, 0..255).unwrap();
    rig.run_to(0);
    assert!(rig.vm("n-254").booted);
    assert_eq!(rig.vm("n-254").address, Some([127, 1, 1, 1].into()));
    rig.delete("n-9");
    rig.delete("n-4");
    rig.bulk(&order, 9..10).unwrap();
    assert_eq!(rig.vm("n-9").address, Some([127, 1, 0, 5].into()));
}

#[test]
fn doomed_vms_are_listed_briefly_and_never_billed() {
    let cloud = "faults.doomed_listed = 1\nstock = [{ zone = 'us-central1-a', count = 1 }]";
    let mut rig = Rig::new(cloud, Timing::simulator());
    let order = rig.order(Capacity::OnDemand);
    let operation = rig.bulk(&order, 0..2).unwrap();
    assert_eq!(rig.world.list(rig.now).count(), 2);
    rig.run_to(20);
    assert!(matches!(rig.world.operation(operation).unwrap().error, Some(Refusal::Stockout(..))));
    assert_eq!((rig.world.vm_count(), rig.bills()), (0, vec![]));
}

#[test]
fn listings_lag_but_reading_by_name_does_not() {
    let mut rig = Rig::new("faults = { listing_omits = 0.1, listing_omits_address = 0.1 }", Timing::zero());
    let order = rig.order(Capacity::OnDemand);
    rig.bulk(&order, 0..500).unwrap();
    let addressed =
        |secs| rig.world.list(Time::from_secs(secs)).filter(|listed| listed.address.is_some()).count();
    assert!((370..440).contains(&addressed(89)), "{}", addressed(89));
    assert_eq!(addressed(90), 500);
    assert!((0..500).all(|number| rig.vm(&format!("n-{number}")).address.is_some()));
}

#[test]
fn flex_start_waits_for_quota_and_then_expires() {
    let cloud = "quota = [{ metric = 'PREEMPTIBLE_CPUS', region = 'us-central1', limit = 0 }]
        event = [{ at = '1000s', kind = 'quota', metric = 'PREEMPTIBLE_CPUS', region = 'us-central1', limit = 192 }]";
    let mut rig = Rig::new(cloud, Timing::simulator());
    let order = rig.order(Capacity::FlexStart);
    let wait = Span::from_secs(2000);
    let inserts: Vec<_> = rig
        .names(0..2)
        .iter()
        .map(|&name| rig.world.insert(rig.now, &order, name, wait, None).unwrap())
        .collect();
    rig.run_to(2000);
    assert!(matches!(rig.world.operation(inserts[1]).unwrap().error, Some(Refusal::WaitExpired(..))));
    rig.run_to(9000);
    assert_eq!(rig.bills(), [(1020, 4650, Cause::Expired)]);
}

#[test]
fn a_grant_can_overtake_a_cancel() {
    for (odds, vms) in [(0, 0), (1, 3)] {
        let mut rig = Rig::new(&format!("faults.grant_races_cancel = {odds}"), Timing::simulator());
        let (group, names, request) = (rig.flex_group(), rig.names(0..3), rig.world.name("q"));
        rig.world.create_request(rig.now, group, request, &names, None, None).unwrap();
        let cancel = rig.world.cancel_request(rig.now, group, request, None).unwrap();
        rig.run_to(1000);
        assert_eq!((rig.world.vm_count(), rig.world.operation(cancel).unwrap().failed()), (vms, vms > 0));
    }
}

#[test]
fn any_affinity_drains_an_open_reservation_and_a_calendar_one_ends_its_vms() {
    let place = format!("zone = 'us-central1-a', machine_type = '{H4D}', count = 1");
    let cloud = format!(
        "reservation = [{{ name = 'open', specific = false, {place} }}, {{ name = 'r', calendar = true, ends = '1h', {place} }}]"
    );
    let mut rig = Rig::new(&cloud, Timing::zero());
    let mut order = rig.order(Capacity::OnDemand);
    order.spec.affinity = Affinity::Any;
    rig.bulk(&order, 0..2).unwrap();
    assert_eq!([rig.vm("n-0").capacity, rig.vm("n-1").capacity], [Capacity::Reservation, Capacity::OnDemand]);
    let mut order = rig.order(Capacity::Reservation);
    order.spec.provisioning = Provisioning::ReservationBound;
    rig.bulk(&order, 2..3).unwrap();
    rig.run_to(4000);
    assert_eq!(rig.bills(), [(0, 3600, Cause::ReservationEnded)]);
    assert!(matches!(rig.bulk(&order, 2..3), Err(Refusal::ReservationMissing(_))));
}

#[test]
fn a_sub_block_policy_holds_22() {
    let mut rig = Rig::new("", Timing::zero());
    let (mut order, key) = (rig.order(Capacity::OnDemand), (rig.world.region(rig.zone), rig.world.name("p")));
    rig.world
        .create_policy(rig.now, key, Placement { max_distance: Some(1), ..Default::default() }, (), None)
        .unwrap();
    order.spec.placement = Some(key.1);
    rig.bulk(&order, 0..15).unwrap();
    assert!(matches!(rig.bulk(&order, 15..30), Err(Refusal::Invalid { .. })));
    rig.bulk(&order, 15..22).unwrap();
}

#[test]
fn only_some_series_place_a_flex_start_group() {
    let mut rig = Rig::new("", Timing::zero());
    let key = (rig.world.region(rig.zone), rig.world.name("p"));
    rig.world
        .create_policy(rig.now, key, Placement { workload: true, ..Default::default() }, (), None)
        .unwrap();
    let placed = [H4D, "a3-ultragpu-8g", "a3-megagpu-8g", "g2-standard-4"].map(|name| {
        let machine_type = rig.world.machine_type(name);
        let spec = Spec { placement: Some(key.1), ..rig.world.spec(machine_type, Capacity::FlexStart) };
        rig.world.check_placement(rig.now, rig.zone, &spec, 2, true).is_ok()
    });
    assert_eq!(placed, [true, true, false, false]);
}

#[test]
fn moved_maintenance_stops_the_vm_once() {
    let cloud = "event = [
        { at = '1m', kind = 'maintenance', vm = 'n-0', starts_in = '100s', lasts = '50s' },
        { at = '2m', kind = 'maintenance', vm = 'n-0', starts_in = '180s', lasts = '50s' }]";
    let mut rig = Rig::new(cloud, Timing::zero());
    let order = rig.order(Capacity::OnDemand);
    rig.bulk(&order, 0..1).unwrap();
    rig.run_to(1000);
    assert!(rig.vm("n-0").booted && rig.vm("n-0").maintenance.is_none());
    rig.delete("n-0");
    rig.run_to(1000);
    assert_eq!(rig.bills(), [(0, 300, Cause::Maintenance), (350, 1000, Cause::Deleted)]);
}

#[test]
fn a_spread_has_its_median_and_95th_percentile() {
    let mut streams = random::Streams::new(1);
    let delay = Delay::Spread { median: Span::from_secs(40), p95: Span::from_secs(90) };
    let mut draws: Vec<_> = (0..10_000).map(|_| streams.delay(Purpose::Boot, delay).secs()).collect();
    draws.sort_unstable();
    assert!((38..42).contains(&draws[5000]) && (86..94).contains(&draws[9500]));
}

#[test]
fn nothing_piles_up_over_many_lifetimes() {
    let mut rig = Rig::new("faults.spot_lifetime = '3000d'", Timing::zero());
    let (order, names) = (rig.order(Capacity::Spot), rig.names(0..1));
    rig.bulk(&order, 1..50).unwrap();
    for minute in 0..20_000 {
        rig.world.bulk_insert(rig.now, &order, &names, 1, Some(minute as u128)).unwrap();
        rig.run_to(minute * 60);
        rig.delete("n-0");
    }
    assert!(rig.world.operations().count() < 200 && rig.world.timers.len() < 400);
    assert!(rig.world.operation_for(0).is_none() && rig.world.operation_for(19_999).is_some());
}

/// Random calls under every fault, and then everything is deleted.
fn storm(seed: u64) -> Rig {
    let cloud = format!(
        "seed = {seed}
        timing = {{ provision = {{ median = '20s', p95 = '90s' }}, flex_wait = '1m', operation = '5s' }}
        faults = {{ spot_lifetime = '5m', vm_lifetime = '20m', never_boots = 0.1, doomed_listed = 0.5, immediate_errors = 0.2, busy_deletes = 0.3, grant_races_cancel = 0.5 }}
        stock = [{{ zone = 'us-central1-a', count = 5 }}]
        quota = [{{ metric = 'CPUS', region = 'us-central1', limit = 1152 }}]
        reservation = [{{ name = 'r', zone = 'us-central1-a', machine_type = '{H4D}', count = 2 }}]"
    );
    let (mut rig, mut dice) = (Rig::new(&cloud, Timing::simulator()), ChaCha8Rng::seed_from_u64(seed));
    let (group, names, zone) = (rig.flex_group(), rig.names(0..12), rig.zone);
    for step in 0..200 {
        rig.run_to(step * 15);
        let order = rig.order(Capacity::ALL[dice.random_range(0..4)]);
        let some = &names[dice.random_range(0..11)..][..2];
        let (world, now, vm) = (&mut rig.world, rig.now, some[0]);
        let (starts_in, lasts) = (Span::from_secs(20), Span::from_secs(40));
        let maintenance =
            Event::Maintenance { vm: world.text(vm).into(), starts_in, lasts, can_reschedule: true };
        // Most of these are refused, which is part of the test.
        let _accepted = match dice.random_range(0..11) {
            0 | 1 => world.bulk_insert(now, &order, some, 1, None).is_ok(),
            2 => world.insert(now, &order, vm, Span::from_secs(90), None).is_ok(),
            3 | 4 => world.delete(now, zone, vm, None).is_ok(),
            5 => world.reset(now, zone, vm, None).is_ok(),
            6 => world.create_request(now, group, vm, some, None, None).is_ok(),
            7 => world.cancel_request(now, group, vm, None).is_ok(),
            8 => world.delete_request(now, group, vm, None).is_ok(),
            9 => world.delete_members(now, group, some, true, None).is_ok(),
            _ => world.apply(now, &maintenance).is_ok(),
        };
        assert!(world.quotas()[0].usage <= 5 * 192 && world.reservations()[0].in_use() <= 2, "seed {seed}");
    }
    rig.world.apply(rig.now, &Event::Faults(Faults::default())).unwrap();
    rig.world.delete_group(rig.now, group, None).unwrap();
    for vm in names {
        if rig.world.get(zone, vm).is_some_and(|vm| vm.group.is_none()) {
            rig.world.delete(rig.now, zone, vm, None).unwrap();
        }
    }
    rig.run_to(20_000);
    rig
}

#[test]
fn storms_leak_nothing_and_bill_each_stretch_once() {
    for seed in 0..200 {
        let Rig { world, changes, .. } = storm(seed);
        let left =
            (world.leaks(), world.quotas()[0].usage, world.reservations()[0].in_use(), world.next_wake());
        assert_eq!(left, (Leaks::default(), 0, 0, None), "seed {seed}");
        assert!(world.operations().all(|operation| operation.ended.is_some()), "seed {seed}");
        assert!(changes.is_sorted_by_key(|change| change.at), "seed {seed}");
        let (mut billed, mut powered) = (BTreeSet::new(), BTreeSet::new());
        for change in changes {
            let in_order = match change.what {
                Happened::Running(vm) => billed.insert(vm.id) && powered.insert(vm.id),
                Happened::Reset(vm) => powered.insert(vm.id),
                Happened::Booted(vm) => powered.contains(&vm.id),
                Happened::PoweredOff { vm, .. } => powered.remove(&vm.id),
                Happened::Stopped { vm, .. } => billed.remove(&vm.id),
                Happened::Gone { vm, bill, .. } => billed.remove(&vm.id) == bill.is_some(),
                _ => true,
            };
            assert!(in_order, "seed {seed}: {change:?}");
        }
        assert!(billed.is_empty() && powered.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_seed_decides_everything() {
    assert_eq!(storm(1).changes, storm(1).changes);
    assert_ne!(storm(1).changes, storm(2).changes);
}

#[test]
fn a_bad_cloud_file_is_refused_with_its_line() {
    for (text, expected) in [
        ("seed = 1\nsed = 2", "c.toml:2: unknown field `sed`"),
        ("[timing]\n\nboot = 60", "c.toml:3: invalid type: integer `60`, expected a duration"),
        ("[timing]\nboot = { median = '9s', p95 = '1s' }", "c.toml:2: median (9s)"),
        ("[faults]\nnever_boots = 10", "c.toml:2: 10 is not a fraction"),
        ("[[quota]]\nmetric = 'cpu'", "c.toml:2: `cpu` is not a quota metric"),
        ("\n[[event]]\nat = '1m'\nkind = 'outage'\nlast = '1m'", "c.toml:2: unknown field `last`"),
        (
            "\n[[reservation]]\nname = 'r'\nzone = 'z'\nmachine_type = 'm'\ncount = 1\ncalendar = true",
            "c.toml:2: reservation `r`: a calendar",
        ),
    ] {
        let error = CloudFile::parse(text, "c.toml").unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_file_may_have_a_byte_order_mark_and_crlf_but_not_any_size() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}seed = 7\r\n[timing]\r\nboot = '1s'\r\n").unwrap();
    assert_eq!(
        CloudFile::load(&file).unwrap(),
        CloudFile::parse("seed = 7\ntiming.boot = '1s'", "").unwrap()
    );
    std::fs::write(&file, "#".repeat(5 << 20)).unwrap();
    assert!(matches!(CloudFile::load(&file), Err(CloudFileError::TooLarge { .. })));
}

#[test]
fn recurring_maintenance_stops_the_vms_that_ran_at_its_notice() {
    let mut rig =
        Rig::new("maintenance = { every = '1000s', notice = '300s', lasts = '100s' }", Timing::sandbox());
    let order = rig.order(Capacity::OnDemand);
    rig.bulk(&order, 0..1).unwrap();
    rig.run_to(701);
    rig.bulk(&order, 1..2).unwrap();
    rig.run_to(2001);
    let stopped_at: Vec<i64> = rig.bills().iter().map(|bill| bill.1).collect();
    assert_eq!(stopped_at, [1000, 2000, 2000]);
    assert!(CloudFile::parse("maintenance = { every = '1d', notice = '7d', lasts = '4h' }", "test").is_err());
}

impl ReservationTarget {
    fn named(name: Name) -> ReservationTarget {
        ReservationTarget { name, owner: None, block: None, sub_block: None }
    }
}
