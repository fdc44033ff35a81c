//! Printing for people and for programs.

use std::io::{self, Write};
use std::process::ExitCode;

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::time::Time;

/// Other people's words are in what we print, so nothing that a terminal would obey gets through.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

pub fn text(text: &str) -> anyhow::Result<ExitCode> {
    writeln!(io::stdout(), "{}", printable(text.trim_end()))?;
    Ok(ExitCode::SUCCESS)
}

pub fn json(value: &impl Serialize) -> anyhow::Result<ExitCode> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

/// A time in UTC, with its date unless that is within half a day of now.
pub fn moment(at: Time) -> String {
    if (at - Time::now()).secs().abs() < 12 * 3600 { at.clock() } else { at.to_second().to_string() }
}

/// Such as `09:22:10 UTC (in 4m)`.
pub fn future(at: Time) -> String {
    format!("{} UTC (in {})", moment(at).trim_end_matches('Z'), (at - Time::now()).rough())
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
