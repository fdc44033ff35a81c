//! How long history is kept.

use super::table::Table;
use crate::time::Span;

/// A year can still be set beside the one before.
const DEFAULT_KEEP: Span = Span::from_hours(2 * 366 * 24);

#[derive(Clone, Debug, PartialEq)]
pub struct History {
    pub keep: Span,
}

pub(super) fn read(root: &mut Table<'_>) -> History {
    let mut table = root.section("history");
    // Less would take this month's records from under `cost`, and `30m` for `30d` would take nearly all.
    let keep = table.span("keep", Span::from_hours(32 * 24), Span::MAX).unwrap_or(DEFAULT_KEEP);
    table.finish();
    History { keep }
}
