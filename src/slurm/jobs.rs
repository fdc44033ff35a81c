//! Reading jobs. Free text, such as a name, is never asked for beside other fields.

use super::client::{Client, Error};
use crate::time::{Span, Time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobRow {
    pub id: u32,
    /// Such as `CONFIGURING`.
    pub state: String,
    pub partition: String,
    /// A hostlist; empty while the job is pending.
    pub nodes: String,
    pub limit: Option<Span>,
    pub requeueable: bool,
    pub batch: bool,
    /// Slurm's reason for a pending job.
    pub reason: String,
    /// For a component of a heterogeneous job, the id of the whole.
    pub(crate) leader: Option<u32>,
    /// When it started, or was given the nodes that it waits for.
    pub(crate) start: Option<Time>,
    pub(crate) was_requeued: bool,
}

/// Slurm gives a job without a limit a year, which a change of clocks may shorten.
pub(super) const UNLIMITED: Span = Span::from_hours(364 * 24);
const FORMAT: &str = "JobID:@,HetJobID:@,RestartCnt:@,StartTime:|,State:|,Partition:|,NodeList:|,TimeLimit:|,Requeue:|,BatchFlag:|,Reason:";

/// How the reasons begin for which a job pends whatever nodes there are.
const HELD_BACK: [&str; 10] = [
    "JobHeld",
    "Dependency",
    "PartitionConfig",
    "PartitionCpuLimit",
    "PartitionTimeLimit",
    "PartitionDown",
    "PartitionInactive",
    "Invalid",
    "QOS",
    "Assoc",
];

impl JobRow {
    /// It has its nodes, and waits for some of them to boot.
    pub fn is_configuring(&self) -> bool {
        self.state == "CONFIGURING"
    }

    /// It has started, and Slurm does not say yet how it has ended.
    pub(crate) fn is_on_nodes(&self) -> bool {
        ["RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "COMPLETING"].contains(&self.state.as_str())
    }

    pub fn is_held_back(&self) -> bool {
        self.state == "PENDING" && holds_back(&self.reason)
    }
}

pub(super) fn holds_back(reason: &str) -> bool {
    HELD_BACK.iter().any(|start| reason.starts_with(start))
}

/// The hostlists that a job names without holding them. Either may be empty.
pub struct Naming {
    pub job: u32,
    /// From `--nodelist`.
    pub required: String,
    /// Its last allocation, which Slurm keeps if it was requeued while its prolog ran.
    pub former: String,
}

impl Client {
    async fn jobs(&self, selection: &str) -> Result<Vec<JobRow>, Error> {
        Ok(parse(&self.run("squeue", &["-a", "-h", selection, "-O", FORMAT]).await?))
    }

    /// Jobs that have nodes and wait for them to boot.
    pub async fn configuring_jobs(&self) -> Result<Vec<JobRow>, Error> {
        self.jobs("--states=CONFIGURING").await
    }

    pub async fn pending_jobs(&self) -> Result<Vec<JobRow>, Error> {
        Ok(self.queue().await?.into_iter().filter(|job| job.state == "PENDING").collect())
    }

    /// Every job that has not ended. No state is named, since releases differ in the ones that they know.
    pub(crate) async fn queue(&self) -> Result<Vec<JobRow>, Error> {
        Ok(parse(&self.run("squeue", &["-a", "-h", "-O", FORMAT]).await?))
    }

    /// Jobs that wait for their nodes to boot, run, or are suspended.
    pub(super) async fn jobs_with_nodes(&self) -> Result<Vec<JobRow>, Error> {
        self.jobs("--states=CONFIGURING,RUNNING,SUSPENDED,STOPPED").await
    }

    /// Each has its whole allocation, where `squeue` gives only the nodes that it has yet to leave.
    pub(super) async fn completing_jobs(&self) -> Result<Vec<JobRow>, Error> {
        let mut jobs = self.jobs("--states=COMPLETING").await?;
        for job in &mut jobs {
            // It may have gone meanwhile.
            let shown =
                self.run("scontrol", &["-d", "show", "job", &job.id.to_string()]).await.unwrap_or_default();
            let had =
                shown.lines().filter_map(|line| line.trim_start().strip_prefix("Nodes=")?.split(' ').next());
            job.nodes =
                had.chain([job.nodes.as_str()]).filter(|list| !list.is_empty()).collect::<Vec<_>>().join(",");
        }
        Ok(jobs)
    }

    pub(super) async fn named_nodes(&self) -> Result<Vec<Naming>, Error> {
        let text = self.run("squeue", &["-a", "-h", "-O", "JobID:|,State:|,NodeList:|,ReqNodes:"]).await?;
        let row = |line: &str| {
            let [id, state, last, required] = line.trim().splitn(4, '|').collect::<Vec<_>>()[..] else {
                return None;
            };
            let former = if state == "PENDING" { last } else { "" };
            Some(Naming { job: id.parse().ok()?, required: required.to_owned(), former: former.to_owned() })
        };
        Ok(text.lines().filter_map(row).collect())
    }

    pub(super) async fn jobs_on(&self, hostlist: &str) -> Result<Vec<JobRow>, Error> {
        self.jobs(&format!("--nodelist={hostlist}")).await
    }

    /// `id` may name an array task, as `7_3`. `None` if Slurm does not know the job, or has forgotten it.
    ///
    /// For a whole array, it is a task that waits for its nodes if there is one.
    pub async fn job(&self, id: &str) -> Result<Option<JobRow>, Error> {
        match self.run("squeue", &["-a", "-h", "--states=all", &format!("--jobs={id}"), "-O", FORMAT]).await {
            Ok(text) => Ok(parse(&text)
                .into_iter()
                .min_by_key(|job| (job.state != "CONFIGURING", job.id.to_string() != id))),
            Err(Error::Failed { message, .. }) if message.contains("Invalid job id") => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Those of these jobs that Slurm still has in its queue.
    pub async fn jobs_among(&self, ids: &[u32]) -> Result<Vec<JobRow>, Error> {
        self.jobs(&selection_of(ids)).await
    }

    /// The same, with those that have ended and are not forgotten yet.
    pub async fn recent_jobs_among(&self, ids: &[u32]) -> Result<Vec<JobRow>, Error> {
        Ok(parse(&self.run("squeue", &["-a", "-h", "--states=all", &selection_of(ids), "-O", FORMAT]).await?))
    }

    /// Whether the job's first node says that it does not run the job's script. `None` if it gives no answer.
    pub(crate) async fn lacks_script(&self, id: u32) -> Result<Option<bool>, Error> {
        // sstat exits with 0 whatever it finds, and complains only when it could not ask.
        let output = self.output("sstat", &["-n", "-P", "-o", "JobID", "-j", &format!("{id}.batch")]).await?;
        Ok(output.stderr.is_empty().then_some(output.stdout.is_empty()))
    }

    /// Which of these jobs have someone else's text in a comment `field`.
    pub(super) async fn commented(&self, jobs: &[u32], field: &str) -> Result<Vec<u32>, Error> {
        let marker = format!("|{}|", uuid::Uuid::new_v4().simple());
        let list = jobs.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let args = ["-a", "-h", &format!("--jobs={list}"), "-O", &format!("JobID:|,{field}:{marker}")];
        let text = self.run("squeue", &args).await?;
        let own = |row: &str| {
            let (id, comment) = row.trim_start().split_once('|')?;
            let free =
                comment.is_empty() || comment == "(null)" || comment.starts_with(super::MESSAGE_PREFIX);
            id.parse().ok().filter(|_| !free)
        };
        Ok(text.split(&marker).filter_map(own).collect())
    }
}

/// One unknown id is an error and several are not, so the first is given twice.
fn selection_of(ids: &[u32]) -> String {
    format!("--jobs={}", ids.iter().chain(ids.first()).map(u32::to_string).collect::<Vec<_>>().join(","))
}

fn parse(text: &str) -> Vec<JobRow> {
    let row = |line: &str| {
        let [id, state, partition, nodes, limit, requeue, batch, reason] =
            line.splitn(8, '|').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let mut numbers = id.split('@').map(|number| number.parse::<u32>().ok());
        let id = numbers.next()??;
        let [leader, restarts, start] = std::array::from_fn(|_| numbers.next().flatten());
        // From 25.11, a job that was submitted with `--requeue=expedite` pends under another name.
        let state = if state == "EXPEDITING" { "PENDING" } else { state };
        Some(JobRow {
            id,
            leader: leader.filter(|leader| *leader != 0),
            start: start.filter(|_| state != "PENDING").map(|secs| Time::from_secs(secs.into())),
            was_requeued: restarts > Some(0),
            state: state.to_owned(),
            partition: partition.to_owned(),
            // A requeued component of a heterogeneous job may still show the nodes that it has lost.
            nodes: if state == "PENDING" { "" } else { nodes }.to_owned(),
            limit: parse_duration(limit).filter(|limit| *limit < UNLIMITED),
            requeueable: is_requeueable(requeue, batch),
            batch: batch != "0",
            reason: if reason == "None" { String::new() } else { reason.trim().to_owned() },
        })
    };
    text.lines().filter_map(row).collect()
}

/// Slurm requeues only batch jobs, and only those that allow it.
pub(super) fn is_requeueable(requeue: &str, batch: &str) -> bool {
    requeue == "1" && batch != "0"
}

/// `[D-][HH:]MM:SS`; `None` for `UNLIMITED` and its kin.
pub(super) fn parse_duration(text: &str) -> Option<Span> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let seconds = clock
        .split(':')
        .take(3)
        .try_fold(0, |sum, part| Some(sum * 60 + i64::from(part.parse::<u32>().ok()?)))?;
    Some(Span::from_secs(i64::from(days.parse::<u32>().ok()?) * 86_400 + seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_slurm_jobs() {
        let rows = ["7|CONFIGURING|main|n[1-2]|1-02:03:04|1|1|None\n", "8|PENDING|main||5:00|1|0|a|b\n"];
        crate::fuzz::run_on_text("slurm-jobs", &rows, |text| !parse(text).is_empty());
    }

    #[test]
    fn limits_and_requeueing_are_read() {
        let jobs =
            parse("7|CONFIGURING|main|n[1-2]|1-02:03:04|1|1|None\n8|PENDING|main||UNLIMITED|1|0|a|b\n");
        assert_eq!((jobs[0].limit, jobs[0].requeueable), (Some(Span::from_secs(93_784)), true));
        assert_eq!((jobs[1].limit, jobs[1].requeueable, jobs[1].reason.as_str()), (None, false, "a|b"));
        assert_eq!(parse_duration("5:00"), Some(Span::from_mins(5)));
    }

    #[test]
    fn a_component_names_its_leader() {
        let jobs = parse("8@7|RUNNING|main|n1|5:00|1|1|None\n9@N/A|RUNNING|main|n2|5:00|1|1|None\n");
        assert_eq!(
            jobs.iter().map(|job| (job.id, job.leader)).collect::<Vec<_>>(),
            [(8, Some(7)), (9, None)]
        );
    }

    #[test]
    fn a_pending_job_holds_no_node() {
        assert_eq!(parse("8@7|PENDING|main|n1|5:00|1|1|Resources\n")[0].nodes, "");
    }

    #[test]
    fn an_expedited_job_is_pending() {
        assert_eq!(parse("7|EXPEDITING|main||5:00|1|1|None\n")[0].state, "PENDING");
    }
}
