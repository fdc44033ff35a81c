//! Commands for planning. They need no Slurm and no credentials.

mod faults;
mod simulate;

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Simulate(simulate::Simulate),
    Faults(faults::Faults),
}

impl Command {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {
            Command::Simulate(command) => command.run(policy),
            Command::Faults(command) => command.run(),
        }
    }
}
