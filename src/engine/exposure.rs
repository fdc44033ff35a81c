//! Windows, the cloud's and the site's own, and the jobs that they would cut short.
//!
//! A fence keeps new jobs clear of a window. One that is running already is warned, signalled and requeued.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::action::{Action, Fence, JobOrder, Purpose};
use super::event::RunningJob;
use super::fleet::{JobId, NodeId};
use super::observe::FRESH_FOR;
use super::record::{Note, Record, What};
use super::review::ASK_AGAIN_AFTER;
use super::{Engine, Timer};
use crate::policy::upkeep::{Response, Upkeep};
use crate::time::{Span, Time};

/// A job that the fence admits ends this long before the window, so that Slurm can clean up.
const FENCE_MARGIN: Span = Span::from_secs(30);
const TOOLKIT_FENCE: Span = Span::from_hours(3);
/// Limits can be raised, so jobs are read again at most this long after the last reading.
const MAX_READING_GAP: Span = Span::from_mins(15);

/// A window that the site has booked for work of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct SiteWindow {
    pub id: u32,
    /// Sorted.
    pub nodes: Vec<NodeId>,
    pub starts: Time,
    pub ends: Time,
    pub reason: Arc<str>,
    pub begun: bool,
}

/// What has been done for one run of a job that cannot finish in time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exposure {
    pub started_at: Time,
    /// When its first window opens.
    pub deadline: Time,
    pub signalled_at: Option<Time>,
    pub requeued_at: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Watch {
    pub site_windows: Vec<SiteWindow>,
    pub exposed: BTreeMap<JobId, Exposure>,
    pub read_at: Time,
    /// When the windows last changed. Readings thin out from then on.
    changed_at: Time,
}

impl Default for Watch {
    fn default() -> Watch {
        Watch {
            site_windows: Vec::new(),
            exposed: BTreeMap::new(),
            read_at: Time::NEVER,
            changed_at: Time::EPOCH,
        }
    }
}

/// Whether a job whose limit ends then may still be running when a window opens.
pub fn is_at_risk(limit_ends: Option<Time>, window_starts: Time) -> bool {
    limit_ends.is_none_or(|end| end > window_starts)
}

impl Engine {
    fn upkeep_of(&self, id: NodeId) -> &Upkeep {
        &self.pools[self.nodes[id].pool].config.upkeep
    }

    pub(super) fn maintenance_fences(&self) -> impl Iterator<Item = Fence> {
        let mut windows: BTreeMap<(Time, Time), Vec<NodeId>> = BTreeMap::new();
        for (&id, notice) in &self.notices {
            let window = match self.upkeep_of(id).response {
                Response::Ahead | Response::Fence => (notice.starts - FENCE_MARGIN, notice.ends),
                Response::Toolkit => (notice.starts, notice.starts + TOOLKIT_FENCE),
                Response::Drain | Response::None => continue,
            };
            windows.entry((window.0.to_second(), window.1.to_second())).or_default().push(id);
        }
        let site = self.watch.site_windows.iter().map(|window| Fence {
            purpose: Purpose::Site(window.id),
            from: window.starts,
            until: window.ends,
            nodes: window.nodes.clone(),
        });
        let fence = |((from, until), nodes)| Fence { purpose: Purpose::Maintenance, from, until, nodes };
        windows.into_iter().map(fence).chain(site)
    }

    pub(super) fn schedule_window(&mut self, window: SiteWindow) {
        let (starts, ends) = (window.starts.to_second(), window.ends.to_second());
        let text = format!("the site's window {}, from {starts} to {ends}: {}", window.id, window.reason);
        self.note_window(&window, Note::MaintenanceAnnounced, text);
        self.add_window(window);
    }

    pub(super) fn add_window(&mut self, window: SiteWindow) {
        self.set_timer(window.starts, Timer::SiteWindows);
        self.set_timer(window.ends, Timer::SiteWindows);
        self.watch.site_windows.push(window);
        self.fences_changed = true;
        self.windows_changed();
    }

    pub(super) fn end_window(&mut self, id: u32, how: &str) {
        let ended: Vec<_> = self.watch.site_windows.extract_if(.., |window| window.id == id).collect();
        for window in ended {
            self.note_window(&window, Note::MaintenanceOver, format!("the site's window {id} {how}"));
            (self.fences_changed, self.memory_changed) = (true, true);
            self.windows_changed();
        }
    }

    pub(super) fn review_site_windows(&mut self) {
        for window in self.watch.site_windows.clone() {
            if window.ends <= self.now {
                self.end_window(window.id, "is over");
            } else if window.starts <= self.now && !window.begun {
                self.note_window(
                    &window,
                    Note::MaintenanceBegun,
                    format!("the site's window {} is open", window.id),
                );
                self.watch.site_windows.iter_mut().for_each(|other| other.begun |= other.id == window.id);
                self.memory_changed = true;
            }
        }
    }

    fn note_window(&mut self, window: &SiteWindow, note: Note, text: String) {
        let text: Arc<str> = text.into();
        for &id in &window.nodes {
            self.note(id, note, text.clone());
            self.touch(id);
            self.touch_upkeep(self.nodes[id].pool);
        }
    }

    fn site_windows_of(&self, id: NodeId) -> impl Iterator<Item = &SiteWindow> {
        self.watch.site_windows.iter().filter(move |window| window.nodes.binary_search(&id).is_ok())
    }

    pub(super) fn is_in_site_window(&self, id: NodeId) -> bool {
        self.site_windows_of(id).any(|window| window.begun)
    }

    pub(super) fn windows_changed(&mut self) {
        self.watch.changed_at = self.now;
        self.want_jobs();
    }

    pub(super) fn want_jobs(&mut self) {
        self.read_jobs_at(self.now);
    }

    fn read_jobs_at(&mut self, at: Time) {
        if at < self.watch.read_at {
            self.watch.read_at = at;
            self.set_timer(at, Timer::Jobs);
        }
    }

    pub(super) fn ask_for_jobs(&mut self) {
        self.out.others.push(Action::ReadJobs);
        // In case no answer comes.
        self.watch.read_at = Time::NEVER;
        self.read_jobs_at(self.now + ASK_AGAIN_AFTER);
    }

    /// When the node's next window opens, if jobs are looked after for it.
    fn deadline_of(&self, id: NodeId, started_at: Time) -> Option<Time> {
        let host = self.notices.get(&id).filter(|_| self.upkeep_of(id).response.minds_jobs());
        // A job that began in the site's window was let in by the site.
        let site = self.site_windows_of(id).map(|window| window.starts).filter(|starts| *starts > started_at);
        host.map(|notice| notice.starts).into_iter().chain(site).min()
    }

    pub(super) fn take_jobs(&mut self, as_of: Time, jobs: &[RunningJob]) {
        if self.now - as_of > FRESH_FOR {
            return;
        }
        let before = std::mem::take(&mut self.watch.exposed);
        let mut next = Time::NEVER;
        for job in jobs {
            for &id in &job.nodes {
                self.nodes[id].last_job = Some((job.limit_ends.unwrap_or(Time::NEVER), job.id));
            }
            let deadline = |id: &NodeId| Some((self.deadline_of(*id, job.started_at)?, *id));
            let mut hit: Vec<(Time, NodeId)> = job.nodes.iter().filter_map(deadline).collect();
            hit.retain(|(at, _)| is_at_risk(job.limit_ends, *at));
            hit.sort_unstable();
            if let Some(&(deadline, _)) = hit.first() {
                let known =
                    before.get(&job.id).filter(|e| (e.started_at, e.deadline) == (job.started_at, deadline));
                let nodes: Vec<NodeId> = hit.iter().map(|(_, id)| *id).collect();
                let exposure = known.copied().unwrap_or_else(|| self.warn(job, &nodes, deadline));
                next = next.min(self.escalate(job, &nodes, exposure));
            }
        }
        self.memory_changed |= self.watch.exposed != before;
        self.watch.read_at = Time::NEVER;
        let rolling = (0..self.pools.len() as u16).any(|pool| self.is_rolling(super::PoolId(pool)));
        if rolling || !self.notices.is_empty() || !self.watch.site_windows.is_empty() {
            let gap =
                (self.now - self.watch.changed_at).clamp(self.policy.slurm.poll_interval, MAX_READING_GAP);
            self.read_jobs_at(next.min(self.now + gap).min(self.next_lead()));
        }
    }

    /// The next moment at which a job that we have not seen yet would be due a signal or a requeue.
    fn next_lead(&self) -> Time {
        let host = self.notices.iter().map(|(id, notice)| (*id, notice.starts));
        let site = self.watch.site_windows.iter().flat_map(|w| w.nodes.iter().map(|id| (*id, w.starts)));
        let leads = host.chain(site).flat_map(|(id, starts)| {
            let upkeep = self.upkeep_of(id);
            [starts - upkeep.signal_lead, starts - upkeep.requeue_lead]
        });
        leads.filter(|at| *at > self.now).min().unwrap_or(Time::NEVER)
    }

    fn warn(&mut self, job: &RunningJob, nodes: &[NodeId], deadline: Time) -> Exposure {
        let upkeep = self.upkeep_of(nodes[0]);
        let signal =
            upkeep.signal.map(|name| format!(" It gets SIG{name} {} before that.", upkeep.signal_lead));
        let fate = match job.requeueable {
            true => format!("It is requeued {} before, if it is still running.", upkeep.requeue_lead),
            false => "It cannot be requeued, so it may be lost.".to_owned(),
        };
        let text = format!(
            "job {} may not finish before maintenance at {}.{} {fate}",
            job.id.0,
            deadline.to_second(),
            signal.unwrap_or_default()
        );
        let text: Arc<str> = text.into();
        self.tell_job(job, nodes, Note::JobAtRisk, text.clone(), JobOrder::Warn(text));
        Exposure { started_at: job.started_at, deadline, signalled_at: None, requeued_at: None }
    }

    /// Does what is due for the job. Returns when something next is.
    fn escalate(&mut self, job: &RunningJob, nodes: &[NodeId], mut exposure: Exposure) -> Time {
        let (now, deadline, upkeep) = (self.now, exposure.deadline, self.upkeep_of(nodes[0]));
        let (signal, signal_at) = (upkeep.signal, deadline - upkeep.signal_lead);
        let mut requeue_at = deadline - upkeep.requeue_lead;
        if let Some(name) = signal.filter(|_| exposure.signalled_at.is_none() && signal_at <= now) {
            exposure.signalled_at = Some(now);
            let text = format!("sent SIG{name}, as maintenance begins at {}", deadline.to_second());
            self.tell_job(job, nodes, Note::Signalled, text.into(), JobOrder::Signal(name));
        }
        // After short notice, the job gets half of the time that is left for its checkpoint.
        if let Some(at) = exposure.signalled_at.filter(|at| *at >= requeue_at) {
            requeue_at = at + (deadline - at) / 2;
        }
        requeue_at = exposure.requeued_at.map_or(requeue_at, |at| at + ASK_AGAIN_AFTER);
        if job.requeueable && requeue_at <= now {
            (exposure.requeued_at, requeue_at) = (Some(now), now + ASK_AGAIN_AFTER);
            let text = format!("requeued, as maintenance begins at {}", deadline.to_second());
            self.tell_job(job, nodes, Note::Requeued, text.into(), JobOrder::Requeue);
        }
        self.watch.exposed.insert(job.id, exposure);
        [signal_at, requeue_at].into_iter().filter(|at| *at > now).min().unwrap_or(Time::NEVER)
    }

    fn tell_job(&mut self, job: &RunningJob, nodes: &[NodeId], note: Note, text: Arc<str>, order: JobOrder) {
        let (pool, what) = (self.nodes[nodes[0]].pool, What::Note(note, text));
        self.out.record(Record { pool, nodes: nodes.to_vec(), jobs: vec![job.id], what });
        self.out.job_orders.push(Action::Job(job.id, order));
    }
}
