//! The `budget` of the cluster or of a pool.

use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budget {}

pub(super) fn read(_table: &mut Table<'_>) -> Budget {
    Budget {}
}
