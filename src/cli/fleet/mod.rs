//! Commands about the fleet as a whole.

mod nodes;
mod shadow;
mod teardown;

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Nodes(nodes::Nodes),
    Shadow(shadow::Shadow),
    Teardown(teardown::Teardown),
}

impl Command {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {
            Command::Nodes(command) => command.run(policy),
            Command::Shadow(command) => command.run(policy),
            Command::Teardown(command) => command.run(policy),
        }
    }
}
