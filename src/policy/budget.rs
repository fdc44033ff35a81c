//! The `budget` of the cluster or of a pool.

use super::kinds::Section;
use super::table::Value;
use super::{Pool, keys};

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
pub(super) fn read(value: &Value<'_, Section<keys::Budget>>, pools: &[Pool]) -> Option<Budget> {
    let mut table = value.table()?;
    let monthly = table.read(keys::Budget::monthly);
    let warn_percent = table.read(keys::Budget::warn_percent);
    let cap = table.read(keys::Budget::cap);
    table.finish();
    for pool in pools {
        for rung in pool.unpriced_rungs() {
            value.error(
                format!("cannot be kept, as the {} price of {} is not known", rung.kind, rung.machine_type),
                pool.how_to_price(rung),
            );
        }
    }
    Some(Budget { monthly: monthly?, warn_percent, cap })
}
