//! How a pool is carried through maintenance, rollouts and repairs.

use std::fmt;
use std::str::FromStr;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::agent::SIGNALS;
use super::table::{Table, Value};
use super::week::Weekly;
use crate::time::Span;

const MAX_COUNT: u32 = 65_536;
const MAX_KEEP_FAILED: Span = Span::from_hours(7 * 24);
const MAX_LEAD: Span = Span::from_hours(24);

#[derive(Clone, Debug, PartialEq)]
pub struct Upkeep {
    pub max_unavailable: Share,
    pub max_age: Option<Span>,
    pub response: Response,
    /// Not zero in the hours when voluntary work may begin.
    pub hours: Weekly,
    /// For jobs that a window will cut short, and how long before it they get it and are requeued.
    pub signal: Option<&'static str>,
    pub signal_lead: Span,
    pub requeue_lead: Span,
    pub report_faulty: bool,
    /// How long a faulty VM is kept, out of Slurm, for debugging.
    pub keep_failed: Option<Span>,
    /// With so many nodes failing their health checks, none is replaced.
    pub alarm_at: Share,
}

/// A number of nodes, or a part of those that are in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    Count(u32),
    Percent(u32),
}

/// What is done about announced host maintenance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    /// Fence the window, look after jobs, and let idle nodes go early.
    Ahead,
    /// The same, with no early start.
    Fence,
    /// Take no new job from the notice on.
    Drain,
    /// As Google's scripts do: a reservation of three hours, and nothing else.
    Toolkit,
    None,
}

impl Response {
    pub fn minds_jobs(self) -> bool {
        matches!(self, Response::Ahead | Response::Fence | Response::Drain)
    }
}

impl Share {
    /// A percentage is rounded down, but to no less than `least`.
    pub fn of(self, nodes: u32, least: u32) -> u32 {
        match self {
            Share::Count(count) => count,
            Share::Percent(percent) => (nodes * percent / 100).max(least),
        }
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Share, String> {
        let number = |digits: &str, most| digits.trim().parse().ok().filter(|n| (1..=most).contains(n));
        let share = match text.strip_suffix('%') {
            Some(digits) => number(digits, 100).map(Share::Percent),
            None => number(text, MAX_COUNT).map(Share::Count),
        };
        share.ok_or_else(|| format!("give 1 to {MAX_COUNT} nodes, or a percentage from 1% to 100%"))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Share::Count(count) => write!(f, "{count}"),
            Share::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

fn read_share(value: Value<'_>) -> Option<Share> {
    match value.as_text() {
        Some(text) => text.parse().map_err(|cure| value.error(format!("cannot be {text:?}"), cure)).ok(),
        None => value.count(1..=MAX_COUNT).map(Share::Count),
    }
}

fn read_response(value: Value<'_>) -> Option<Response> {
    let known = |name: &str| match name {
        "ahead" => Some(Response::Ahead),
        "fence" => Some(Response::Fence),
        "drain" => Some(Response::Drain),
        "toolkit" => Some(Response::Toolkit),
        "none" => Some(Response::None),
        _ => None,
    };
    let rule = "use \"ahead\", \"fence\", \"drain\", \"toolkit\" or \"none\"";
    known(&value.name(|name| known(name).is_some(), rule)?)
}

fn read_signal(value: Value<'_>) -> Option<&'static str> {
    let known = |name: &str| SIGNALS.into_iter().find(|signal| *signal == name.trim_start_matches("SIG"));
    known(&value.name(|name| known(name).is_some(), &format!("use one of {}", SIGNALS.join(", ")))?)
}

pub(super) fn read(pool: &mut Table<'_>, zone: &TimeZone) -> Upkeep {
    let (mut maintenance, mut repair) = (pool.section("maintenance"), pool.section("repair"));
    let second = Span::from_secs(1);
    let upkeep = Upkeep {
        max_unavailable: pool.get("max_unavailable").and_then(read_share).unwrap_or(Share::Percent(10)),
        max_age: pool.span("max_age", Span::from_secs(10), Span::MAX),
        response: maintenance.get("response").and_then(read_response).unwrap_or(Response::Ahead),
        hours: maintenance.get("hours").map_or(Weekly::constant(1), |v| Weekly::read(&v, zone, |_| 1)),
        signal: maintenance.get("signal").and_then(read_signal),
        signal_lead: maintenance.span("signal_lead", second, MAX_LEAD).unwrap_or(Span::from_mins(15)),
        requeue_lead: maintenance.span("requeue_lead", second, MAX_LEAD).unwrap_or(Span::from_mins(2)),
        report_faulty: repair.flag("report_faulty").unwrap_or(false),
        keep_failed: pool.span("keep_failed", Span::ZERO, MAX_KEEP_FAILED).filter(|span| *span > Span::ZERO),
        alarm_at: repair.get("alarm_at").and_then(read_share).unwrap_or(Share::Percent(25)),
    };
    if upkeep.signal.is_some() && upkeep.signal_lead <= upkeep.requeue_lead {
        let (signal, requeue) = (upkeep.signal_lead, upkeep.requeue_lead);
        maintenance.error(
            format!("requeues a job {requeue} before the window, but signals it only {signal} before"),
            "make `signal_lead` longer than `requeue_lead`, by the time that a checkpoint takes",
        );
    }
    maintenance.finish();
    repair.finish();
    upkeep
}
