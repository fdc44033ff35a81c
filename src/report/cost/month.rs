//! Calendar months, on the site's clock.

use std::fmt;
use std::ops::Range;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::time::Time;

#[derive(Clone, Debug, PartialEq)]
pub struct Month {
    first_day: Date,
    pub period: Range<Time>,
}

impl Month {
    pub fn of(at: Time, zone: &TimeZone) -> Month {
        let day = zone.to_datetime(Timestamp::from_second(at.secs()).unwrap_or_default()).date();
        Month::starting(day.first_of_month(), zone)
    }

    /// `2026-11`, or `11` for the latest November that has begun.
    pub fn parse(text: &str, now: Time, zone: &TimeZone) -> Option<Month> {
        let today = Month::of(now, zone).first_day;
        let (year, month) = match text.split_once('-') {
            Some((year, month)) => (year.parse().ok()?, month.parse().ok()?),
            None => {
                text.parse().ok().map(|month: i8| (today.year() - i16::from(month > today.month()), month))?
            }
        };
        let first_day = Date::new(year, month, 1).ok().filter(|_| (1970..9999).contains(&year))?;
        Some(Month::starting(first_day, zone))
    }

    fn starting(first_day: Date, zone: &TimeZone) -> Month {
        let next = first_day.saturating_add(1.month());
        Month { first_day, period: Month::midnight(first_day, zone)..Month::midnight(next, zone) }
    }

    /// When a day begins.
    pub fn midnight(day: Date, zone: &TimeZone) -> Time {
        zone.to_timestamp(day.at(0, 0, 0, 0)).map_or(Time::NEVER, |at| Time::from_secs(at.as_second()))
    }
}

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:02}", self.first_day.year(), self.first_day.month())
    }
}
