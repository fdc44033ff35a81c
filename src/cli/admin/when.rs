//! Times ahead, as operators say and read them: on the site's clock.

use std::path::Path;

use jiff::civil::{DateTime, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::cli::{BadInput, load_policy};
use crate::time::{Span, Time};

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

pub struct Clock(TimeZone);

impl Clock {
    pub fn of_site(flag: Option<&Path>) -> Clock {
        Clock(load_policy(flag).map_or(TimeZone::UTC, |loaded| loaded.policy.timezone))
    }

    fn zoned(&self, at: Time) -> ZonedDateTime {
        Timestamp::from_second(at.secs()).unwrap_or_default().to_zoned_datetime(self.0.clone())
    }

    /// `now`, a duration from now, a date with or without a time, RFC 3339, or a weekday with or without a time.
    ///
    /// A day with no time stands for its end if `whole_day`, and else for its start.
    pub fn parse(&self, text: &str, now: Time, whole_day: bool) -> Result<Time, BadInput> {
        let local = || {
            let separator = if text.contains(' ') || !text.starts_with('2') { ' ' } else { 'T' };
            let (day, clock) = text.split_once(separator).unwrap_or((text, ""));
            let today = self.zoned(now).date();
            let named = DAYS.iter().position(|name| day.len() >= 3 && name.starts_with(&day.to_lowercase()));
            let date = match named.and_then(|index| Weekday::from_monday_zero_offset(index as i8).ok()) {
                Some(weekday) => today.yesterday().ok()?.nth_weekday(1, weekday).ok()?,
                None => day.parse().ok()?,
            };
            let moment: DateTime = match clock {
                "" if whole_day => date.tomorrow().ok()?.into(),
                "" => date.into(),
                // An offset that is not RFC 3339's must not be dropped in silence.
                _ if clock.contains(['+', '-', 'Z']) => return None,
                _ => date.to_datetime(format!("{clock:0>5}").parse().ok()?),
            };
            let at = Time::from_secs(self.0.to_timestamp(moment).ok()?.as_second());
            let next_week = || self.0.to_timestamp(moment.checked_add(jiff::Span::new().days(7)).ok()?).ok();
            if named.is_some() && at < now {
                next_week().map(|at| Time::from_secs(at.as_second()))
            } else {
                Some(at)
            }
        };
        let relative =
            || if text == "now" { Some(now) } else { text.parse::<Span>().ok().map(|span| now + span) };
        Time::parse(text).or_else(relative).or_else(local).ok_or_else(|| {
            BadInput(format!(
                "{text:?} is not a time; write it like 3d, \"tue 02:00\" or \"2027-01-12 02:00\""
            ))
        })
    }

    /// Such as `Tue 12 Jan 02:00 UTC`.
    pub fn show(&self, at: Time) -> String {
        self.zoned(at).strftime("%a %-d %b %H:%M %Z").to_string()
    }

    /// Such as `Tue 12 Jan 02:00-06:00 UTC`.
    pub fn show_range(&self, from: Time, until: Time) -> String {
        let (first, last) = (self.zoned(from), self.zoned(until));
        match first.date() == last.date() {
            true => format!("{}-{}", first.strftime("%a %-d %b %H:%M"), last.strftime("%H:%M %Z")),
            false => format!("{} to {}", first.strftime("%a %-d %b %H:%M"), self.show(until)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_on_the_sites_clock() {
        let clock = Clock(TimeZone::get("Europe/Paris").unwrap());
        let friday = Time::parse("2026-12-25T12:00:00Z").unwrap();
        let read = |text, whole_day| clock.parse(text, friday, whole_day).ok().map(|at| at.to_string());
        assert_eq!(read("Tue 2:00", false).unwrap(), "2026-12-29T01:00:00Z");
        assert_eq!(read("wed", true).unwrap(), "2026-12-30T23:00:00Z");
        assert_eq!(read("fri 08:00", false).unwrap(), "2027-01-01T07:00:00Z");
        assert_eq!(read("2027-07-01 02:00", false).unwrap(), "2027-07-01T00:00:00Z");
        assert_eq!(read("90m", false).unwrap(), "2026-12-25T13:30:00Z");
        assert_eq!([read("soon", false), read("2027-07-01T02:00+05", false)], [None, None]);
        assert_eq!(clock.show_range(friday, friday + Span::from_hours(4)), "Fri 25 Dec 13:00-17:00 CET");
    }
}
