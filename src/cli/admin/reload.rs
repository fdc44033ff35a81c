//! `ebbtide reload`.

use std::path::Path;
use std::process::ExitCode;

use clap::Args;

use crate::cli::{BadInput, output, state_dir};
use crate::control::{self, Request};
use crate::policy::{Policy, locate};

/// Make the service read its policy again, as SIGHUP does, and hear whether it took it
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide reload")]
pub struct Reload {
    /// Say whether the service would take the file, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Reload {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let file = Policy::load(&locate::find(flag));
        if self.dry_run {
            let version = file?.policy.digest;
            return match control::ask::<String>(&state_dir(flag), &Request::CheckReload) {
                Err(error) if !error.is::<control::NotRunning>() => Err(error),
                _ => output::text(&format!("Would apply version {version} of the policy.")),
            };
        }
        match control::ask::<String>(&state_dir(flag), &Request::Reload) {
            Ok(version) => output::text(&format!("Version {version} of the policy is in force.")),
            Err(error) if file.is_err() => Err(BadInput(format!("nothing has changed: {error:#}")).into()),
            Err(error) => Err(error),
        }
    }
}
