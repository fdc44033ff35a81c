//! The commands that change the running service. Only root and Slurm's user may use them.

use std::path::Path;
use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::{BadInput, load_policy, output, state_dir};
use crate::service::control::{self, Request};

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

/// Operate a pool's boot breaker, which stops creation after VMs that never register
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide breaker reset h4d")]
pub struct Breaker {
    #[command(subcommand)]
    command: BreakerCommand,
}

#[derive(Subcommand)]
enum BreakerCommand {
    /// Close it, and forget the failures so far. Nodes that a health alarm has spared are replaced
    #[command(after_help = "Example:\n  ebbtide breaker reset h4d")]
    Reset {
        pool: String,
        /// Say what would happen, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

impl Breaker {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let BreakerCommand::Reset { pool, dry_run } = self.command;
        if load_policy(flag).is_ok_and(|loaded| loaded.policy.pool(&pool).is_none()) {
            return Err(
                BadInput(format!("there is no pool {pool:?}; `ebbtide status` lists the pools")).into()
            );
        }
        let was_open: bool =
            control::ask(&state_dir(flag), &Request::ResetBreaker { pool: pool.clone(), dry_run })?;
        output::text(&match (was_open, dry_run) {
            (true, true) => format!("Would close the breaker of pool {pool}."),
            (true, false) => format!("The breaker of pool {pool} is closed."),
            (false, _) => format!("The breaker of pool {pool} was not open."),
        })
    }
}
