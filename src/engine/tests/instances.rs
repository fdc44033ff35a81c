//! Observations that are late, wrong or about two instances with one name.

use super::*;

fn stopped(fact: InstanceFact) -> InstanceFact {
    InstanceFact { status: VmStatus::Stopped, ..fact }
}

/// The first node is up, and Slurm has the address of the first of its two instances.
fn with_two_instances(first: impl FnOnce(&mut Bench)) -> (Bench, [InstanceFact; 2]) {
    let mut bench = Bench::new(STATIC);
    let mut facts = [1, 2].map(|id| bench.instance(N0, id, Capacity::OnDemand));
    facts[1].started_at = Some(START - span("5m"));
    bench.runs_on(&facts[0]).views[0].1 = view("on busy");
    first(&mut bench);
    // The stray is listed first.
    bench.start(&[facts[1], facts[0]]);
    (bench, facts)
}

#[test]
fn a_paid_vm_that_was_taken_for_a_reserved_one_still_idles_out() {
    let ladder = "capacity = [{ kind = 'reservation', name = 'r' }, { kind = 'on-demand' }]";
    let mut bench = Bench::new(&format!("{DYNAMIC}idle_timeout = '1m'\n{ladder}"));
    let guess = bench.start_up("on", Capacity::Reservation);
    bench.pass("5m").expect(&[]);
    let class = bench.engine.catalog().class(ProviderId(0), Capacity::OnDemand);
    bench.list(&[InstanceFact { class, stock: None, ..guess }]).expect(&["PowerDown"]);
    assert_eq!(bench.engine.pool_status(PoolId(0)).stocks[0].ours, 0);
}

#[test]
fn a_node_that_was_last_busy_in_the_future_gets_one_whole_idle_timeout() {
    let mut bench = Bench::new(&format!("{DYNAMIC}idle_timeout = '5m'"));
    let fact = bench.instance(N0, 1, Capacity::OnDemand);
    bench.runs_on(&fact).views[0].1 = view("on");
    bench.details[0].1.last_busy = Some(START + span("1h"));
    bench.start(&[fact]).pass("4m50s").expect(&[]).pass("20s").expect(&["PowerDown"]);
}

#[test]
fn a_stopped_vm_that_starts_again_harms_no_job() {
    for (has_booted_again, effects) in [(true, &[][..]), (false, &["Fail"])] {
        let mut bench = Bench::new(STATIC);
        let (fact, as_of) = (bench.start_up("on busy", Capacity::OnDemand), bench.now);
        bench.pass("1m");
        if has_booted_again {
            bench.details[0].1.booted_at = Some(as_of + span("30s"));
        }
        bench.tell(Event::Inspected { target: fact.target(), as_of, found: Some(stopped(fact)) });
        bench.pass("1m").expect(effects);
    }
}

#[test]
fn a_late_listing_of_a_stop_or_of_maintenance_costs_no_job_and_no_vm() {
    let mut bench = Bench::new(STATIC);
    let fact = bench.start_up("on busy", Capacity::OnDemand);
    let over = Maintenance { starts: START - span("9m"), ends: START, can_reschedule: false, ongoing: true };
    for old in [stopped(fact), InstanceFact { maintenance: Some(over), ..stopped(fact) }] {
        assert!(bench.list(&[old]).actions.contains(&Action::Inspect(fact.target())));
        bench.pass("1m").inspect(fact).pass("1m").expect(&[]);
    }
}

#[test]
fn old_news_of_maintenance_evicts_no_job_that_started_after_it() {
    for (has_booted_again, is_evicted) in [(true, false), (false, true)] {
        let mut bench = Bench::new(STATIC);
        let (fact, as_of) = (bench.start_up("on busy", Capacity::OnDemand), bench.now);
        let window =
            Maintenance { starts: as_of, ends: as_of + span("20s"), can_reschedule: false, ongoing: true };
        bench.pass("1m");
        if has_booted_again {
            bench.details[0].1.booted_at = Some(as_of + span("30s"));
        }
        let found = Some(InstanceFact { maintenance: Some(window), ..stopped(fact) });
        let effects =
            bench.tell(Event::Inspected { target: fact.target(), as_of, found }).pass("5s").take_effects();
        assert_eq!(effects.contains(&"Down".into()), is_evicted, "{effects:?}");
    }
}

#[test]
fn a_stray_vm_does_not_hide_the_real_one() {
    let (mut bench, [real, _]) = with_two_instances(|_| ());
    assert!(!bench.actions.iter().any(
        |action| matches!(action, Action::SetAddresses(set) if set.last() != Some(&(N0, real.address)))
    ));
    assert_eq!(bench.expect(&["Delete 2"]).engine.node_status(N0).instance, Some(real.target()));
}

#[test]
fn no_second_vm_is_deleted_while_slurm_has_forgotten_the_nodes_address() {
    let mut bench = Bench::new(STATIC);
    let real = bench.instance(N0, 1, Capacity::OnDemand);
    let stray =
        InstanceFact { started_at: Some(START - span("5m")), ..bench.instance(N0, 2, Capacity::OnDemand) };
    bench.runs_on(&real).views[0].1 = view("on busy");
    bench.details[0].1.address = NodeAddress::Placeholder;
    bench.start(&[stray, real]).expect(&["Retire"]);
    assert_eq!(bench.engine.node_status(N0).instance, Some(real.target()));
    bench.runs_on(&real).show(N0, "on busy ours stopping").expect(&["Delete 2"]);
}

#[test]
fn of_two_vms_that_boot_for_one_node_neither_is_deleted_before_a_renewal() {
    let mut bench = Bench::new(DYNAMIC);
    bench.start(&[]).allocate(&[job(1, &[N0])]);
    let create = bench.creates()[0].clone();
    let real = bench.pass("2s").grant(&create, 1)[0];
    let stray = bench.instance(N0, 2, Capacity::OnDemand);
    bench.list(&[real, stray]).pass("5s").expect(&["PowerUp"]);
    bench.show(N0, "powering-up busy renewing").show(N0, "powering-up busy").expect(&["Reset 1", "Delete 2"]);
}

#[test]
fn a_duplicate_is_judged_again_after_a_pause() {
    let (mut bench, [_, second]) = with_two_instances(|bench| _ = bench.operate(Operation::Pause(true)));
    bench.pass("1m").expect(&[]).runs_on(&second).operate(Operation::Pause(false)).expect(&["Retire"]);
    assert_eq!(bench.engine.node_status(N0).instance, Some(second.target()));
}

#[test]
fn a_duplicate_is_judged_on_its_latest_sighting() {
    let (mut bench, [first, second]) = with_two_instances(|bench| _ = bench.operate(Operation::Pause(true)));
    // The second instance no longer runs, so its old address, which Slurm now shows, proves nothing.
    bench.inspect(stopped(second)).runs_on(&second).operate(Operation::Pause(false)).expect(&["Delete 2"]);
    assert_eq!(bench.engine.node_status(N0).instance, Some(first.target()));
}

#[test]
fn a_hold_keeps_both_instances_of_a_node() {
    let until = START + span("10m");
    let (mut bench, [first, _]) =
        with_two_instances(|bench| _ = bench.operate(Operation::Hold(vec![N0], Some(until))));
    let deletes =
        |bench: &mut Bench| bench.take_effects().iter().filter(|effect| effect.starts_with("Delete")).count();
    assert_eq!(deletes(bench.inspect(stopped(first)).pass("9m")), 0);
    assert_eq!(deletes(bench.pass("2m")), 1);
}
