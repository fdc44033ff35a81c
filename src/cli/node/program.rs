//! `ebbtide-agent`: the node's commands as a program of their own.
//!
//! Nodes run it as root, so it calls nothing of the service, the simulator or the emulator, and the linker
//! leaves those out. `tests/agent/program.rs` checks that it does.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use super::agent::{Action, Place};
use super::stage::Transfer;
use crate::cli::exit_code;

/// ebbtide on a node: prepare Local SSD, stage datasets, check health, time the boot and pass on notices
///
/// It is configured by the VM's metadata, not by a policy file. docs/nodes.md shows how to install it.
#[derive(Parser)]
#[command(name = "ebbtide-agent", version, after_help = "Example:\n  ebbtide-agent status")]
pub(in crate::cli) struct AgentArguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    place: Place,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Agent(Action),
    /// Copy a Cloud Storage folder or a directory to local disk by hand, as `ebbtide stage` does
    #[command(after_help = "Example:\n  ebbtide-agent stage gs://lab-data/meshes/ /mnt/localssd/meshes")]
    Stage(Transfer),
}

pub fn main() -> ExitCode {
    // The start-up script links `ebbtide` to this program, for site scripts that say `ebbtide agent mark`.
    let words = std::env::args_os().enumerate().filter(|(index, word)| *index != 1 || word != "agent");
    let AgentArguments { command, place } = AgentArguments::parse_from(words.map(|(_, word)| word));
    let result = match command {
        Command::Agent(action) => action.run(place),
        Command::Stage(transfer) => transfer.run(),
    };
    exit_code("ebbtide-agent", result)
}
