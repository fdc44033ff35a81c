//! Settings that vary by weekday and hour, on the site's clock.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::table::{Table, Value};
use crate::time::{Span, Time};

const MAX_ENTRIES: usize = 64;
const HOURS: usize = 7 * 24;
const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// A number for each hour of the week.
#[derive(Clone, Debug, PartialEq)]
pub struct Weekly {
    /// From Monday's first hour.
    counts: Vec<u32>,
    zone: TimeZone,
}

impl Weekly {
    pub(super) fn constant(count: u32) -> Weekly {
        Weekly { counts: vec![count; HOURS], zone: TimeZone::UTC }
    }

    /// A list of `{ days, hours }`, each with the number that `count` reads. Where they overlap, the highest holds.
    pub(super) fn read(value: &Value<'_>, zone: &TimeZone, count: impl Fn(&mut Table<'_>) -> u32) -> Weekly {
        let mut counts = vec![0; HOURS];
        for mut table in value.list(MAX_ENTRIES).iter().filter_map(Value::table) {
            let count = count(&mut table);
            let mut read = |key, parse: fn(&str) -> Option<Vec<usize>>, all: usize, rule| {
                let text = table.get(key).and_then(|value| value.name(|text| parse(text).is_some(), rule));
                text.and_then(|text| parse(&text)).unwrap_or((0..all).collect())
            };
            let days = read("days", parse_days, 7, "write days like \"mon-fri\" or \"sat,sun\"");
            let hours =
                read("hours", parse_hours, 24, "write whole hours like \"8-18\", or \"22-6\" for a night");
            table.finish();
            for at in days.iter().flat_map(|day| hours.iter().map(move |hour| (day * 24 + hour) % HOURS)) {
                counts[at] = counts[at].max(count);
            }
        }
        Weekly { counts, zone: zone.clone() }
    }

    pub(super) fn is_zero(&self) -> bool {
        self.counts.iter().all(|count| *count == 0)
    }

    /// The number in force, and when it may next change.
    pub fn at(&self, now: Time) -> (u32, Time) {
        if self.counts.iter().all(|count| *count == self.counts[0]) {
            return (self.counts[0], Time::NEVER);
        }
        let local = self.zone.to_datetime(Timestamp::from_second(now.secs()).unwrap_or_default());
        let hour = local.weekday().to_monday_zero_offset() as usize * 24 + local.hour() as usize;
        let into_hour = Span::from_secs(i64::from(local.minute()) * 60 + i64::from(local.second()));
        (self.counts[hour], now.to_second() - into_hour + Span::from_hours(1))
    }
}

fn parse_days(text: &str) -> Option<Vec<usize>> {
    let day = |name: &str| DAYS.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
    let mut days = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (day(first)?, day(last)?);
        days.extend(first..=if last < first { last + 7 } else { last });
    }
    Some(days)
}

/// Counted from the day's start, so a night runs on past 23.
fn parse_hours(text: &str) -> Option<Vec<usize>> {
    let hour =
        |text: &str| text.trim().trim_end_matches(":00").parse::<usize>().ok().filter(|hour| *hour <= 24);
    let (from, to) = text.split_once('-')?;
    let (from, to) = (hour(from)?, hour(to)?);
    (from != to && from < 24).then(|| (from..if to < from { to + 24 } else { to }).collect())
}
