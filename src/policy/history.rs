//! How long history is kept.

use super::keys;
use super::table::Table;
use crate::time::Span;

#[derive(Clone, Debug, PartialEq)]
pub struct History {
    pub keep: Span,
}

pub(super) fn read(root: &mut Table<'_, keys::Top>) -> History {
    let mut table = root.section(keys::Top::history);
    let keep = table.read(keys::History::keep);
    table.finish();
    History { keep }
}
