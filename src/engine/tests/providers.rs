//! A ladder whose first rung is at a provider that cannot be read, or cannot do as it is asked.

use super::*;
use crate::provider::StockState;

const LAB: ProviderId = ProviderId(1);
const POOL: PoolId = PoolId(0);
const ROLL: RolloutStep = RolloutStep::Start { canaries: Some(0), max_unavailable: None };

/// Only the cloud has been read. The last run had VMs at the site for the `recorded` nodes.
fn restarted(recorded: &[NodeId]) -> Bench {
    let mut bench = Bench::new(
        "node_count_dynamic_max = 4\ncapacity = [{ provider = 'lab', image = 'new', limit = 1 }, { kind = 'on-demand' }]\n\
         [provider.lab]\nkind = 'command'\nprogram = '/vms'",
    );
    let at = bench.engine.location_named(LAB, "lab");
    let places = Vec::from_iter(recorded.iter().map(|id| (*id, at)));
    bench.tell(Event::Recorded { places: &places, accounted_for: &[ProviderId(0), LAB] }).start(&[]);
    bench
}

/// The site is read, and has the first node's VM.
fn read_site(bench: &mut Bench, image: &str) -> InstanceFact {
    let location = bench.engine.location_named(LAB, "lab");
    let fact = InstanceFact {
        location,
        class: bench.engine.catalog().class(LAB, Capacity::OnDemand),
        stock: bench.engine.stock_of(POOL, 0, location),
        revision: Some(bench.engine.revision_named(image)),
        ..bench.instance(N0, 1, Capacity::OnDemand)
    };
    bench.runs_on(&fact).tell(Event::Inventory { provider: LAB, instances: &[fact], open: &[] }).read();
    fact
}

fn reasons(bench: &Bench) -> Vec<String> {
    let reason = |action: &Action| match action {
        Action::Record(record) => Some(record.kind.reason(bench.engine.fleet())),
        _ => None,
    };
    bench.actions.iter().filter_map(reason).collect()
}

#[test]
fn a_mistake_at_the_start_is_named_and_buys_nothing_even_after_an_outage() {
    for after_outage in [false, true] {
        let mut bench = restarted(&[]);
        if after_outage {
            bench.tell(Event::Unreachable(LAB));
        }
        bench.tell(Event::Misconfigured { provider: LAB, mistake: "no such file".into() });
        bench.allocate(&[job(1, &[N0])]).pass("2s");
        assert!(reasons(&bench).contains(&"on-premises in lab: configuration error: no such file".into()));
        assert!(bench.creates().is_empty() && bench.did("Fail"));
    }
}

#[test]
fn a_node_at_an_unread_provider_is_not_shown_as_off_nor_its_room_as_free() {
    let mut bench = restarted(&[N0, N1]);
    bench.tell(Event::Unreachable(LAB)).show(N0, "on busy stopping ours");
    let states = [N0, N1, NodeId(2)].map(|id| bench.engine.node_status(id).state);
    assert_eq!(states, [NodeState::Busy, NodeState::Unknown, NodeState::Off]);
    assert_eq!(bench.engine.next_for(N0).0, "stay as it is until provider lab can be read");
    let room = bench.engine.pool_status(POOL).stocks[0];
    assert_eq!((room.state, room.ours), (StockState::Unknown, 2));
}

#[test]
fn a_rollout_neither_begins_blind_nor_ends_while_a_provider_is_unread() {
    let mut first = restarted(&[]);
    assert!(first.engine.rollout_after(POOL, ROLL).unwrap_err().contains("provider lab has not been read"));
    read_site(first.show(N0, "on busy"), "old");
    let rollout = first.engine.rollout_after(POOL, ROLL).unwrap();

    let mut bench = restarted(&[N0]);
    bench.engine.set_rollout(POOL, rollout);
    bench.tell(Event::Unreachable(LAB)).show(N0, "on busy").pass("1m");
    assert!(bench.engine.is_rolling(POOL));
    read_site(&mut bench, "new");
    assert_eq!(bench.engine.pool_status(POOL).rollout.unwrap().state, RolloutState::Done);
}

#[test]
fn an_srun_that_outgrows_its_warm_nodes_provider_gets_the_rest_elsewhere() {
    let mut bench = restarted(&[N0]);
    read_site(bench.show(N0, "on"), "new");
    let constraints = JobConstraints { exclusive: false, requeueable: false, interactive: true, limit: None };
    bench.waiting = vec![Arc::new(Job { constraints: Some(constraints), ..job(1, &[N0, N1]) })];
    bench.views[0].1 = view("on busy");
    let creates = bench.show(N1, "powering-up busy").pass("2s").creates();
    assert!(matches!(&creates[..], [one] if one.rung == 1 && one.request.nodes == [N1]), "{creates:?}");
    bench.expect(&[]);
}

#[test]
fn a_create_that_fails_at_once_is_told_once_and_not_as_a_timeout() {
    let mut bench = restarted(&[]);
    bench.tell(Event::Inventory { provider: LAB, instances: &[], open: &[] });
    let request = bench.allocate(&[job(1, &[N0])]).creates()[0].request.id;
    let failure = Some(Failure::new(FailureClass::Unavailable, "bad JSON"));
    bench.actions.clear();
    bench.tell(Event::Created { request, instances: &[], failure, taken: &[] });
    assert_eq!(
        reasons(&bench),
        ["on-premises in lab: failed: bad JSON", "on-demand in us-central1-a: requested"]
    );
}

#[test]
fn a_hosts_window_and_a_delete_that_keeps_failing_are_in_the_outlook() {
    let mut bench = restarted(&[N0]);
    let target = read_site(bench.show(N0, "on busy"), "new").target();
    let (starts, host) = (bench.now + span("1d"), Some("lab/hv1".into()));
    let window = SiteWindow {
        id: 1,
        nodes: vec![N0],
        starts,
        ends: starts + span("1h"),
        reason: "".into(),
        begun: false,
        host,
    };
    let (text, at) = bench.operate(Operation::Schedule(window)).engine.next_for(N0);
    assert!(text.contains("its host's maintenance window"), "{text}");
    assert_eq!(at, Some(starts - bench.engine.upkeep_of(N0).requeue_lead));

    bench.views[0].1 = view("powering-down");
    bench.tell(Event::Suspend { at: bench.now, nodes: &[N0] });
    for _ in 0..3 {
        assert!(bench.pass("5s").did("Delete 1") && bench.engine.stuck_deletions(N0).next().is_none());
        bench.tell(Event::Deleted { target, failure: Some(Failure::new(FailureClass::Unknown, "boom")) });
    }
    assert_eq!(Vec::from_iter(bench.engine.stuck_deletions(N0)), [(target, 3, "boom")]);
    assert!(bench.engine.next_for(N0).0.ends_with("failed 3 times: boom"));
}

#[test]
fn a_failed_static_node_rests_though_its_pool_is_closed_to_large_requests() {
    let mut bench = Bench::new(
        "node_count_static = 1\nnode_count_dynamic_max = 4\ncapacity = [{ provider = 'lab' }, { kind = 'on-demand' }]\n\
         [provider.lab]\nkind = 'command'\nprogram = '/vms'",
    );
    bench.tell(Event::Inventory { provider: LAB, instances: &[], open: &[] }).start(&[]);
    bench.engine.block(POOL, 5, "stockout: none left".into(), false);
    bench.tell(Event::Unreachable(LAB));
    let request = bench.show(N0, "powering-up").creates()[0].request.id;
    let failure = Some(Failure::new(FailureClass::Config, "no such subnet"));
    assert!(
        bench.tell(Event::Created { request, instances: &[], failure, taken: &[] }).pass("2s").did("Fail")
    );
    bench.show(N0, "off").expect(&["Drain"]);
    bench.show(N0, "off ours").pass("1m");
    assert!(bench.did("Reopen"));
}
