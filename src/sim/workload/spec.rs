//! The `[workload]` table of a scenario file. Unknown keys are errors.

use serde::Deserialize;

use super::WorkloadError;
use super::distribution::Distribution;
use crate::time::{Span, Time};
use crate::trace::job::MAX_JOBS;

const MAX_CLASSES: usize = 1000;
const MAX_JOBS_PER_HOUR: f64 = 10_000_000.0;
const MAX_LIMIT_FACTOR: f64 = 1000.0;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    /// Arrivals stop at this many jobs or after `duration`, whichever is first.
    pub jobs: Option<usize>,
    pub duration: Option<Span>,
    /// The mean over a week, not counting bursts.
    #[serde(default)]
    pub jobs_per_hour: f64,
    /// Relative rates for equal parts of the day, from midnight.
    pub daily: Option<Vec<f64>>,
    /// Relative rates from Monday to Sunday.
    pub weekly: Option<Vec<f64>>,
    pub bursts: Option<Bursts>,
    #[serde(default, rename = "class")]
    pub classes: Vec<Class>,
}

/// Many jobs of one class at once, as from a job array.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bursts {
    /// The mean time between bursts.
    pub every: Span,
    pub jobs: Distribution<u32>,
    /// A burst's jobs arrive evenly over this long.
    #[serde(default)]
    pub over: Span,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    /// Becomes the account of the class's jobs.
    #[serde(default)]
    pub name: String,
    #[serde(default = "one")]
    pub weight: f64,
    #[serde(default)]
    pub partition: String,
    /// Whole nodes. One, when `cpus` is not given either.
    pub nodes: Option<Distribution<u32>>,
    /// CPUs in all, on nodes that may be shared.
    pub cpus: Option<Distribution<u32>>,
    pub run: Distribution<Span>,
    /// Longer runs are cut off here.
    pub limit: Option<Span>,
    /// The limit as a multiple of the run time; `limit` then caps it.
    pub limit_factor: Option<f64>,
    #[serde(default)]
    pub memory_mib: u32,
    #[serde(default)]
    pub gpus: u16,
    pub exclusive: Option<bool>,
    pub requeue: Option<bool>,
}

fn one() -> f64 {
    1.0
}

fn require(holds: bool, key: &str, problem: &str) -> Result<(), WorkloadError> {
    if holds { Ok(()) } else { Err(WorkloadError::new(key, problem)) }
}

impl Workload {
    /// Midnight UTC on Monday 5 January 2026, where every workload begins.
    pub const START: Time = Time::from_secs(1_767_571_200);

    /// The rules that span several keys, or that no type holds.
    pub(super) fn check(&self) -> Result<(), WorkloadError> {
        let second = Span::from_secs(1);
        require(
            self.jobs.is_some() || self.duration.is_some(),
            "jobs",
            "set it, or duration, to end the workload",
        )?;
        let jobs_fit = self.jobs.is_none_or(|jobs| (1..=MAX_JOBS).contains(&jobs));
        require(jobs_fit, "jobs", &format!("it must be between 1 and {MAX_JOBS}"))?;
        require(
            self.duration.is_none_or(|duration| duration >= second),
            "duration",
            "it must be at least 1s",
        )?;
        let rate_fits = (0.0..=MAX_JOBS_PER_HOUR).contains(&self.jobs_per_hour);
        require(rate_fits, "jobs_per_hour", &format!("it must be between 0 and {MAX_JOBS_PER_HOUR}"))?;
        let arrives = self.jobs_per_hour > 0.0 || self.bursts.is_some();
        require(arrives, "jobs_per_hour", "set it above 0, or add bursts, so that jobs arrive")?;
        let divides_day = self.daily.as_ref().is_none_or(|parts| 24usize.is_multiple_of(parts.len()));
        require(
            divides_day,
            "daily",
            "give 24 weights, one an hour, or 2, 3, 4, 6, 8 or 12 for longer parts",
        )?;
        let fills_week = self.weekly.as_ref().is_none_or(|days| days.len() == 7);
        require(fills_week, "weekly", "give 7 weights, from Monday")?;
        let spaced = self.bursts.as_ref().is_none_or(|bursts| bursts.every >= second);
        require(spaced, "bursts.every", "it must be at least 1s")?;
        let classes_fit = (1..=MAX_CLASSES).contains(&self.classes.len());
        require(classes_fit, "class", &format!("give 1 to {MAX_CLASSES} [[workload.class]] tables"))?;
        for (index, class) in self.classes.iter().enumerate() {
            let key = |key| format!("class[{index}].{key}");
            require(
                class.nodes.is_none() || class.cpus.is_none(),
                &key("cpus"),
                "give nodes or cpus, not both",
            )?;
            require(
                class.limit.is_none_or(|limit| limit >= second),
                &key("limit"),
                "it must be at least 1s",
            )?;
            let factor_fits =
                class.limit_factor.is_none_or(|factor| (1.0..=MAX_LIMIT_FACTOR).contains(&factor));
            require(
                factor_fits,
                &key("limit_factor"),
                &format!("it must be between 1 and {MAX_LIMIT_FACTOR}"),
            )?;
        }
        Ok(())
    }
}
