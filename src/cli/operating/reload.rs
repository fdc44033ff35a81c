//! `ebbtide reload`.

use std::path::Path;
use std::process::ExitCode;

use clap::Args;

use crate::cli::{BadInput, load_policy, output, state_dir};
use crate::control::{self, Request};

/// Make the service read its policy again, as SIGHUP does, and hear whether it took it
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide reload")]
pub struct Reload {
    /// Only check the file
    #[arg(long)]
    dry_run: bool,
}

impl Reload {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        if self.dry_run {
            return output::text(&format!(
                "Would apply version {} of the policy.",
                load_policy(flag)?.policy.digest
            ));
        }
        match control::ask::<String>(&state_dir(flag), &Request::Reload) {
            Ok(version) => output::text(&format!("Version {version} of the policy is in force.")),
            Err(error) if load_policy(flag).is_err() => {
                Err(BadInput(format!("nothing has changed: {error:#}")).into())
            }
            Err(error) => Err(error),
        }
    }
}
