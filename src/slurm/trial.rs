//! The commands with which `doctor --live` runs, watches and ends its own job.

use std::process::Stdio;

use tokio::process::Child;

use super::client::{Client, Error};
use super::nodes::State;

impl Client {
    /// Starts `srun` with its three streams piped. The terminal's Ctrl-C does not reach it.
    pub(crate) fn srun(&self, arguments: &[String]) -> Result<Child, Error> {
        let mut command = self.command("srun");
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.process_group(0).spawn().map_err(|source| Error::Spawn { program: "srun".into(), source })
    }

    /// The id of our own job of that name, in any state.
    pub(crate) async fn own_job_named(&self, name: &str) -> Result<Option<u32>, Error> {
        let arguments = ["-a", "-h", "--me", "--states=all", &format!("--name={name}"), "-o", "%A"];
        Ok(self.run("squeue", &arguments).await?.trim().parse().ok())
    }

    pub(crate) async fn cancel(&self, job: u32) -> Result<(), Error> {
        self.run("scancel", &[job.to_string()]).await.map(drop)
    }

    /// The jobs that hold the node, suspended and completing ones too.
    pub(crate) async fn job_ids_on(&self, node: &str) -> Result<Vec<u32>, Error> {
        let text = self.run("squeue", &["-a", "-h", &format!("--nodelist={node}"), "-o", "%A"]).await?;
        Ok(text.lines().filter_map(|line| line.trim().parse().ok()).collect())
    }

    /// The node's state, and its reason if it has one.
    pub(crate) async fn state_of(&self, node: &str) -> Result<(State, Option<String>), Error> {
        let text = self.run("scontrol", &["-a", "show", "node", node]).await?;
        let value = |key| text.lines().find_map(|line| line.trim_start().strip_prefix(key));
        let state = value("State=").and_then(|line| line.split(' ').next());
        let state = state.ok_or_else(|| Error::Output { program: "scontrol", line: text.clone() })?;
        // The reason ends with its author and time, in brackets.
        let reason = value("Reason=").map(|line| line.rsplit_once(" [").map_or(line, |(reason, _)| reason));
        Ok((State::new(state), reason.map(str::to_owned)))
    }
}
