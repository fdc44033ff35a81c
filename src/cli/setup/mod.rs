//! Commands for setting up.

mod check;
mod doctor;
mod import;
mod init;
mod manual;
mod slurm_conf;
mod template;

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Init(init::Init),
    Import(import::Import),
    Check(check::Check),
    SlurmConf(slurm_conf::SlurmConf),
    Doctor(doctor::Doctor),
    #[command(hide = true)]
    Manual(manual::Manual),
}

impl Command {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {
            Command::Init(command) => command.run(policy),
            Command::Import(command) => command.run(),
            Command::Check(command) => command.run(policy),
            Command::SlurmConf(command) => command.run(policy),
            Command::Doctor(command) => command.run(policy),
            Command::Manual(command) => command.run(),
        }
    }
}
