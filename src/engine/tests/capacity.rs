//! The ladder, when a provider answers with an error that we do not know, or makes another kind of instance.

use super::*;
use crate::provider::Extent;

const SPOT_THEN_PAID: &str =
    "node_count_dynamic_max = 4\ncapacity = [{ kind = 'spot' }, { kind = 'on-demand' }]\n";

fn unknown() -> Failure {
    Failure { extent: Extent::Location, ..Failure::new(FailureClass::Config, "WIDGET: none left") }
}

fn stockout() -> Failure {
    Failure::new(FailureClass::Stockout, "none left")
}

impl Bench {
    fn with_job(pool: &str, nodes: &[NodeId]) -> Bench {
        let mut bench = Bench::new(pool);
        bench.start(&[]).allocate(&[job(1, nodes)]);
        bench
    }

    /// Ends the latest request without instances.
    fn answer(&mut self, failure: Failure) -> &mut Bench {
        let request = self.creates().pop().unwrap().request.id;
        self.tell(Event::Created { request, instances: &[], failure: Some(failure), taken: &[] })
    }

    /// The rung and location of each request.
    fn asked(&self) -> Vec<(usize, u16)> {
        self.creates().iter().map(|create| (create.rung, create.request.location.0)).collect()
    }

    fn said(&self, words: &str) -> usize {
        let says = |record: &Record| record.kind.reason(self.engine.fleet()).contains(words);
        self.actions.iter().filter(|action| matches!(action, Action::Record(record) if says(record))).count()
    }
}

#[test]
fn an_unknown_error_tries_the_rung_s_other_zones_and_no_later_rung() {
    for answers in [[unknown(), unknown()], [unknown(), stockout()], [stockout(), unknown()]] {
        let mut bench = Bench::with_job(SPOT_THEN_PAID, &[N0, N1]);
        answers.into_iter().for_each(|failure| _ = bench.answer(failure));
        assert_eq!(bench.pass("5s").asked(), [(0, 0), (0, 1)]);
        // It may be a shortage, so smaller jobs still get their turn.
        assert_eq!(bench.said("no request for 2 or more VMs"), 1);
        assert!(bench.said("WIDGET: none left") > 1 && bench.did("Fail"));
    }
}

#[test]
fn a_known_mistake_tries_no_other_zone() {
    let mut bench = Bench::with_job(SPOT_THEN_PAID, &[N0]);
    bench.answer(Failure::new(FailureClass::Config, "no such subnet")).pass("5s");
    assert!(bench.asked() == [(0, 0)] && bench.did("Fail"));
}

#[test]
fn an_unknown_error_that_passes_within_the_rung_s_wait_is_forgotten() {
    let mut bench = Bench::with_job(&SPOT_THEN_PAID.replace("'spot'", "'spot', wait = '5m'"), &[N0]);
    bench.answer(unknown());
    let mut answered = 1;
    for _ in 0..400 {
        if bench.read().creates().get(answered).is_some_and(|create| create.rung == 0) {
            bench.answer(stockout());
            answered += 1;
        }
    }
    assert_eq!(bench.asked().pop(), Some((1, 0)));
}

#[test]
fn a_quota_that_all_regions_share_rules_out_the_whole_rung() {
    let pool = SPOT_THEN_PAID.replace("'spot'", "'spot', zones = ['us-central1-a', 'us-east1-b']");
    for (extent, rung) in [(Extent::OfClass, 0), (Extent::Everywhere, 1)] {
        let mut bench = Bench::with_job(&pool, &[N0]);
        bench.answer(Failure { extent, ..Failure::new(FailureClass::Quota, "GPUs") });
        assert_eq!(bench.asked()[1].0, rung);
    }
}

#[test]
fn a_queued_job_is_told_once_what_holds_it_up_and_only_a_shortage_leads_on() {
    let pool = SPOT_THEN_PAID.replace("'spot'", "'flex-start', wait = '2m', zones = ['us-central1-a']");
    for (obstacle, requests) in [(Failure::new(FailureClass::Quota, "over CPUS"), 2), (unknown(), 1)] {
        let mut bench = Bench::with_job(&pool, &[N0, N1]);
        let request = bench.creates()[0].request.id;
        for _ in 0..3 {
            bench.tell(Event::HeldUp { request, obstacle: obstacle.clone() });
        }
        assert_eq!(bench.said(&format!("still queued: {}", obstacle.message)), 1);
        assert!(!bench.actions.iter().any(|action| matches!(action, Action::Withdraw(_))));
        bench.pass("2m").answer(Failure::new(FailureClass::Cancelled, "withdrawn")).pass("5s");
        assert!(bench.asked().len() == requests && bench.said(&obstacle.message) > 1, "{obstacle:?}");
    }
}

#[test]
fn a_metered_instance_in_place_of_a_reserved_one_is_replaced_or_fails_its_node() {
    let pool = format!("{DYNAMIC}capacity = [{{ kind = 'reservation', name = 'r' }}]");
    for (class, effect) in [(FailureClass::ReservationFull, "PowerUp"), (FailureClass::Config, "Fail")] {
        let mut bench = Bench::with_job(&pool, &[N0]);
        let (request, now) = (bench.creates()[0].request.id, bench.now);
        let made = InstanceFact {
            created_at: now,
            started_at: Some(now),
            ..bench.instance(N0, 1, Capacity::OnDemand)
        };
        let failure = Some(Failure::new(class, "made on demand"));
        bench.tell(Event::Created { request, instances: &[made], failure, taken: &[] }).pass("10s");
        assert_eq!((bench.said("is billed as on-demand"), bench.said("created")), (1, 0));
        assert!(bench.did(effect), "{class:?}");
    }
}

#[test]
fn an_instance_that_loses_its_reservation_takes_no_further_job() {
    let mut bench = Bench::new(&format!("{DYNAMIC}capacity = [{{ kind = 'reservation', name = 'r' }}]"));
    bench.start_up("on busy", Capacity::Reservation);
    let metered = bench.instance(N0, 1, Capacity::OnDemand);
    bench.list(&[metered]).expect(&["Retire"]);
}
