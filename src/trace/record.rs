//! Turns a row of Slurm's accounting into a job or a reason to skip it, whatever its format.
//!
//! A row is one allocation: each attempt of a requeued job held nodes, so each is a job.

use rustc_hash::FxHashSet;

use super::TraceError;
use super::collect::{Collector, too_many_jobs};
use super::columns::{Column, Row, is_one_of};
use super::dates::{Dates, Stamp};
use super::error::{Place, quote};
use super::values;
use crate::time::{Span, Time};
use crate::trace::job::{Format, Job, JobId, MAX_JOBS, Skip, Trace};

/// For an id, a partition, a user or an account.
const MAX_NAME_BYTES: usize = 1024;
/// Slurm's "no value" and "infinite" begin here, where a format prints them as numbers.
const NO_VALUE: i64 = 0xffff_fffe;

enum Rejection {
    Skip(Skip),
    Unreadable(String),
    Fatal(TraceError),
}

fn unreadable(column: Column, value: &str, expected: &str) -> Rejection {
    Rejection::Unreadable(format!("{} is {}, which is not {expected}", column.name(), quote(value)))
}

/// A job whose times may still depend on the order of day and month.
struct Draft {
    place: Place,
    job: Job,
    submit: Option<Stamp>,
    eligible: Option<Stamp>,
    start: Option<Stamp>,
    end: Option<Stamp>,
    elapsed_s: Option<i64>,
}

pub struct Records {
    out: Collector,
    dates: Dates,
    /// In file order; empty whenever the dates are settled.
    drafts: Vec<Draft>,
    /// Id, arrival and start of each job, to catch exports that overlap.
    seen: FxHashSet<(JobId, u32, u32)>,
    cut_columns: Vec<Column>,
}

impl Records {
    pub fn new(dates: Dates) -> Records {
        let out = Collector::default();
        Records { out, dates, drafts: Vec::new(), seen: FxHashSet::default(), cut_columns: Vec::new() }
    }

    pub fn add(&mut self, place: Place, row: &Row) -> Result<(), TraceError> {
        match self.draft(place, row) {
            Ok(_) if self.drafts.len() == MAX_JOBS => return Err(too_many_jobs()),
            Ok(draft) => self.drafts.push(draft),
            Err(rejection) => self.reject(place, rejection)?,
        }
        if self.dates.is_settled() {
            let mut drafts = std::mem::take(&mut self.drafts);
            for draft in drafts.drain(..) {
                match self.complete(&draft) {
                    Ok(job) => self.out.push(job)?,
                    Err(rejection) => self.reject(draft.place, rejection)?,
                }
            }
            self.drafts = drafts;
        }
        self.out.check_names()
    }

    pub fn unreadable(&mut self, place: Place, cause: &str) -> Result<(), TraceError> {
        self.out.unreadable(place, cause)
    }

    pub fn note_cut(&mut self, column: Column, fate: &str) {
        if !self.cut_columns.contains(&column) {
            self.cut_columns.push(column);
            let name = column.name();
            self.out.notes.push(format!(
                "sacct cut values of {name} short, and they were {fate}; export with --parsable2 to get them whole"
            ));
        }
    }

    pub fn finish(self, format: Format) -> Result<Trace, TraceError> {
        self.dates.check_settled()?;
        self.out.finish(format)
    }

    fn reject(&mut self, place: Place, rejection: Rejection) -> Result<(), TraceError> {
        match rejection {
            Rejection::Skip(reason) => self.out.skipped.add(reason),
            Rejection::Unreadable(cause) => self.out.unreadable(place, &cause)?,
            Rejection::Fatal(error) => return Err(error),
        }
        Ok(())
    }

    fn draft(&mut self, place: Place, row: &Row) -> Result<Draft, Rejection> {
        let id = id(row)?;
        let mut stamp = |column| match row.first(&[column]) {
            None => Ok(None),
            Some((_, text)) => match self.dates.parse(place, text).map_err(Rejection::Fatal)? {
                None => Err(unreadable(column, text, "a date and time such as 2024-02-01T13:57:00")),
                stamp => Ok(stamp),
            },
        };
        let (submit, eligible) = (stamp(Column::Submit)?, stamp(Column::Eligible)?);
        let (start, end) = (stamp(Column::Start)?, stamp(Column::End)?);
        let elapsed = row.first(&[Column::ElapsedRaw, Column::Elapsed]).map(|(column, text)| {
            values::seconds(text, 1).ok_or_else(|| unreadable(column, text, "a duration such as 1-02:30:00"))
        });
        let elapsed_s = elapsed.transpose()?;

        if submit.or(eligible).is_none() {
            return Err(Rejection::Skip(Skip::NoSubmitTime));
        }
        let state = row.text(Column::State);
        // sacct prints "None assigned", and jobcomp "(null)".
        let first_word = row.text(Column::NodeList).split_whitespace().next();
        let no_nodes = first_word.is_some_and(|word| is_one_of(word, &["None", "(null)"]));
        // jobcomp logs a requeued attempt as PENDING, so the state alone does not settle it.
        let pending = is_one_of(state, &["PENDING", "PD"]) && end.is_none();
        if no_nodes || pending || row[Column::Start].is_some() && start.is_none() {
            return Err(Rejection::Skip(Skip::NeverStarted));
        }
        if is_one_of(state, &["RUNNING", "R", "SUSPENDED", "S"])
            || row[Column::End].is_some() && end.is_none()
        {
            return Err(Rejection::Skip(Skip::StillRunning));
        }

        let names = &mut self.out.names;
        let mut name = |column| match row.text(column) {
            text if text.len() > MAX_NAME_BYTES => Err(unreadable(column, text, "a name")),
            text => Ok(names.intern(text)),
        };
        let limit = limit(row)?;
        let mut job = Job {
            limit: limit.unwrap_or(Span::ZERO),
            has_limit: limit.is_some(),
            exclusive: is_one_of(row.text(Column::Exclusive), &["1", "yes", "true", "node"]),
            requeueable: !is_one_of(row.text(Column::Requeue), &["0", "no", "false"]),
            partition: name(Column::Partition)?,
            user: name(Column::User)?,
            account: name(Column::Account)?,
            ..Job::new(JobId::parse(id, names), Time::EPOCH, Span::ZERO)
        };
        let part =
            |column| row.text(column).parse::<u32>().ok().filter(|&number| i64::from(number) < NO_VALUE);
        if let (Some(parent @ 1..), Some(task)) = (part(Column::ArrayJob), part(Column::ArrayTask)) {
            job.id = JobId::Array { job: parent, task };
        } else if let (Some(parent @ 1..), Some(offset)) = (part(Column::HetJob), part(Column::HetOffset)) {
            job.id = JobId::Heterogeneous { job: parent, offset };
        }
        size(row, &mut job)?;
        Ok(Draft { place, job, submit, eligible, start, end, elapsed_s })
    }

    fn complete(&mut self, draft: &Draft) -> Result<Job, Rejection> {
        let [submit, eligible, start, end] = [draft.submit, draft.eligible, draft.start, draft.end]
            .map(|stamp| stamp.map(|stamp| self.dates.seconds(stamp)));
        let arrival = submit.max(eligible).ok_or(Rejection::Skip(Skip::NoSubmitTime))?;
        // Elapsed leaves out time suspended, and no change of the clocks upsets it.
        let run_s = match draft.elapsed_s.or_else(|| Some(end? - start?)) {
            None | Some(0) => return Err(Rejection::Skip(Skip::NoRunTime)),
            Some(..0) => {
                return Err(Rejection::Unreadable("it ends before it starts; check --timezone".into()));
            }
            Some(run_s) if run_s > Span::MAX.secs() => {
                return Err(Rejection::Unreadable(format!("it ran over the limit of {}", Span::MAX)));
            }
            Some(run_s) => run_s,
        };
        // A requeue can stamp an attempt with the next one's eligible time.
        let arrival = start.map_or(arrival, |start| arrival.min(start));
        let id_is_cut = matches!(draft.job.id, JobId::Text(name) if self.out.names.get(name).ends_with('+'));
        // The low halves of two times are equal only 136 years apart.
        if !id_is_cut && !self.seen.insert((draft.job.id, arrival as u32, start.unwrap_or(run_s) as u32)) {
            return Err(Rejection::Skip(Skip::Duplicate));
        }
        let run = Span::from_secs(run_s);
        Ok(Job {
            submit: Time::from_secs(arrival),
            run,
            // Slurm lets a job overrun a little, and those seconds were really used.
            limit: draft.job.limit.max(run),
            recorded_wait_s: start.and_then(|start| (start - arrival).try_into().ok()),
            ..draft.job
        })
    }
}

/// The id of a row that is a job and not one of its steps.
fn id<'a>(row: &Row<'a>) -> Result<&'a str, Rejection> {
    let Some((column, id)) = row.first(&[Column::JobId, Column::JobIdRaw]) else {
        return Err(Rejection::Unreadable("it has no JobID".into()));
    };
    // A step's id may be cut before its dot; but steps leave these columns blank.
    let blank = || row.first(&[Column::Partition, Column::User, Column::Limit]).is_none();
    if id.len() > MAX_NAME_BYTES {
        Err(unreadable(column, id, "a job id"))
    } else if id.replace("...", "").contains('.') || id.ends_with('+') && blank() {
        Err(Rejection::Skip(Skip::Step))
    } else {
        Ok(id)
    }
}

fn limit(row: &Row) -> Result<Option<Span>, Rejection> {
    let Some((column, text)) = row.first(&[Column::Limit, Column::LimitRaw]) else { return Ok(None) };
    if values::is_unlimited(text) {
        return Ok(None);
    }
    let limit_s = values::seconds(text, 60).ok_or_else(|| unreadable(column, text, "a time limit"))?;
    Ok((1..=Span::MAX.secs()).contains(&limit_s).then(|| Span::from_secs(limit_s)))
}

/// What the job was given, or failing that what it asked for.
fn size(row: &Row, job: &mut Job) -> Result<(), Rejection> {
    let resources = |column| match row.first(&[column]) {
        None => Ok(values::Resources::default()),
        Some((_, text)) => {
            values::resources(text).ok_or_else(|| unreadable(column, text, "a list of resources"))
        }
    };
    let count = |columns: &[Column]| match row.first(columns) {
        None => Ok(0),
        Some((column, text)) => values::count(text).ok_or_else(|| unreadable(column, text, "a count")),
    };
    let first = |counts: [u32; 4]| counts.into_iter().find(|&count| count > 0).unwrap_or(0);
    let (given, asked) = (resources(Column::AllocTres)?, resources(Column::ReqTres)?);
    // The lists come first, since sacct rounds the count columns to K.
    let nodes = count(&[Column::Nodes, Column::AllocNodes])?;
    job.nodes = first([given.nodes, nodes, asked.nodes, count(&[Column::ReqNodes])?]);
    let cpus = count(&[Column::Cpus, Column::AllocCpus])?;
    job.cpus = first([given.cpus, cpus, asked.cpus, count(&[Column::ReqCpus])?]).max(job.nodes);
    job.widest_cpus = job.cpus;
    if job.cpus == 0 {
        return Err(Rejection::Skip(Skip::NoSize));
    }

    let memory_mib = match row.first(&[Column::ReqMem]) {
        _ if given.memory_mib > 0.0 => given.memory_mib,
        Some((column, text)) => values::requested_memory(text, job.nodes, job.cpus)
            .ok_or_else(|| unreadable(column, text, "an amount of memory"))?,
        None => asked.memory_mib,
    };
    let nodes = job.nodes.max(1);
    job.memory_mib = (memory_mib / f64::from(nodes)).ceil() as u32;
    let gpus = first([
        given.gpus.div_ceil(nodes),
        values::gres_gpus(row.text(Column::Gres)).div_ceil(nodes),
        asked.gpus.div_ceil(nodes),
        values::gres_gpus(row.text(Column::ReqGres)),
    ]);
    job.gpus = gpus.try_into().unwrap_or(u16::MAX);
    Ok(())
}
