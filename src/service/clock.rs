//! Notices a step of the wall clock. Every time that the engine holds is then wrong, so the service starts a new one.

use std::time::Instant;

use crate::time::{Span, Time};

/// A smaller step delays or hastens the engine by no more than itself.
const TOLERANCE: Span = Span::from_secs(2);

/// The wall clock and the monotonic clock at the last look. NTP's slewing moves both alike.
pub(super) struct ClockWatch(Time, Instant);

impl ClockWatch {
    pub fn start() -> ClockWatch {
        ClockWatch(Time::now(), Instant::now())
    }

    /// How far the wall clock has been stepped since the last look, if it has.
    pub fn step(&mut self) -> Option<Span> {
        let before = std::mem::replace(self, ClockWatch::start());
        before.step_until(self)
    }

    fn step_until(&self, later: &ClockWatch) -> Option<Span> {
        let step = (later.0 - self.0) - Span::from_secs_f64((later.1 - self.1).as_secs_f64());
        (step.millis().abs() > TOLERANCE.millis()).then_some(step)
    }
}

pub(super) fn describe(step: Span) -> String {
    let direction = if step > Span::ZERO { "forward" } else { "back" };
    format!("the clock was set {direction} by {}", Span::from_millis(step.millis().abs()).rough())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_either_way_is_noticed_and_the_passing_of_time_is_not() {
        let before = ClockWatch::start();
        let after = |wall: i64| {
            ClockWatch(before.0 + Span::from_secs(wall), before.1 + Span::from_secs(600).to_std())
        };
        assert_eq!(before.step_until(&after(601)), None);
        assert_eq!(
            before.step_until(&after(0)).map(describe).as_deref(),
            Some("the clock was set back by 10m")
        );
        assert_eq!(
            before.step_until(&after(4200)).map(describe).as_deref(),
            Some("the clock was set forward by 1h")
        );
    }
}
