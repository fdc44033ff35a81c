//! How a pool is carried through maintenance, rollouts and repairs.

use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Upkeep {}

pub(super) fn read(_table: &mut Table<'_>) -> Upkeep {
    Upkeep {}
}
