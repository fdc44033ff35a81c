//! Reading who ran what, where and when. Slurm shows a job that has ended for `MinJobAge`, so no slurmdbd is needed.

use super::client::{Client, Error, one_line};
use crate::time::{Span, Time};

const FIELDS: [&str; 10] = [
    "JobID",
    "State",
    "SubmitTime",
    "StartTime",
    "EndTime",
    "NumCPUs",
    "NodeList",
    "UserName",
    "Account",
    "Name",
];
const MAX_TEXT: usize = 200;
/// Slurm gives a job without a limit a year.
const UNLIMITED: Span = Span::from_hours(364 * 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    /// Not begun, or requeued.
    Waiting,
    /// With the end of its time limit.
    Running(Option<Time>),
    /// Slurm does not say yet whether it has ended or is requeued, and lists only some of its nodes.
    Completing,
    Ended {
        at: Time,
        /// By a node's failure or a preemption.
        lost: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunRow {
    pub job: u32,
    pub state: RunState,
    /// A requeue resets it.
    pub submitted: Time,
    pub start: Time,
    pub cpus: u32,
    /// A hostlist.
    pub nodes: String,
    pub user: String,
    pub account: String,
    pub name: String,
}

impl Client {
    /// Every job that Slurm knows.
    pub async fn runs(&self) -> Result<Vec<RunRow>, Error> {
        // A name may hold any character, so fields end in something that no user can know.
        let marker = format!("|{}", &uuid::Uuid::new_v4().simple().to_string()[..12]);
        let format = FIELDS.map(|field| format!("{field}:{marker}")).join(",");
        Ok(parse(&self.run("squeue", &["-a", "-h", "--states=all", "-O", &format]).await?, &marker))
    }
}

fn parse(text: &str, marker: &str) -> Vec<RunRow> {
    let time = |text: &str| text.parse().ok().map(Time::from_secs);
    let words = |text: &str| if text == "(null)" { String::new() } else { one_line(text, MAX_TEXT) };
    let row = |&[job, state, submitted, start, end, cpus, nodes, user, account, name]: &[&str; 10]| {
        let (start, end) = (time(start), time(end));
        let state = match (state, start, end) {
            ("COMPLETING", ..) => RunState::Completing,
            ("PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_HOLD" | "SPECIAL_EXIT", ..) | (_, None, _) => {
                RunState::Waiting
            }
            ("RUNNING" | "SUSPENDED" | "STOPPED" | "SIGNALING" | "RESIZING", Some(start), _)
            | (_, Some(start), None) => RunState::Running(end.filter(|end| *end - start < UNLIMITED)),
            (_, _, Some(at)) => RunState::Ended { at, lost: matches!(state, "NODE_FAIL" | "PREEMPTED") },
        };
        Some(RunRow {
            job: job.trim().parse().ok()?,
            state,
            submitted: time(submitted)?,
            start: start.unwrap_or_default(),
            cpus: cpus.parse().unwrap_or(1),
            nodes: nodes.to_owned(),
            user: words(user),
            account: words(account),
            name: words(name),
        })
    };
    text.split(marker).collect::<Vec<_>>().as_chunks().0.iter().filter_map(row).collect()
}
