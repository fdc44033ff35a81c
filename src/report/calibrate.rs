//! Turns recorded VMs and stockouts into a cloud file, so that simulations use the site's own figures.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Boot, Spread};
use crate::machines::Capacity;
use crate::time::{Span, Time};

/// A cloud file has no word for "no ceiling".
const PLENTY: u32 = 1_000_000;
/// A zone that was not asked again is taken to have recovered after this long.
const ASSUMED_STOCKOUT: Span = Span::from_mins(15);
const MAX_WINDOWS: usize = 10_000;

/// A request that was sent, and ended in a stockout or with VMs.
pub struct Answer {
    pub at: Time,
    pub zone: String,
    pub capacity: Capacity,
    pub stockout: bool,
}

/// `answers` are in order of time. What was never seen is left to the simulator's defaults.
pub fn cloud_file(boots: &[Boot], answers: &[Answer], now: Time) -> String {
    let start = boots
        .iter()
        .map(|boot| boot.wanted_at)
        .chain(answers.iter().map(|answer| answer.at))
        .min()
        .unwrap_or(now);
    let mut text = format!(
        "# Measured from {} VMs, {} to {}.\n\n[timing]\n",
        boots.len(),
        start.to_second(),
        now.to_second()
    );
    let mut timing = |key: &str, length: &dyn Fn(&Boot) -> Option<Span>| {
        let spans: Vec<Span> = boots.iter().filter_map(length).collect();
        let (count, Spread { p50, p95, .. }) = (spans.len(), Spread::of(spans));
        let [median, p95] = [p50, p95].map(|secs| Span::from_secs_f64(secs).rough());
        let _ = match count {
            0 => writeln!(text, "# {key}: no samples"),
            _ if median == p95 || median == Span::ZERO => {
                writeln!(text, "{key} = \"{median}\"  # {count} samples")
            }
            _ => writeln!(text, "{key} = {{ median = \"{median}\", p95 = \"{p95}\" }}  # {count} samples"),
        };
    };
    timing("provision", &|boot| boot.phases()[1]);
    timing("boot", &Boot::without_staging);
    timing("staging", &|boot| boot.phases()[4].filter(|span| *span >= Span::from_secs(1)));
    timing("delete", &|boot| Some(boot.ended_at? - boot.deleting_at?));
    timing("flex_wait", &|boot| boot.phases()[0].filter(|_| boot.capacity == Capacity::FlexStart));

    text += "\n[faults]\n";
    let spot = || boots.iter().filter(|boot| boot.capacity == Capacity::Spot);
    let lived = spot()
        .filter_map(|boot| Some(boot.ended_at.unwrap_or(now) - boot.running_at?))
        .fold(Span::ZERO, |sum, life| sum + life);
    let _ = match spot().filter(|boot| boot.lost).count() as i64 {
        0 => writeln!(text, "# spot_lifetime: no preemption in {} of Spot VMs", lived.rough()),
        lost => writeln!(
            text,
            "spot_lifetime = \"{}\"  # {lost} preempted in {}",
            (lived / lost).rough().clamp(Span::from_secs(1), Span::MAX),
            lived.rough()
        ),
    };
    let failed = boots.iter().filter(|boot| boot.failed && !boot.lost).count();
    let ended = failed + boots.iter().filter(|boot| boot.registered_at.is_some()).count();
    let _ = writeln!(text, "never_boots = {:.4}  # {failed} of {ended}", failed as f64 / ended.max(1) as f64);

    let windows = stockout_windows(answers);
    if !windows.is_empty() {
        text += "\n# Stockouts, replayed from the start of the simulation. Each is taken to be total.\n";
    }
    for (answer, end) in windows.iter().take(MAX_WINDOWS) {
        for (at, count) in [(answer.at, 0), (*end, PLENTY)] {
            let (at, zone, capacity) = (Span::from_secs((at - start).secs()), &answer.zone, answer.capacity);
            let _ = writeln!(
                text,
                "[[event]]\nat = \"{at}\"\nkind = \"stock\"\nzone = {zone:?}\ncapacity = \"{capacity}\"\ncount = {count}\n"
            );
        }
    }
    text
}

/// Each stockout's first refusal, and its end: the next success, or a while after the last refusal.
fn stockout_windows(answers: &[Answer]) -> Vec<(&Answer, Time)> {
    let mut windows: Vec<(&Answer, Time)> = Vec::new();
    let mut open: BTreeMap<(&str, Capacity), usize> = BTreeMap::new();
    for answer in answers.iter().filter(|answer| answer.capacity != Capacity::Reservation) {
        let key = (answer.zone.as_str(), answer.capacity);
        let current = open.remove(&key).filter(|at| answer.at <= windows[*at].1 + Span::from_mins(1));
        match (current, answer.stockout) {
            (Some(at), false) => windows[at].1 = answer.at,
            (Some(at), true) => {
                windows[at].1 = answer.at + ASSUMED_STOCKOUT;
                open.insert(key, at);
            }
            (None, true) => {
                open.insert(key, windows.len());
                windows.push((answer, answer.at + ASSUMED_STOCKOUT));
            }
            (None, false) => {}
        }
    }
    windows
}

#[cfg(test)]
mod tests {
    use super::super::boot::tests::boot;
    use super::*;

    #[test]
    fn timings_preemptions_and_stockouts_are_written() {
        let preempted = Boot { ended_at: Some(Time::from_secs(3630)), lost: true, ..boot(0, "t", 60) };
        let answer = |at, stockout| Answer {
            at: Time::from_secs(at),
            zone: "z-1-a".into(),
            capacity: Capacity::Spot,
            stockout,
        };
        let answers = [answer(100, true), answer(300, true), answer(400, false), answer(5000, true)];
        let text = cloud_file(&[preempted, boot(3570, "t", 90)], &answers, Time::from_secs(7200));
        assert!(
            text.contains("provision = \"20s\"")
                && text.contains("boot = { median = \"1m\", p95 = \"1m30s\" }"),
            "{text}"
        );
        assert!(text.contains("spot_lifetime = \"2h\"") && text.contains("# delete: no samples"), "{text}");
        let times: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("at = ")).collect();
        assert_eq!(times, ["\"1m40s\"", "\"6m40s\"", "\"1h23m20s\"", "\"1h38m20s\""]);
    }
}
