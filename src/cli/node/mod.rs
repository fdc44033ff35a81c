//! Commands that run on a node.

mod agent;
pub(super) mod program;
mod stage;

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Agent(agent::Agent),
    Stage(stage::Stage),
}

impl Command {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {
            Command::Agent(command) => command.run(),
            Command::Stage(command) => command.run(policy),
        }
    }
}
