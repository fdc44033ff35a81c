//! Jobs that are running: who owns them, when their limits end, and how to warn, signal and requeue them.

use super::REASON_PREFIX;
use super::client::{Client, Error, one_line};
use super::jobs::parse_limit;
use crate::time::Time;

const FORMAT: &str = "JobID:|,NodeList:|,StartTime:|,TimeLimit:|,Requeue:|,BatchFlag:|,UserName:|,Account:";
const MAX_WARNING: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunningJob {
    pub id: u32,
    /// A hostlist.
    pub nodes: String,
    pub started_at: Time,
    pub limit_ends: Option<Time>,
    pub requeueable: bool,
    pub user: String,
    pub account: Option<String>,
}

impl Client {
    pub async fn running_jobs(&self) -> Result<Vec<RunningJob>, Error> {
        let args = ["-a", "-h", "--states=RUNNING,SUSPENDED,STOPPED", "-O", FORMAT];
        Ok(self.run("squeue", &args).await?.lines().filter_map(parse).collect())
    }

    /// Writes to the job's comment, and to its output or terminal.
    pub async fn warn_job(&self, id: u32, text: &str) -> Result<(), Error> {
        let message = format!("{REASON_PREFIX}{}", one_line(text, MAX_WARNING));
        let shown = self.run("scontrol", &["notify", &id.to_string(), &message]).await;
        self.annotate(&[id], text).await.and(shown.map(drop))
    }

    /// Reaches the batch script, its children and every step.
    pub async fn signal_job(&self, id: u32, signal: &str) -> Result<(), Error> {
        self.run("scancel", &[&format!("--signal={signal}"), "--full", &id.to_string()]).await.map(drop)
    }

    /// Also works on a batch job that has just ended.
    pub async fn requeue_job(&self, id: u32) -> Result<(), Error> {
        self.run("scontrol", &["requeue", &id.to_string()]).await.map(drop)
    }
}

fn parse(line: &str) -> Option<RunningJob> {
    let [id, nodes, start, limit, requeue, batch, user, account] =
        line.splitn(8, '|').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let started_at = Time::from_secs(start.parse::<u32>().ok()?.into());
    Some(RunningJob {
        id: id.parse().ok()?,
        nodes: nodes.to_owned(),
        started_at,
        limit_ends: parse_limit(limit).map(|limit| started_at + limit),
        requeueable: requeue == "1" && batch != "0",
        user: user.to_owned(),
        account: Some(account.trim().to_owned()).filter(|name| !name.is_empty() && name != "(null)"),
    })
}
