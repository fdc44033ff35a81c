//! One reading of Slurm: its nodes, and the jobs that they hold.
//!
//! Node states alone are no proof that a node is free: `sinfo` omits a node that is in no partition, and calls one
//! with a suspended job idle.

use super::client::{Client, Error};
use super::jobs::Naming;
use super::nodes::add_unlisted;
use super::{JobRow, NodeDetail, NodeRow};
use crate::time::Time;

pub struct Survey {
    pub as_of: Time,
    pub rows: Vec<NodeRow>,
    /// Those that wait for their nodes to boot, run, or are suspended.
    pub jobs: Vec<JobRow>,
    pub details: Vec<NodeDetail>,
    /// Every node is in `rows` and in `details`. Otherwise a node that `rows` omits may exist and be busy.
    pub complete: bool,
    /// Only for a census.
    pub named: Vec<Naming>,
}

impl Client {
    pub(crate) async fn survey(&self) -> Result<Survey, Error> {
        let as_of = Time::now();
        let mut survey = self.survey_with(as_of, self.all_node_details().await?).await?;
        add_unlisted(&mut survey.rows, &survey.details);
        Ok(Survey { complete: true, ..survey })
    }

    /// Also has the completing jobs, with all the nodes that they had. Slurm 22.05 never finishes completing a job
    /// if the CPUs of one of those change, even one that the job has left.
    pub(crate) async fn survey_for_census(&self) -> Result<Survey, Error> {
        let mut survey = self.survey().await?;
        survey.jobs.extend(self.completing_jobs().await?);
        Ok(Survey { named: self.named_nodes().await?, ..survey })
    }

    /// Far cheaper on a large cluster. It has details of the `named` nodes alone.
    pub(crate) async fn quick_survey(&self, named: &[String]) -> Result<Survey, Error> {
        let as_of = Time::now();
        self.survey_with(as_of, self.node_details(named).await?).await
    }

    async fn survey_with(&self, as_of: Time, details: Vec<NodeDetail>) -> Result<Survey, Error> {
        let rows = self.listed_nodes().await?;
        // The jobs come last, so that one which is suspended or resumed meanwhile is still seen.
        let jobs = self.jobs_with_nodes().await?;
        Ok(Survey { as_of, rows, jobs, details, complete: false, named: Vec::new() })
    }
}
