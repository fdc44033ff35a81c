//! Every key of the policy, declared once. After a change, run `UPDATE_GOLDEN=1 scripts/test schema`.

mod capacity;
mod cluster;
mod node;
mod pool;
mod upkeep;

pub(super) use capacity::*;
pub(super) use cluster::*;
pub(super) use node::*;
pub(super) use pool::*;
pub(super) use upkeep::*;

use crate::time::Span;

/// The most names that one range of a Slurm hostlist holds.
pub(super) const MAX_POOL_NODES: u32 = 65_536;
const MAX_POOLS: usize = 120;
const MAX_PRICE: f64 = 100_000.0;
const SECOND: Span = Span::from_secs(1);
const HOUR: Span = Span::from_hours(1);
const DAY: Span = days(1);

const fn days(count: i64) -> Span {
    Span::from_hours(24 * count)
}
