//! A pool's `idle_timeout`, and what `"auto"` weighs against idling.

use super::Pool;
use super::table::Table;
use crate::time::Span;

pub const MAX_RESTART_COST: Span = Span::from_hours(24);
pub(super) const DEFAULT_TIMEOUT: Span = Span::from_mins(5);
const MAX_WAIT_PRICE: f64 = 100_000.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AutoIdle {
    /// USD for each hour that a job waits for each node.
    pub wait_price: f64,
    /// The billed time of one boot and shutdown, in place of the measured one.
    pub restart_cost: Option<Span>,
}

/// Call once the pool has its rungs.
pub(super) fn read(pool: &mut Pool, table: &mut Table<'_>) {
    let timeout = table.get("idle_timeout");
    let (wait_price, restart_cost) = (table.get("wait_price"), table.get("restart_cost"));
    let auto = AutoIdle {
        wait_price: wait_price.as_ref().and_then(|value| value.number(0.0..=MAX_WAIT_PRICE)).unwrap_or(0.0),
        restart_cost: restart_cost.as_ref().and_then(|value| value.span(Span::ZERO, MAX_RESTART_COST)),
    };
    if timeout.as_ref().is_some_and(|value| value.as_text() == Some("auto")) {
        pool.auto_idle = Some(auto);
        if let Some(value) = wait_price.filter(|_| pool.rungs.iter().any(|rung| rung.price.is_none())) {
            value.error("is weighed against the VMs' price, which is not known", "add `price` to the pool");
        }
        return;
    }
    pool.idle_timeout =
        timeout.and_then(|value| value.span(Span::ZERO, Span::MAX)).unwrap_or(DEFAULT_TIMEOUT);
    for value in wait_price.iter().chain(&restart_cost) {
        value.warn("has no effect with a fixed timeout", "remove it, or set idle_timeout = \"auto\"");
    }
}
