//! `ebbtide serve`.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;

use clap::Args;

use crate::policy::locate;
use crate::service;

/// Run the service, which creates and deletes the VMs
///
/// SIGHUP reloads the policy. SIGTERM stops the service, and leaves VMs and jobs as they are.
/// If it refuses the policy file, it runs on the last policy that it accepted, and says so.
/// The log goes to standard error: text on a terminal, and otherwise one JSON object a line.
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide serve --policy /etc/ebbtide/ebbtide.toml")]
pub struct Serve {
    /// Change nothing, and note what would have been done beside what happens; `ebbtide shadow` compares them
    #[arg(long)]
    shadow: bool,
}

impl Serve {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let path = std::path::absolute(locate::find(flag))?;
        let logger =
            tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        if io::stderr().is_terminal() {
            logger.init()
        } else {
            logger.json().flatten_event(true).init()
        }
        service::serve(&path, self.shadow)?;
        Ok(ExitCode::SUCCESS)
    }
}
