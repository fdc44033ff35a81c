//! A pool's `min_idle`: how many spare nodes to keep warm, by weekday and hour.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::table::Value;
use crate::time::{Span, Time};

const MAX_WINDOWS: usize = 64;
const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

#[derive(Clone, Debug, PartialEq)]
pub struct MinIdle {
    /// For each hour of the week, from Monday's first.
    counts: Vec<u32>,
    zone: TimeZone,
}

impl MinIdle {
    /// The count in force, and when it may next change.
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

pub(super) fn read_timezone(value: &Value<'_>) -> Option<TimeZone> {
    let is_zone = |name: &str| TimeZone::get(name).is_ok();
    TimeZone::get(
        &value.name(is_zone, "give an IANA zone that this machine's tzdata has, like \"Europe/Paris\"")?,
    )
    .ok()
}

/// A count, or a list of `{ count, days, hours }`. Where entries overlap, the highest count holds.
pub(super) fn read(value: &Value<'_>, pool_size: u32, zone: &TimeZone) -> Option<MinIdle> {
    let mut counts = vec![0; 7 * 24];
    if !value.is_list() {
        counts.fill(value.count(0..=pool_size)?);
    }
    for item in if value.is_list() { value.list(MAX_WINDOWS) } else { Vec::new() } {
        let Some(mut table) = item.table() else { continue };
        let count = table.require("count", "2").and_then(|count| count.count(0..=pool_size)).unwrap_or(0);
        let mut read = |key, parse: fn(&str) -> Option<Vec<usize>>, all: usize, rule| {
            let text = table.get(key).and_then(|value| value.name(|text| parse(text).is_some(), rule));
            text.and_then(|text| parse(&text)).unwrap_or((0..all).collect())
        };
        let days = read("days", parse_days, 7, "write days like \"mon-fri\" or \"sat,sun\"");
        let hours =
            read("hours", parse_hours, 24, "write whole hours like \"8-18\", or \"22-6\" for a night");
        table.finish();
        for at in days.iter().flat_map(|day| hours.iter().map(move |hour| (day * 24 + hour) % (7 * 24))) {
            counts[at] = counts[at].max(count);
        }
    }
    counts.iter().any(|count| *count > 0).then(|| MinIdle { counts, zone: zone.clone() })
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
    (from != to).then(|| (from..if to < from { to + 24 } else { to }).collect())
}

#[cfg(test)]
mod tests {
    use crate::policy::Policy;

    use super::*;

    #[test]
    fn windows_follow_the_sites_clock_and_a_night_runs_into_the_next_day() {
        let text = "version = 1\ncluster = 'c'\ntimezone = 'Asia/Kolkata'\ncloud.project = 'p'\n[pool.a]\n\
            machine_type = 'n2-standard-2'\ninstance_template = 't'\nzones = ['a-b-c']\nnode_count_dynamic_max = 9\n\
            min_idle = [{ count = 1, days = 'sun', hours = '22-6' }, { count = 4, days = 'mon-fri', hours = '8-18' }]";
        let spares = Policy::parse("p".as_ref(), text).unwrap().policy.pools[0].min_idle.clone().unwrap();
        let monday = |clock: &str| Time::parse(&format!("2026-12-21T{clock}:00+05:30")).unwrap();
        assert_eq!(
            ["05:59", "06:00", "08:00", "17:59", "18:00"].map(|clock| spares.at(monday(clock)).0),
            [1, 0, 4, 4, 0]
        );
        assert_eq!(spares.at(monday("07:10")).1, monday("08:00"));
        assert!(Policy::parse("p".as_ref(), &text.replace("8-18", "8:30-18")).is_err());
    }
}
