//! A pool's `idle_timeout`, and what `"auto"` weighs against idling.

use super::table::{Table, Value};
use super::{Pool, keys};
use crate::time::Span;

pub const MAX_RESTART_COST: Span = Span::from_hours(24);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AutoIdle {
    /// USD for each hour that a job waits for each node.
    pub wait_price: f64,
    /// The billed time of one boot and shutdown, in place of the measured one.
    pub restart_cost: Option<Span>,
}

/// Call once the pool has its rungs.
pub(super) fn read(pool: &mut Pool, table: &mut Table<'_, keys::Pool>) {
    let timeout = table.get(keys::Pool::idle_timeout);
    let auto = AutoIdle {
        wait_price: table.read(keys::Pool::wait_price),
        restart_cost: table.read(keys::Pool::restart_cost),
    };
    let (wait_price, restart_cost) = (table.get(keys::Pool::wait_price), table.get(keys::Pool::restart_cost));
    pool.idle_timeout = table.read(keys::Pool::idle_timeout);
    if timeout.is_some_and(|value| value.is_word()) {
        pool.auto_idle = Some(auto);
        if let Some(value) = wait_price.filter(|_| pool.rungs.iter().any(|rung| rung.price.is_none())) {
            value.error("is weighed against the VMs' price, which is not known", "add `price` to the pool");
        }
        return;
    }
    wait_price.iter().for_each(warn_of_no_effect);
    restart_cost.iter().for_each(warn_of_no_effect);
}

fn warn_of_no_effect<K>(value: &Value<'_, K>) {
    value.warn("has no effect with a fixed timeout", "remove it, or set idle_timeout = \"auto\"");
}
