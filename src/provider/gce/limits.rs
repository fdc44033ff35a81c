//! Keeps each group of calls, in each region, within its quota in any 60 seconds, and bulk creates within theirs.
//!
//! Urgent calls wait behind at most one that is not, however many of those are queued.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::policy::Rates;

/// A minute, and a margin for calls that the network delays unevenly.
const WINDOW: Duration = Duration::from_secs(61);
/// The part of a quota that may be spent at once is not available as a steady rate.
const BURST_DIVISOR: u32 = 20;
/// Calls in flight on one lane, each of which holds a socket.
const URGENT_CONNECTIONS: usize = 128;
const ROUTINE_CONNECTIONS: usize = 32;
/// Google's limits for a project's bulk creates.
const RUNNING_BULK_CREATES: usize = 10;
const BULK_CALLS_PER_SECOND: usize = 20;
/// A second, and a margin as above.
const BULK_WINDOW: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    Writes,
    Reads,
    Lists,
    OperationReads,
    HeavyReads,
}

#[derive(Default)]
pub(super) struct Limits {
    lanes: Mutex<BTreeMap<LaneKey, Arc<Lane>>>,
    pub bulk: Bulk,
}

pub(super) struct Bulk {
    running: Semaphore,
    /// When the latest calls were sent, oldest first.
    sent: tokio::sync::Mutex<VecDeque<Instant>>,
}

impl Default for Bulk {
    fn default() -> Bulk {
        Bulk { running: Semaphore::new(RUNNING_BULK_CREATES), sent: Default::default() }
    }
}

impl Bulk {
    /// Returns when one more may run, first come first served. The permit is held until its operation has ended.
    pub async fn run(&self) -> SemaphorePermit<'_> {
        self.running.acquire().await.expect("never closed")
    }

    /// Returns when one more call may be sent.
    pub async fn pace(&self) {
        let mut sent = self.sent.lock().await;
        if sent.len() == BULK_CALLS_PER_SECOND {
            sleep_until(sent[0] + BULK_WINDOW).await;
            sent.pop_front();
        }
        sent.push_back(Instant::now());
    }
}

/// The group, the region and the calls per minute, which a reload may change.
type LaneKey = (Group, String, u32);

pub(super) struct Lane {
    limiter: Option<DefaultDirectRateLimiter>,
    /// Held by the one call that is waiting for the limiter, so that the others need no timers.
    turn: tokio::sync::Mutex<()>,
    /// Held by the one routine call that may ask for the turn.
    routine_turn: tokio::sync::Mutex<()>,
    urgent_connections: Semaphore,
    routine_connections: Semaphore,
}

impl Limits {
    pub fn lane(&self, group: Group, region: &str, rates: Rates) -> Arc<Lane> {
        let per_minute = match group {
            Group::Writes => rates.writes,
            Group::Reads => rates.reads,
            Group::Lists => rates.lists,
            Group::OperationReads => rates.operation_reads,
            Group::HeavyReads => rates.heavy_reads,
        };
        let mut lanes = self.lanes.lock().expect("no holder panics");
        let lane = lanes.entry((group, region.to_owned(), per_minute)).or_insert_with(|| {
            Arc::new(Lane {
                limiter: quota(per_minute).map(RateLimiter::direct),
                turn: Default::default(),
                routine_turn: Default::default(),
                urgent_connections: Semaphore::new(URGENT_CONNECTIONS),
                routine_connections: Semaphore::new(ROUTINE_CONNECTIONS),
            })
        });
        lane.clone()
    }
}

/// The burst and a window's refill add up to the quota. Zero is no limit.
fn quota(per_minute: u32) -> Option<Quota> {
    let burst = NonZeroU32::new(per_minute.div_ceil(BURST_DIVISOR))?;
    Some(Quota::with_period(WINDOW / (per_minute - burst.get()).max(1))?.allow_burst(burst))
}

impl Lane {
    /// Returns when the call may be sent. The permit is held until its reply has been read.
    pub async fn admit(&self, urgent: bool) -> SemaphorePermit<'_> {
        let connections = if urgent { &self.urgent_connections } else { &self.routine_connections };
        let permit = connections.acquire().await.expect("never closed");
        if let Some(limiter) = &self.limiter {
            let _routine = if urgent { None } else { Some(self.routine_turn.lock().await) };
            let _turn = self.turn.lock().await;
            while let Err(not_until) = limiter.check() {
                tokio::time::sleep(not_until.wait_time_from(limiter.clock().now())).await;
            }
        }
        permit
    }
}

#[cfg(test)]
mod tests {
    use governor::clock::FakeRelativeClock;

    use super::*;

    #[test]
    fn a_greedy_caller_nearly_fills_every_minute_and_overfills_none() {
        for per_minute in [1, 2, 19, 20, 21, 750, 1500] {
            let clock = FakeRelativeClock::default();
            let limiter = RateLimiter::direct_with_clock(quota(per_minute).unwrap(), clock.clone());
            // A quiet spell must not add to the burst.
            clock.advance(Duration::from_secs(600));
            let mut sent = Vec::new();
            for millis in (0..300_000).step_by(20) {
                while limiter.check().is_ok() {
                    sent.push(millis);
                }
                clock.advance(Duration::from_millis(20));
            }
            let limit = per_minute as usize;
            assert!(sent.windows(limit + 1).all(|calls| calls[limit] - calls[0] > 60_000), "{per_minute}");
            assert!(per_minute < 20 || sent.len() * 100 >= limit * 5 * 90, "{per_minute}: {}", sent.len());
        }
    }

    #[test]
    fn zero_is_no_limit() {
        assert!(quota(0).is_none());
    }
}
