//! An instance that boots far slower than its pool's others is replaced, rather than keep a whole job waiting.

use std::collections::VecDeque;

use crate::engine::Engine;
use crate::engine::event::Power;
use crate::engine::fleet::NodeId;
use crate::time::{Span, Time};

pub const BOOTS_REMEMBERED: usize = 200;
/// The limit is worked out after each so many boots, which is also the fewest that it rests on.
const BOOTS_PER_UPDATE: usize = 20;
const LEAST_MARGIN: Span = Span::from_mins(1);
const LOOK_AGAIN_AFTER: Span = Span::from_secs(30);

/// A pool's recent times from RUNNING to registration.
#[derive(Debug, Default)]
pub(in crate::engine) struct BootTimes {
    recent: VecDeque<Span>,
    since_update: usize,
    limit: Option<Span>,
}

impl BootTimes {
    pub fn add(&mut self, boot: Span) {
        if self.recent.len() == BOOTS_REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(boot);
        self.since_update += 1;
        if self.since_update == BOOTS_PER_UPDATE {
            let mut boots = Vec::from(self.recent.clone());
            let rank = (boots.len() * 95).div_ceil(100) - 1;
            let p95 = *boots.select_nth_unstable(rank).1;
            (self.limit, self.since_update) = (Some((p95 * 2).max(p95 + LEAST_MARGIN)), 0);
        }
    }
}

impl Engine {
    /// Whether the node's instance, running since `since`, should make way for another. That happens once.
    pub(super) fn poll_straggler(&mut self, id: NodeId, since: Time) -> bool {
        let node = &self.nodes[id];
        let Some((limit, claim)) = self.pools[node.pool].boot_times.limit.zip(node.job_claim()) else {
            return false;
        };
        // An instance from a queue may have taken hours to get.
        let scarce = self.instance(id).is_some_and(|instance| instance.fact.class.queue.is_some());
        if !claim.is_gang || node.resume.replacements > 0 || scarce || !node.view.busy {
            return false;
        }
        if !self.poll_time(id, since + limit) {
            return false;
        }
        // If most of the job's instances are slow, the fault is not this one's.
        let up =
            self.jobs.nodes_of(claim.job).filter(|other| self.nodes[*other].view.power == Power::On).count();
        up * 2 >= self.jobs.nodes_of(claim.job).count() || self.poll_time(id, self.now + LOOK_AGAIN_AFTER)
    }
}
