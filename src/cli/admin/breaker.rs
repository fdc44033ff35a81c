//! `ebbtide breaker`.

use std::path::Path;
use std::process::ExitCode;

use clap::{Args, Subcommand};

use crate::cli::{BadInput, load_policy, output, policy_in_force, state_dir};
use crate::control::{self, Request};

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
        let known = policy_in_force(flag).or_else(|| load_policy(flag).ok());
        if known.is_some_and(|loaded| loaded.policy.pool(&pool).is_none()) {
            return Err(BadInput::no_pool(&pool).into());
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
