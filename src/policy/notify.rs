//! Whom the service tells of what happens.

use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notify {}

pub(super) fn read(_table: &mut Table<'_>) -> Notify {
    Notify {}
}
