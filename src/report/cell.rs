//! Keeps other people's words inert in a CSV file.

use std::borrow::Cow;

/// Puts an apostrophe before text that a spreadsheet would take for a formula. Not for numbers.
pub fn csv_text(text: &str) -> Cow<'_, str> {
    let is_formula =
        text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}").into() } else { text.into() }
}

/// To a hundredth of a cent, or of a percent, which is all that JSON shows.
pub fn rounded(value: f64) -> f64 {
    (value * 10_000.0).round() / 10_000.0
}
