//! The shapes that a plan tries, and the prices that are in play.

mod edit;
mod realise;

use std::sync::Arc;

use serde::{Serialize, Serializer};
use toml_edit::DocumentMut;

use crate::machines::Capacity;
use crate::plan::sweep::{Counts, MAX_RUNS};
use crate::policy::commitment::Term;
use crate::policy::prices::is_same_price;
use crate::policy::{Policy, Pool, Rung};
use crate::sim::Setup;
use crate::sim::SimError;
use crate::time::Span;
use crate::world::ReservationEntry;

const MAX_CANDIDATES: usize = 100_000;
const USUAL_TIMEOUTS: [&str; 5] = ["0s", "1m", "5m", "15m", "1h"];
const USUAL_STEPS: u32 = 8;

/// A mistake in what was asked, with its cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// What is not searched stays as the policy has it.
pub struct Search {
    pub pool: Option<String>,
    pub reserve: Option<Counts>,
    pub commit: Option<Counts>,
    pub statics: Option<Counts>,
    pub dynamic_max: Option<Counts>,
    pub idle_timeouts: Vec<String>,
    pub term: Option<Term>,
    pub max_p95_wait: Option<Span>,
    pub growth: f64,
    /// As a fraction.
    pub margin: f64,
}

/// All of a candidate that a simulation depends on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Shape {
    pub reserve: u32,
    pub node_count_static: u32,
    pub node_count_dynamic_max: u32,
    /// As the policy spells it.
    #[serde(flatten, serialize_with = "idle_timeout_keys")]
    pub idle_timeout: String,
}

/// As `status` has them, but with no seconds for one that is learned.
fn idle_timeout_keys<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    let seconds = text.parse().ok().map(Span::secs_f64);
    serde_json::json!({ "idle_timeout_s": seconds, "idle_timeout_auto": seconds.is_none() })
        .serialize(serializer)
}

pub(super) struct Grid {
    pub search: Search,
    pub pool: usize,
    pub term: Term,
    pub shapes: Vec<Shape>,
    pub commits: Vec<u32>,
    pub searches_commit: bool,
    /// The policy as it stands.
    pub present: Shape,
    /// The rung that `reserve` sizes, as it is or as it would be added. `None` if there is neither.
    pub reservation: Option<Rung>,
    /// That rung's place, if the policy has it.
    rung: Option<usize>,
    /// The policy names a reservation that the cloud file lacks.
    lacking: bool,
    policy: Arc<Policy>,
    document: DocumentMut,
}

fn is_own(rung: &Rung, policy: &Policy) -> bool {
    rung.reservation.as_ref().is_some_and(|named| named.project == policy.cloud.project)
}

pub(super) fn reservation_name(rung: &Rung) -> &str {
    rung.reservation.as_ref().map_or("", |named| &named.name)
}

fn find_pool(policy: &Policy, name: Option<&str>) -> Result<usize, Refusal> {
    let only = (policy.pools.len() == 1).then_some(0);
    name.map_or(only, |name| policy.pools.iter().position(|pool| pool.name == name)).ok_or_else(|| {
        let names: Vec<_> = policy.pools.iter().map(|pool| pool.name.as_str()).collect();
        Refusal(format!("give --pool with one of the policy's pools: {}", names.join(", ")))
    })
}

impl Grid {
    pub fn new(text: &str, setup: &Setup, search: Search, seeds: usize) -> Result<Grid, Refusal> {
        let policy = setup.policy.clone();
        let index = find_pool(&policy, search.pool.as_deref())?;
        let pool = &policy.pools[index];
        let document: DocumentMut = text.parse().map_err(|error| Refusal(format!("the policy: {error}")))?;
        if document.get("pool").and_then(|pools| pools.get(&pool.name)).is_none() {
            return Err(Refusal(
                "the policy could not be read a second time; give a file, not a pipe".into(),
            ));
        }
        let rung = pool.rungs.iter().position(|rung| is_own(rung, &policy));
        let reservation = rung.map(|index| pool.rungs[index].clone());
        let named = |entry: &&ReservationEntry| {
            reservation.as_ref().is_some_and(|rung| entry.name == reservation_name(rung))
        };
        let held =
            setup.cloud.reservation.iter().filter(named).map(|entry| entry.count).reduce(u32::saturating_add);
        let mut grid = Grid {
            pool: index,
            term: search.term.unwrap_or(pool.commitment.term),
            shapes: Vec::new(),
            commits: vec![pool.commitment.count],
            searches_commit: false,
            present: Shape {
                reserve: held.unwrap_or(0),
                node_count_static: pool.static_count,
                node_count_dynamic_max: pool.dynamic_max,
                idle_timeout: if pool.auto_idle.is_some() {
                    "auto".into()
                } else {
                    pool.idle_timeout.to_string()
                },
            },
            lacking: rung.is_some() && held.is_none(),
            search,
            reservation,
            rung,
            policy,
            document,
        };
        grid.lay_out(seeds)?;
        Ok(grid)
    }

    fn config(&self) -> &Pool {
        &self.policy.pools[self.pool]
    }

    pub fn name(&self) -> &str {
        &self.config().name
    }

    pub fn commitment_price(&self, term: Term) -> Option<f64> {
        self.config().commitment.price_for(term)
    }

    fn lay_out(&mut self, seeds: usize) -> Result<(), Refusal> {
        let (size, priced) = (self.config().size(), self.commitment_price(self.term).is_some());
        let Search { reserve, commit, statics, dynamic_max, idle_timeouts, .. } = &mut self.search;
        if [&*reserve, commit, statics, dynamic_max].iter().all(|counts| counts.is_none())
            && idle_timeouts.is_empty()
        {
            let up_to_size =
                |steps: u32| Counts((0..=size).step_by(size.div_ceil(steps).max(1) as usize).collect());
            (*reserve, *commit) =
                (self.rung.map(|_| up_to_size(USUAL_STEPS)), priced.then(|| up_to_size(1000)));
            *idle_timeouts = USUAL_TIMEOUTS.map(String::from).into();
        }
        if let Some(Counts(counts)) = &self.search.commit {
            (self.commits, self.searches_commit) = (counts.clone(), true);
        }
        if !priced && self.commits != [0] {
            let (term, key, pool) = (self.term.adjective(), self.term.key(), self.name());
            let others =
                SimError::of_prices(&self.policy).map(|error| format!("\nAlso, {error}")).unwrap_or_default();
            return Err(Refusal(format!(
                "the {term} price is not known; set `price = {{ {key} = … }}` in [pool.{pool}], in USD per VM-hour{others}"
            )));
        }
        if self.search.reserve.is_some() && self.rung.is_none() {
            let added = self.parse(&self.edited(&Shape { reserve: 1, ..self.present.clone() }, None))?;
            self.reservation = Some(added.pools[self.pool].rungs[0].clone());
        } else if let Some(rung) =
            self.reservation.as_ref().filter(|_| self.lacking && self.search.reserve.is_none())
        {
            let name = reservation_name(rung);
            return Err(Refusal(format!(
                "the size of reservation {name} is not known; give --reserve, or a [[reservation]] in the cloud file"
            )));
        }
        self.shapes = self.all_shapes(seeds)?;
        Ok(())
    }

    fn all_shapes(&self, seeds: usize) -> Result<Vec<Shape>, Refusal> {
        let (search, present, pool) = (&self.search, &self.present, self.config());
        let exclusive =
            self.policy.partitions.iter().any(|one| one.exclusive && one.pools.contains(&self.pool));
        // Reserved VMs are paid for anyway. As static nodes they are up from the start, as they would be in practice.
        let fills = search.reserve.is_some()
            && !exclusive
            && self.reservation.as_ref().is_some_and(|rung| rung.keep_idle);
        let reserved_only = search.reserve.is_some() && self.rung.is_some() && pool.rungs.len() == 1;
        let or = |counts: &Option<Counts>, present| {
            counts.as_ref().map_or(vec![present], |counts| counts.0.clone())
        };
        let reserves = or(&search.reserve, present.reserve);
        let statics =
            or(&search.statics, pool.static_count.saturating_sub(if fills { present.reserve } else { 0 }));
        let dynamics = or(&search.dynamic_max, 0);
        let idles = if search.idle_timeouts.is_empty() {
            std::slice::from_ref(&present.idle_timeout)
        } else {
            &search.idle_timeouts
        };
        let count = [reserves.len(), statics.len(), dynamics.len(), idles.len()]
            .into_iter()
            .fold(1, usize::saturating_mul);
        if count.saturating_mul(seeds) > MAX_RUNS || count.saturating_mul(self.commits.len()) > MAX_CANDIDATES
        {
            return Err(Refusal(format!(
                "that is over the limit of {MAX_RUNS} simulations or {MAX_CANDIDATES} candidates; take steps, as in 0..64:8"
            )));
        }
        let mut shapes = Vec::new();
        for (&reserve, &least) in
            reserves.iter().flat_map(|reserve| statics.iter().map(move |least| (reserve, least)))
        {
            let most = if reserved_only { reserve } else { u32::MAX };
            let node_count_static = if fills { least.max(reserve) } else { least }.min(most);
            for (&dynamic, idle) in
                dynamics.iter().flat_map(|dynamic| idles.iter().map(move |idle| (dynamic, idle)))
            {
                let dynamic = if search.dynamic_max.is_some() {
                    dynamic
                } else {
                    pool.size().saturating_sub(node_count_static)
                };
                let node_count_dynamic_max = dynamic.min(most - node_count_static);
                let shape =
                    Shape { reserve, node_count_static, node_count_dynamic_max, idle_timeout: idle.clone() };
                if !shapes.contains(&shape) {
                    shapes.push(shape);
                }
            }
        }
        Ok(shapes)
    }

    /// The winner, the shapes nearest to it when it is scaled towards and past `factor`, and two `fallbacks`.
    pub fn near<'a>(
        &self,
        winner: &Shape,
        factor: f64,
        fallbacks: impl Iterator<Item = &'a Shape>,
    ) -> Vec<Shape> {
        let counts = |one: &Shape| {
            [one.reserve, one.node_count_static, one.node_count_static + one.node_count_dynamic_max]
        };
        let nearest = |power: f64| {
            let wanted = counts(winner).map(|count| (f64::from(count) * factor.powf(power)).round() as u32);
            let distance = |one: &&Shape| {
                counts(one).iter().zip(wanted).map(|(count, wanted)| count.abs_diff(wanted)).sum::<u32>()
            };
            self.shapes
                .iter()
                .filter(|one| one.idle_timeout == winner.idle_timeout)
                .min_by_key(distance)
                .cloned()
        };
        let mut shapes: Vec<_> =
            [0.0, 0.5, 1.0, 1.5].into_iter().filter_map(nearest).chain(fallbacks.take(2).cloned()).collect();
        shapes.dedup();
        shapes
    }

    fn reservation_price(&self) -> Option<f64> {
        self.reservation.as_ref().filter(|_| self.shapes.iter().any(|shape| shape.reserve > 0))?.price
    }

    /// The lowest price of a node that is paid for while it runs, and of one that is paid for all the time.
    pub fn lowest_prices(&self) -> (Option<f64>, Option<f64>) {
        let rungs = self.config().rungs.iter();
        let (standing, paid): (Vec<_>, Vec<_>) = rungs.partition(|rung| is_own(rung, &self.policy));
        let committed = self.commitment_price(self.term).filter(|_| self.commits != [0]);
        let standing = standing.iter().map(|rung| rung.price).chain([self.reservation_price(), committed]);
        (paid.iter().filter_map(|rung| rung.price).reduce(f64::min), standing.flatten().reduce(f64::min))
    }

    pub fn reservation_saves_nothing(&self) -> bool {
        let on_demand = self.config().rungs.iter().find(|rung| rung.kind == Capacity::OnDemand);
        let other = on_demand.map_or(self.lowest_prices().0, |rung| rung.price);
        self.reservation_price()
            .zip(other)
            .is_some_and(|(reserved, other)| reserved >= other || is_same_price(other, reserved))
    }

    pub fn commitment_price_source(&self, term: Term) -> String {
        self.config()
            .commitment
            .list_region(term)
            .map_or("the policy".into(), |region| format!("{region} list price"))
    }
}
