//! `hold`, `release`, `pause` and `unpause`.

use std::path::Path;
use std::process::ExitCode;

use clap::Args;

use super::{apply, left_out};
use crate::cli::{BadInput, output};
use crate::control::upkeep::Change;
use crate::slurm::hostlist;
use crate::time::{Span, Time};

const MAX_HOLD: Span = Span::from_hours(90 * 24);

/// Keep nodes as they are for a time: no power-down, replacement, repair or early maintenance
///
/// A held node that is up still takes jobs; drain it in Slurm to stop that. One that is off stays off.
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide hold hpc-h4d-3 --for 4h")]
pub struct Hold {
    /// A node or a hostlist
    nodes: String,
    /// For how long, up to 90d
    #[arg(long = "for", value_name = "DURATION", default_value = "4h")]
    length: Span,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Hold {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        if self.length <= Span::ZERO || self.length > MAX_HOLD {
            return Err(BadInput(format!("a hold cannot last {}; give 1s to {MAX_HOLD}", self.length)).into());
        }
        let until = Time::now() + self.length;
        let changed = apply(flag, Change::Hold { nodes: self.nodes, until: Some(until) }, self.dry_run)?;
        let verb = if self.dry_run { "Would hold" } else { "Holding" };
        output::text(&format!(
            "{verb} {} until {}.",
            hostlist::compress(&changed.nodes),
            output::future(until)
        ))
    }
}

/// End a hold
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide release hpc-h4d-3")]
pub struct Release {
    /// A node or a hostlist
    nodes: String,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Release {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let changed = apply(flag, Change::Hold { nodes: self.nodes, until: None }, self.dry_run)?;
        let verb = if self.dry_run { "Would release" } else { "Released" };
        let nodes =
            if changed.nodes.is_empty() { "no node".into() } else { hostlist::compress(&changed.nodes) };
        output::text(&format!("{verb} {nodes}.{}", left_out(&changed)))
    }
}

/// Stop all changes in the cloud. Running jobs carry on, and those that need a VM wait
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide pause")]
pub struct Pause {
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Pause {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        output::text(match (apply(flag, Change::Pause(true), self.dry_run)?.already, self.dry_run) {
            (true, _) => "It is paused already.",
            (false, true) => "Would stop all changes in the cloud.",
            (false, false) => {
                "Paused. Requests under way still finish, and idle VMs are billed until `ebbtide unpause`."
            }
        })
    }
}

/// Allow changes in the cloud again
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide unpause")]
pub struct Unpause {
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Unpause {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        output::text(match (apply(flag, Change::Pause(false), self.dry_run)?.already, self.dry_run) {
            (true, _) => "It is not paused.",
            (false, true) => "Would allow changes in the cloud again.",
            (false, false) => "Changes in the cloud are allowed again.",
        })
    }
}
