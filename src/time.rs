//! Integer time, and its text forms. The only file that knows chrono.

use std::fmt;
use std::ops::{Add, AddAssign, Div, Mul, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use chrono::{DateTime, SecondsFormat};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An instant, in milliseconds since the Unix epoch. Serialised as RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

/// A length of time, in milliseconds. Read and shown as `90s` or `2h`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(i64);

impl Time {
    pub const EPOCH: Time = Time(0);
    /// Later than any real time, with room left to add any [`Span`].
    pub const NEVER: Time = Time(i64::MAX / 4);

    /// Earlier than any real time.
    pub const LONG_AGO: Time = Time(i64::MIN / 4);

    /// Reads the system clock. The engine, the world and the simulator never call this.
    pub fn now() -> Time {
        let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Time(elapsed.as_millis() as i64)
    }

    pub const fn from_millis(millis: i64) -> Time {
        Time(millis)
    }

    pub const fn from_secs(secs: i64) -> Time {
        Time(secs.saturating_mul(1000))
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    pub const fn secs(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Without its fraction of a second, for messages.
    pub const fn to_second(self) -> Time {
        Time::from_secs(self.secs())
    }

    /// Parses RFC 3339 with any offset.
    pub fn parse(text: &str) -> Option<Time> {
        DateTime::parse_from_rfc3339(text).ok().map(|at| Time(at.timestamp_millis()))
    }

    /// The time of day in UTC, as `09:02:11`.
    pub fn clock(self) -> String {
        let secs = self.secs().rem_euclid(86_400);
        format!("{:02}:{:02}:{:02}", secs / 3600, secs / 60 % 60, secs % 60)
    }
}

impl Span {
    pub const ZERO: Span = Span(0);
    /// The longest duration that a file or flag may state: ten years.
    pub const MAX: Span = Span::from_hours(3650 * 24);

    pub const fn from_millis(millis: i64) -> Span {
        Span(millis)
    }

    pub const fn from_secs(secs: i64) -> Span {
        Span(secs.saturating_mul(1000))
    }

    pub const fn from_mins(mins: i64) -> Span {
        Span::from_secs(mins.saturating_mul(60))
    }

    pub const fn from_hours(hours: i64) -> Span {
        Span::from_mins(hours.saturating_mul(60))
    }

    pub fn from_secs_f64(secs: f64) -> Span {
        Span(((secs * 1000.0).round() as i64).min(Span::MAX.0))
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    pub const fn secs(self) -> i64 {
        self.0 / 1000
    }

    pub fn secs_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    /// A negative span becomes zero.
    pub fn to_std(self) -> Duration {
        Duration::from_millis(self.0.max(0) as u64)
    }

    /// Rounded for people: tenths of a second under 10 s, then the two largest units.
    pub fn rough(self) -> Span {
        let step = match self.secs() {
            ..10 => 100,
            10..3600 => 1000,
            3600..86_400 => 60_000,
            _ => 3_600_000,
        };
        Span((self.0.max(0) + step / 2) / step * step)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_timestamp_millis(self.0) {
            Some(at) => f.pad(&at.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
            None => f.pad("never"),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.max(0);
        let mut text = String::new();
        for (unit, size) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000)] {
            if rest >= size {
                text += &format!("{}{unit}", rest / size);
                rest %= size;
            }
        }
        if rest > 0 || text.is_empty() {
            text += &format!("{}s", rest as f64 / 1000.0);
        }
        f.pad(&text)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Span, String> {
        let bad = || format!("`{text}` is not a duration; write it like 90s, 5m, 2h or 7d");
        // humantime reads a capital M as months, which nobody who types `5M` means.
        if text.contains('M') {
            return Err(bad());
        }
        let parsed = humantime::parse_duration(text.trim()).map_err(|_| bad())?;
        if parsed > Span::MAX.to_std() {
            return Err(format!("`{text}` is over the limit of {}", Span::MAX));
        }
        Ok(Span(parsed.as_millis() as i64))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
        let text = String::deserialize(deserializer)?;
        Time::parse(&text).ok_or_else(|| de::Error::custom(format!("`{text}` is not an RFC 3339 time")))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
        struct Text;
        impl de::Visitor<'_> for Text {
            type Value = Span;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a duration in quotes, like \"90s\", \"5m\", \"2h\" or \"7d\"")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_str(Text)
    }
}

impl Add<Span> for Time {
    type Output = Time;
    fn add(self, span: Span) -> Time {
        Time(self.0 + span.0)
    }
}

impl AddAssign<Span> for Time {
    fn add_assign(&mut self, span: Span) {
        self.0 += span.0;
    }
}

impl Sub<Span> for Time {
    type Output = Time;
    fn sub(self, span: Span) -> Time {
        Time(self.0 - span.0)
    }
}

impl Sub for Time {
    type Output = Span;
    fn sub(self, earlier: Time) -> Span {
        Span(self.0 - earlier.0)
    }
}

impl Add for Span {
    type Output = Span;
    fn add(self, other: Span) -> Span {
        Span(self.0 + other.0)
    }
}

impl AddAssign for Span {
    fn add_assign(&mut self, other: Span) {
        self.0 += other.0;
    }
}

impl Sub for Span {
    type Output = Span;
    fn sub(self, other: Span) -> Span {
        Span(self.0 - other.0)
    }
}

impl Mul<i64> for Span {
    type Output = Span;
    fn mul(self, factor: i64) -> Span {
        Span(self.0.saturating_mul(factor))
    }
}

impl Div<i64> for Span {
    type Output = Span;
    fn div(self, divisor: i64) -> Span {
        Span(self.0 / divisor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_round_trip() {
        for text in ["0s", "0.25s", "1m30s", "5m", "2h", "7d", "1d2h3m4.5s"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn doubtful_durations_are_refused() {
        for text in ["", "5", "5M", "-1s", "soon", "4000d"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn offsets_are_read_and_utc_is_written() {
        let at = Time::parse("2026-12-25T04:00:00.250-07:00").unwrap();
        assert_eq!(at.to_string(), "2026-12-25T11:00:00.250Z");
        assert_eq!(at.clock(), "11:00:00");
    }
}
