//! The promises of [`Provider`], as tests that [`suite`] runs on one implementation.
//!
//! A check of a queue or a stock is for a provider that has one, and its [`Subject`] says whether it does.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{
    Create, FailureClass, Instance, Outcome, Provider, Request, StockState, Verb, VmStatus, catalog,
};
use crate::policy::Policy;
use crate::time::{Span, Time};

const DEADLINE: Duration = Duration::from_secs(60);

/// A provider under test, and a hand on what is behind it. Its policy has one pool, of at least four nodes.
pub(crate) trait Subject: Sized {
    /// A rung that gives an instance at once, or refuses.
    const PLAIN: usize;
    /// A rung whose requests queue until [`Self::grant`].
    const QUEUED: Option<usize>;
    /// A rung with a stock of three.
    const STOCKED: Option<usize>;

    async fn start() -> Self;
    fn policy(&self) -> &Policy;
    /// A new connection, which remembers nothing of the earlier ones.
    fn connect(&self) -> Arc<dyn Provider>;
    /// Leaves room for so many instances of the plain rung.
    async fn set_room(&self, count: u32);
    async fn grant(&self);
    /// Nothing answers from now on.
    async fn cut_off(&self);
    /// Makes an instance that is not ours, and returns when it exists.
    async fn plant_foreign(&self, name: &str);
    async fn exists(&self, name: &str) -> bool;
}

/// Declares every check as a test of this subject.
macro_rules! suite {
    ($subject:ty) => {
        crate::provider::conformance::suite!($subject:
            what_is_made_is_listed_read_and_recovered
            a_request_makes_its_least_count_or_nothing
            an_id_is_never_given_again_and_reaches_no_later_instance
            a_foreign_instance_is_never_reported_or_touched
            resolving_finds_what_a_request_made_and_makes_nothing
            a_reset_keeps_the_instance
            an_outage_is_an_error_and_never_an_empty_answer
            a_queued_request_is_listed_recovered_and_granted
            a_withdrawn_request_leaves_nothing
            a_stock_is_counted_and_refuses_more_than_it_has
        );
    };
    ($subject:ty: $($check:ident)*) => {$(
        #[tokio::test]
        async fn $check() {
            let check = crate::provider::conformance::$check(<$subject as crate::provider::conformance::Subject>::start().await);
            crate::provider::conformance::in_time(check).await;
        }
    )*};
}
pub(crate) use suite;

pub(crate) async fn in_time(check: impl Future<Output = ()>) {
    tokio::time::timeout(DEADLINE, check).await.expect("the check ends in time");
}

/// All or nothing, in the rung's first location.
fn order(subject: &impl Subject, rung: usize, serial: u64, nodes: Range<u32>) -> Create {
    let (policy, pool) = (subject.policy(), subject.policy().pools[0].clone());
    let offering = catalog().offerings(&pool, &pool.rungs[rung]).remove(0);
    let names = nodes.clone().map(|index| format!("{}-{}-{index}", policy.cluster, pool.name)).collect();
    let (zone, capacity, sent_at) = (offering.location, offering.class.label, Time::now());
    Create {
        attempt: Request { serial, pool: pool.name.clone(), zone, capacity, names, sent_at },
        pool,
        rung,
        min_count: nodes.len() as u32,
        placement: None,
        run_for: offering.class.lifetime.map(|_| Span::from_hours(1)),
        queue_for: offering.class.queue.map(|_| Span::from_hours(2)),
    }
}

fn never() -> watch::Receiver<bool> {
    watch::channel(false).1
}

async fn make(provider: &dyn Provider, order: &Create) -> Vec<Instance> {
    let outcome = provider.create(order, never()).await;
    assert_eq!((outcome.failure, names(&outcome.vms)), (None, order.attempt.names.clone()));
    outcome.vms
}

fn names(instances: &[Instance]) -> Vec<String> {
    let mut names: Vec<String> = instances.iter().map(|instance| instance.name.clone()).collect();
    names.sort();
    names
}

fn ending(outcome: &Outcome) -> (usize, Option<FailureClass>) {
    (outcome.vms.len(), outcome.failure.as_ref().map(|failure| failure.class))
}

/// Sends a request, and returns when it is in the queue.
async fn enqueue(provider: &Arc<dyn Provider>, order: &Create) -> (watch::Sender<bool>, JoinHandle<Outcome>) {
    let ((withdraw, withdrawal), sender, sent) = (watch::channel(false), provider.clone(), order.clone());
    let outcome = tokio::spawn(async move { sender.create(&sent, withdrawal).await });
    while !provider
        .recover()
        .await
        .unwrap()
        .queued
        .iter()
        .any(|request| request.serial == order.attempt.serial)
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    (withdraw, outcome)
}

pub(crate) async fn what_is_made_is_listed_read_and_recovered<S: Subject>(subject: S) {
    let (provider, order) = (subject.connect(), order(&subject, S::PLAIN, 1, 0..2));
    let made = make(&*provider, &order).await;
    for instance in &made {
        let read = provider.get(&instance.reference()).await.unwrap().unwrap();
        assert_eq!(
            (read.status, read.capacity, &read.zone),
            (VmStatus::Running, order.attempt.capacity, &order.attempt.zone)
        );
        assert!(read.address.is_some() && read.address == instance.address && read.started_at.is_some());
        assert_eq!(read.template.as_deref(), Some(order.pool.template.as_str()));
    }
    assert!(made[0].id != made[1].id && made[0].address != made[1].address);
    assert_eq!(names(&provider.list().await.unwrap().vms), order.attempt.names);
    assert_eq!(names(&subject.connect().recover().await.unwrap().vms), order.attempt.names);
}

pub(crate) async fn a_request_makes_its_least_count_or_nothing<S: Subject>(subject: S) {
    let provider = subject.connect();
    subject.set_room(2).await;
    let outcome = provider.create(&order(&subject, S::PLAIN, 1, 0..3), never()).await;
    assert_eq!(ending(&outcome), (0, Some(FailureClass::Stockout)));
    assert_eq!(provider.recover().await.unwrap().vms, []);
    let outcome =
        provider.create(&Create { min_count: 1, ..order(&subject, S::PLAIN, 2, 0..3) }, never()).await;
    assert_eq!(ending(&outcome), (2, Some(FailureClass::Stockout)));
}

pub(crate) async fn an_id_is_never_given_again_and_reaches_no_later_instance<S: Subject>(subject: S) {
    let provider = subject.connect();
    let first = make(&*provider, &order(&subject, S::PLAIN, 1, 0..1)).await[0].reference();
    provider.delete(&first).await.unwrap();
    assert!(!subject.exists(&first.name).await, "a delete ends when the instance has gone");
    let second = make(&*provider, &order(&subject, S::PLAIN, 2, 0..1)).await.remove(0);
    assert_ne!(first.id, second.id);
    assert_eq!(provider.get(&first).await, Ok(None));
    provider.delete(&first).await.unwrap();
    let _ = provider.act(&first, Verb::Reset).await;
    assert_eq!(provider.get(&second.reference()).await, Ok(Some(second)));
}

pub(crate) async fn a_foreign_instance_is_never_reported_or_touched<S: Subject>(subject: S) {
    let provider = subject.connect();
    let gone = make(&*provider, &order(&subject, S::PLAIN, 1, 0..1)).await[0].reference();
    provider.delete(&gone).await.unwrap();
    subject.plant_foreign(&gone.name).await;
    provider.delete(&gone).await.unwrap();
    let outcome = provider.create(&order(&subject, S::PLAIN, 2, 0..1), never()).await;
    assert_eq!(
        (ending(&outcome), &outcome.taken),
        ((0, Some(FailureClass::NameTaken)), &vec![gone.name.clone()])
    );
    assert_eq!((provider.list().await.unwrap().vms, provider.recover().await.unwrap().vms), (vec![], vec![]));
    provider.collect_garbage(u64::MAX, &[]).await.unwrap();
    assert!(subject.exists(&gone.name).await);
}

pub(crate) async fn resolving_finds_what_a_request_made_and_makes_nothing<S: Subject>(subject: S) {
    let (sent, unsent) = (order(&subject, S::PLAIN, 1, 0..2), order(&subject, S::PLAIN, 2, 2..4));
    let ids = |instances: &[Instance]| instances.iter().map(|instance| instance.id).collect::<Vec<_>>();
    let made = make(&*subject.connect(), &sent).await;
    let provider = subject.connect();
    let found = provider.resolve(&sent.attempt, never()).await;
    assert_eq!((ids(&found.vms), found.failure), (ids(&made), None));
    let long_ago = Request { sent_at: Time::now() - Span::from_hours(1), ..unsent.attempt };
    assert_eq!(ending(&provider.resolve(&long_ago, never()).await), (0, Some(FailureClass::Unavailable)));
    assert_eq!(names(&provider.recover().await.unwrap().vms), sent.attempt.names);
}

pub(crate) async fn a_reset_keeps_the_instance<S: Subject>(subject: S) {
    let provider = subject.connect();
    let made = make(&*provider, &order(&subject, S::PLAIN, 1, 0..1)).await.remove(0);
    provider.act(&made.reference(), Verb::Reset).await.unwrap();
    let read = provider.get(&made.reference()).await.unwrap().unwrap();
    assert_eq!((read.status, read.address), (VmStatus::Running, made.address));
}

pub(crate) async fn an_outage_is_an_error_and_never_an_empty_answer<S: Subject>(subject: S) {
    let provider = subject.connect();
    let made = make(&*provider, &order(&subject, S::PLAIN, 1, 0..1)).await[0].reference();
    subject.cut_off().await;
    assert!(provider.list().await.is_err() && provider.recover().await.is_err());
    assert!(provider.get(&made).await.is_err() && provider.delete(&made).await.is_err());
    let outcome = provider.create(&order(&subject, S::PLAIN, 2, 1..2), never()).await;
    assert!(
        matches!(ending(&outcome), (0, Some(FailureClass::Unavailable | FailureClass::Unknown))),
        "{outcome:?}"
    );
}

pub(crate) async fn a_queued_request_is_listed_recovered_and_granted<S: Subject>(subject: S) {
    let Some(rung) = S::QUEUED else { return };
    for order in [order(&subject, rung, 1, 0..1), order(&subject, rung, 2, 1..3)] {
        let (_withdraw, lost) = enqueue(&subject.connect(), &order).await;
        lost.abort();
        let provider = subject.connect();
        let request = provider.recover().await.unwrap().queued.remove(0);
        assert_eq!(
            (request.serial, &request.names, &request.zone),
            (order.attempt.serial, &order.attempt.names, &order.attempt.zone)
        );
        let mut listed = provider.list().await.unwrap().vms;
        listed.retain(|instance| request.names.contains(&instance.name));
        // A request for several has no instances until it is granted.
        let queued = vec![VmStatus::Queued; usize::from(request.names.len() == 1)];
        assert_eq!(listed.iter().map(|instance| instance.status).collect::<Vec<_>>(), queued);
        subject.grant().await;
        let outcome = provider.resolve(&request, never()).await;
        assert_eq!((names(&outcome.vms), outcome.failure), (request.names, None));
        assert!(outcome.vms.iter().all(|instance| instance.expires_at.is_some()));
    }
}

pub(crate) async fn a_withdrawn_request_leaves_nothing<S: Subject>(subject: S) {
    let (Some(rung), provider) = (S::QUEUED, subject.connect()) else { return };
    for order in [order(&subject, rung, 1, 0..1), order(&subject, rung, 2, 1..3)] {
        let (withdraw, outcome) = enqueue(&provider, &order).await;
        withdraw.send(true).unwrap();
        assert_eq!(ending(&outcome.await.unwrap()), (0, Some(FailureClass::Cancelled)));
    }
    while !provider.collect_garbage(3, &[]).await.unwrap() {}
    subject.grant().await;
    let left = provider.recover().await.unwrap();
    assert_eq!((left.vms, left.queued), (vec![], vec![]));
}

pub(crate) async fn a_stock_is_counted_and_refuses_more_than_it_has<S: Subject>(subject: S) {
    let (Some(rung), provider) = (S::STOCKED, subject.connect()) else { return };
    let pool = &subject.policy().pools[0];
    let offering = catalog().offerings(pool, &pool.rungs[rung]).remove(0);
    let made = make(&*provider, &order(&subject, rung, 1, 0..2)).await;
    assert!(
        made.iter()
            .all(|instance| instance.capacity == offering.class.label && instance.reservation.is_some())
    );
    let state = provider.stock(&offering.stock.unwrap(), &offering.location).await;
    assert_eq!(state, Ok(StockState::Ready { total: 3, free: 1, ends_at: None }));
    let outcome = provider.create(&order(&subject, rung, 2, 2..4), never()).await;
    assert_eq!(ending(&outcome), (0, Some(FailureClass::STOCK_FULL)));
}
