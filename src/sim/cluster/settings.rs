//! Slurm's own delays and limits: the `[slurm]` table of a scenario file. The defaults are Slurm's.

use serde::Deserialize;

use crate::time::{Span, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    /// What Slurm does on cloud nodes, with its delays
    #[default]
    Slurm,
    /// Textbook EASY backfilling on whole nodes
    Easy,
    /// Textbook first come, first served on whole nodes
    Fcfs,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// How often the controller's scheduling and power loops wake.
    pub tick: Span,
    pub sched_interval: Span,
    pub batch_sched_delay: Span,
    pub default_queue_depth: u32,
    pub bf_interval: Span,
    pub bf_max_job_test: u32,
    pub bf_window: Span,
    pub bf_resolution: Span,
    /// How often `ResumeTimeout` and `SuspendTimeout` are checked.
    pub power_save_interval: Span,
    pub slurmd_timeout: Span,
    /// How long a job waits when Slurm itself has requeued it.
    pub requeue_delay: Span,
    /// Without `slurm.prompt_starts`, a job whose nodes have booted starts at the next of these.
    pub configuring_sweep: Span,
    /// With it, this long after its last node registers.
    pub prompt_start: Span,
    /// How long a job holds its nodes beyond its run time.
    pub job_overhead: Span,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            tick: Span::from_secs(1),
            sched_interval: Span::from_secs(60),
            batch_sched_delay: Span::from_secs(3),
            default_queue_depth: 100,
            bf_interval: Span::from_secs(30),
            bf_max_job_test: 500,
            bf_window: Span::from_hours(24),
            bf_resolution: Span::from_secs(60),
            power_save_interval: Span::from_secs(10),
            slurmd_timeout: Span::from_secs(300),
            requeue_delay: Span::from_secs(121),
            configuring_sweep: Span::from_secs(30),
            prompt_start: Span::from_millis(300),
            job_overhead: Span::ZERO,
        }
    }
}

impl Settings {
    /// The textbook rules have none of Slurm's delays.
    pub(super) fn without_delays(self) -> Settings {
        Settings {
            tick: Span::ZERO,
            power_save_interval: Span::ZERO,
            requeue_delay: Span::ZERO,
            configuring_sweep: Span::ZERO,
            prompt_start: Span::ZERO,
            job_overhead: Span::ZERO,
            ..self
        }
    }
}

/// The first beat of a periodic timer after `now`. A period of zero never waits.
pub fn next_beat(now: Time, period: Span) -> Time {
    match period.millis() {
        0 => now,
        period => Time::from_millis((now.millis().div_euclid(period) + 1) * period),
    }
}
