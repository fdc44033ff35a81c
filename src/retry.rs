//! Growing, jittered pauses between tries. The only file that knows `backoff`.
//!
//! It reads the real clock and its jitter is unseeded, so the engine and the simulator never use it.

use std::time::Duration;

use backoff::backoff::Backoff;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};
use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

pub(crate) struct Retry {
    pauses: ExponentialBackoff,
    timeout: Duration,
    deadline: Option<Instant>,
}

impl Retry {
    /// `timeout` counts from the first delay, so a slow first try still gets a second.
    pub(crate) fn new(timeout: Duration) -> Retry {
        let pauses = ExponentialBackoffBuilder::new()
            .with_initial_interval(FIRST_PAUSE)
            .with_multiplier(2.0)
            .with_max_interval(LONGEST_PAUSE)
            // Its own limit would give up one pause early; ours puts the last try on the deadline.
            .with_max_elapsed_time(None)
            .build();
        Retry { pauses, timeout, deadline: None }
    }

    /// Sleeps until the next try is due. Returns false, at once, if there is to be none.
    pub(crate) async fn pause(&mut self) -> bool {
        let Some(pause) = self.next_pause(Instant::now()) else { return false };
        tokio::time::sleep(pause).await;
        true
    }

    fn next_pause(&mut self, now: Instant) -> Option<Duration> {
        let left = self.deadline.get_or_insert(now + self.timeout).saturating_duration_since(now);
        self.pauses.next_backoff().filter(|_| !left.is_zero()).map(|pause| pause.min(left))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_and_end_exactly_on_the_deadline() {
        let (start, timeout) = (Instant::now(), Duration::from_secs(90));
        let mut retry = Retry::new(timeout);
        let (mut now, mut tries) = (start, 0);
        while let Some(pause) = retry.next_pause(now) {
            now += pause;
            tries += 1;
        }
        assert_eq!(now - start, timeout);
        assert!((8..40).contains(&tries), "{tries}");
    }
}
