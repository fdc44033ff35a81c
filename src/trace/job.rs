//! The jobs that a simulation replays, wherever they came from.
//!
//! A job is plain data with no heap part. In a [`Trace`], jobs are in order of arrival, times are
//! whole seconds, and every job has `0 < run <= limit` and at least one CPU.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashMap;

use crate::time::{Span, Time};

/// The most jobs in one trace or workload: 1.6 GB of them.
pub const MAX_JOBS: usize = 20_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Job {
    /// Attempts of a requeued job share one id.
    pub id: JobId,
    /// When it could first run: the eligible time where the trace has one.
    pub submit: Time,
    pub run: Span,
    /// Equal to `run` unless `has_limit`.
    pub limit: Span,
    pub has_limit: bool,
    /// Zero when only processors are known.
    pub nodes: u32,
    /// In all. Equal to `nodes` when only nodes are known.
    pub cpus: u32,
    /// The larger of the requested and allocated processors of an SWF record, which is dropped
    /// from a machine with fewer. Equal to `cpus` in other formats.
    pub widest_cpus: u32,
    /// Per node; zero when unknown.
    pub memory_mib: u32,
    /// Per node.
    pub gpus: u16,
    pub exclusive: bool,
    pub requeueable: bool,
    pub partition: Name,
    pub user: Name,
    pub account: Name,
    /// The wait on the machine that wrote the trace. Never an input to a simulation.
    pub recorded_wait_s: Option<u32>,
}

impl Job {
    /// A requeueable job of one CPU, with no limit.
    pub fn new(id: JobId, submit: Time, run: Span) -> Job {
        Job {
            id,
            submit,
            run,
            limit: run,
            has_limit: false,
            nodes: 0,
            cpus: 1,
            widest_cpus: 1,
            memory_mib: 0,
            gpus: 0,
            exclusive: false,
            requeueable: true,
            partition: Name::NONE,
            user: Name::NONE,
            account: Name::NONE,
            recorded_wait_s: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum JobId {
    Plain(u32),
    /// `7_3`
    Array {
        job: u32,
        task: u32,
    },
    /// `7+0`
    Heterogeneous {
        job: u32,
        offset: u32,
    },
    /// Any other spelling, such as `7_[1-9%2]`.
    Text(Name),
}

impl JobId {
    pub fn parse(text: &str, names: &mut Names) -> JobId {
        // Only digits that print back the same are stored as a number.
        let number = |digits: &str| match digits.as_bytes() {
            [b'0'] | [b'1'..=b'9', ..] => digits.parse::<u32>().ok(),
            _ => None,
        };
        let pair = |mark| text.split_once(mark).and_then(|(left, right)| number(left).zip(number(right)));
        if let Some(job) = number(text) {
            JobId::Plain(job)
        } else if let Some((job, task)) = pair('_') {
            JobId::Array { job, task }
        } else if let Some((job, offset)) = pair('+') {
            JobId::Heterogeneous { job, offset }
        } else {
            JobId::Text(names.intern(text))
        }
    }

    /// The id as Slurm prints it.
    pub fn display(self, names: &Names) -> impl fmt::Display + '_ {
        fmt::from_fn(move |f| match self {
            JobId::Plain(job) => write!(f, "{job}"),
            JobId::Array { job, task } => write!(f, "{job}_{task}"),
            JobId::Heterogeneous { job, offset } => write!(f, "{job}+{offset}"),
            JobId::Text(name) => f.write_str(names.get(name)),
        })
    }
}

/// A handle to a text in [`Names`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(u32);

impl Name {
    /// The empty text: the trace does not say.
    pub const NONE: Name = Name(0);

    /// Below [`Names::count`], for tables indexed by name.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Each distinct partition, user and account, stored once.
#[derive(Clone, Debug)]
pub struct Names {
    texts: Vec<Box<str>>,
    handles: FxHashMap<Box<str>, Name>,
}

impl Default for Names {
    fn default() -> Names {
        let mut names = Names { texts: Vec::new(), handles: FxHashMap::default() };
        names.intern("");
        names
    }
}

impl Names {
    pub fn intern(&mut self, text: &str) -> Name {
        self.find(text).unwrap_or_else(|| {
            let name = Name(self.texts.len() as u32);
            self.texts.push(text.into());
            self.handles.insert(text.into(), name);
            name
        })
    }

    pub fn find(&self, text: &str) -> Option<Name> {
        self.handles.get(text).copied()
    }

    pub fn get(&self, name: Name) -> &str {
        &self.texts[name.index()]
    }

    /// By [`Name::index`].
    pub fn all(&self) -> &[Box<str>] {
        &self.texts
    }

    pub fn count(&self) -> usize {
        self.texts.len()
    }
}

/// Why a record is not replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    Step,
    NeverStarted,
    StillRunning,
    NoRunTime,
    NoSubmitTime,
    NoSize,
    Duplicate,
    Unreadable,
    /// Counted by the simulator, which knows the machine.
    TooLarge,
}

impl Skip {
    /// The reason as a JSON key.
    pub fn key(self) -> &'static str {
        match self {
            Skip::Step => "step",
            Skip::NeverStarted => "never_started",
            Skip::StillRunning => "still_running",
            Skip::NoRunTime => "no_run_time",
            Skip::NoSubmitTime => "no_submit_time",
            Skip::NoSize => "no_size",
            Skip::Duplicate => "duplicate",
            Skip::Unreadable => "unreadable",
            Skip::TooLarge => "too_large",
        }
    }
}

/// Counts of records by reason. Shown as `3 step, 1 still running`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Skipped(BTreeMap<Skip, u64>);

impl Skipped {
    pub fn add(&mut self, reason: Skip) {
        *self.0.entry(reason).or_default() += 1;
    }

    pub fn count(&self, reason: Skip) -> u64 {
        self.0.get(&reason).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    /// The reasons that occurred, in a fixed order.
    pub fn iter(&self) -> impl Iterator<Item = (Skip, u64)> + '_ {
        self.0.iter().map(|(&reason, &count)| (reason, count))
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self
            .iter()
            .map(|(reason, count)| format!("{count} {}", reason.key().replace('_', " ")))
            .collect();
        f.write_str(if parts.is_empty() { "none".into() } else { parts.join(", ") }.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Swf,
    SacctDelimited,
    SacctFixedWidth,
    SacctJson,
    Jobcomp,
    Generated,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Format::Swf => "Standard Workload Format",
            Format::SacctDelimited => "sacct, delimited",
            Format::SacctFixedWidth => "sacct, fixed width",
            Format::SacctJson => "sacct, JSON",
            Format::Jobcomp => "jobcomp/filetxt",
            Format::Generated => "generated",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Trace {
    /// By submit time, then file order. Empty when every record was skipped.
    pub jobs: Vec<Job>,
    pub names: Names,
    pub skipped: Skipped,
    pub format: Format,
    /// What the user should be told about the file, one sentence each.
    pub notes: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_jobs_take_80_megabytes() {
        assert!(size_of::<Job>() <= 80);
    }

    #[test]
    fn ids_print_as_they_were_read() {
        let mut names = Names::default();
        for text in ["7", "7_3", "7+0"] {
            assert_eq!(JobId::parse(text, &mut names).display(&names).to_string(), text);
        }
        assert_eq!(names.count(), 1, "ordinary ids store no text");
        for text in ["7_[1-9%2]", "007", "+7", "99999999999", "mesh"] {
            assert_eq!(JobId::parse(text, &mut names).display(&names).to_string(), text);
        }
    }
}
