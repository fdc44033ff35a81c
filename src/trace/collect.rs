//! Gathers the jobs and skips of any format into a [`Trace`], and holds the limits on their number.

use super::TraceError;
use super::error::Place;
use crate::trace::job::{Format, Job, MAX_JOBS, Names, Skip, Skipped, Trace};

/// The most nodes or CPUs of one job; a larger count is a marker for "unknown", or damage.
pub const MAX_COUNT: u32 = 100_000_000;
/// The last second of 2199.
pub const MAX_EPOCH_S: i64 = 7_258_118_399;
/// Distinct users, accounts, partitions and irregular ids.
const MAX_NAMES: usize = 2_000_000;
/// A file with this many unreadable rows and nothing else is not read to its end.
const MAX_UNREADABLE_PREFIX: u64 = 10_000;

#[derive(Default)]
pub struct Collector {
    pub names: Names,
    pub skipped: Skipped,
    pub notes: Vec<String>,
    jobs: Vec<Job>,
    first_unreadable: Option<String>,
}

pub fn too_many_jobs() -> TraceError {
    TraceError::OverLimit(format!("the trace is over the limit of {MAX_JOBS} jobs; export a shorter period"))
}

impl Collector {
    pub fn push(&mut self, job: Job) -> Result<(), TraceError> {
        if self.jobs.len() == MAX_JOBS {
            return Err(too_many_jobs());
        }
        self.jobs.push(job);
        self.check_names()
    }

    pub fn check_names(&self) -> Result<(), TraceError> {
        if self.names.count() <= MAX_NAMES {
            return Ok(());
        }
        Err(TraceError::OverLimit(format!(
            "the trace is over the limit of {MAX_NAMES} distinct names; check the order of its columns"
        )))
    }

    pub fn unreadable(&mut self, place: Place, cause: &str) -> Result<(), TraceError> {
        self.skipped.add(Skip::Unreadable);
        self.first_unreadable.get_or_insert_with(|| format!("{place}: {cause}"));
        if self.skipped.count(Skip::Unreadable) < MAX_UNREADABLE_PREFIX {
            Ok(())
        } else {
            self.check_readable()
        }
    }

    /// When rows are unreadable and none gave a job, the file is at fault and not its rows.
    fn check_readable(&self) -> Result<(), TraceError> {
        match &self.first_unreadable {
            Some(first) if self.jobs.is_empty() => Err(TraceError::Unreadable { first: first.clone() }),
            _ => Ok(()),
        }
    }

    pub fn finish(mut self, format: Format) -> Result<Trace, TraceError> {
        self.check_readable()?;
        if self.jobs.is_empty() && self.skipped.total() == 0 {
            return Err(TraceError::Empty);
        }
        if self.jobs.is_empty() && self.skipped.total() == self.skipped.count(Skip::Step) {
            self.notes.push("every id has a dot, as steps do; job ids must be written 101, not 101.0".into());
        }
        if let Some(first) = self.first_unreadable {
            let count = self.skipped.count(Skip::Unreadable);
            self.notes.push(format!("unreadable rows skipped: {count}; the first is {first}"));
        }
        if !self.jobs.is_sorted_by_key(|job| job.submit) {
            // Stable, and its scratch space holds keys where `sort_by_key` would copy jobs.
            self.jobs.sort_by_cached_key(|job| job.submit);
        }
        Ok(Trace { jobs: self.jobs, names: self.names, skipped: self.skipped, format, notes: self.notes })
    }
}
