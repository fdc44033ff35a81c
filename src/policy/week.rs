//! Settings that vary by weekday and hour, on the site's clock.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::kinds::{List, Section};
use super::table::{Table, Value};
use crate::time::{Span, Time};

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

    /// A list of tables, from each of which `entry` reads a number, days and hours. Where they overlap, the highest holds.
    pub(super) fn read<T: Copy>(
        value: &Value<'_, List<Section<T>>>,
        zone: &TimeZone,
        entry: impl Fn(&mut Table<'_, T>) -> (u32, String, String),
    ) -> Weekly {
        let mut counts = vec![0; HOURS];
        for mut table in value.items().iter().filter_map(Value::table) {
            let (count, days, hours) = entry(&mut table);
            let (days, hours) =
                (parse_days(&days).unwrap_or_default(), parse_hours(&hours).unwrap_or_default());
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

pub(super) fn parse_days(text: &str) -> Option<Vec<usize>> {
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
pub(super) fn parse_hours(text: &str) -> Option<Vec<usize>> {
    let hour =
        |text: &str| text.trim().trim_end_matches(":00").parse::<usize>().ok().filter(|hour| *hour <= 24);
    let (from, to) = text.split_once('-')?;
    let (from, to) = (hour(from)?, hour(to)?);
    (from != to && from < 24).then(|| (from..if to < from { to + 24 } else { to }).collect())
}
