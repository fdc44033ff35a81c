//! The `budget` of the cluster or of a pool.

use super::table::Table;
use super::{Pool, prices};

const MAX_MONTHLY: f64 = 1e12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// USD for each calendar month.
    pub monthly: f64,
    /// The share of it, in percent, at which a warning is given.
    pub warn_percent: u32,
    /// Reaching it stops new paid VMs.
    pub cap: bool,
}

/// `pools` are those that it covers. A cap that could not count their cost would be no cap.
pub(super) fn read(table: &mut Table<'_>, pools: &[Pool]) -> Option<Budget> {
    let value = table.get("budget")?;
    let mut table = value.table()?;
    let monthly = table.require("monthly", "5000").and_then(|value| value.number(0.0..=MAX_MONTHLY));
    let warn_percent = table.count("warn_percent", 1..=100).unwrap_or(80);
    let cap = table.flag("cap").unwrap_or(true);
    table.finish();
    for pool in pools {
        if let Some(rung) = pool.rungs.iter().find(|rung| rung.price.is_none()) {
            value.error(
                format!("cannot be kept, as the {} price of {} is not known", rung.kind, rung.machine_type),
                format!("set price = {{ {} = … }} in [pool.{}]", prices::key(rung.kind), pool.name),
            );
        }
    }
    Some(Budget { monthly: monthly?, warn_percent, cap })
}
