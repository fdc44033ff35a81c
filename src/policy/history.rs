//! How long history is kept.

use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {}

pub(super) fn read(_table: &mut Table<'_>) -> History {
    History {}
}
