//! Commands about what was spent, and the history that tells.

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(super) enum Command {}

impl Command {
    pub fn run(self, _policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {}
    }
}
