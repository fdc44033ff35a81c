//! Commands for setting up.

mod check;
mod slurm_conf;

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Check(check::Check),
    SlurmConf(slurm_conf::SlurmConf),
}

impl Command {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {
            Command::Check(command) => command.run(policy),
            Command::SlurmConf(command) => command.run(policy),
        }
    }
}
