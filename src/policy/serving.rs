//! How the service is reached, and what it shares with a backup controller.

use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Serving {}

pub(super) fn read(_table: &mut Table<'_>) -> Serving {
    Serving {}
}
