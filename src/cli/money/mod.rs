//! Commands about what was spent, and the history that tells.

mod backup;
mod budget;
mod cost;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;

use crate::store::journal::Journal;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Cost(cost::Cost),
    Budget(budget::Budget),
    Backup(backup::Backup),
}

impl Command {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        match self {
            Command::Cost(command) => command.run(policy),
            Command::Budget(command) => command.run(policy),
            Command::Backup(command) => command.run(policy),
        }
    }
}

pub(super) fn open_journal(state_dir: &Path) -> anyhow::Result<Journal> {
    Journal::open_read_only(state_dir).with_context(|| {
        format!("cannot read the journal in {}; start the service, or try sudo", state_dir.display())
    })
}

/// Has the service read Slurm's jobs, so that one that has just ended counts. Returns whether it runs.
fn catch_up(state_dir: &Path) -> bool {
    use crate::service::control::{Request, ask};
    use crate::time::{Span, Time};
    let asked_at = Time::now();
    let request = Request::Money(crate::service::money::Request::JobsRead(asked_at));
    loop {
        match ask::<bool>(state_dir, &request) {
            Ok(false) if Time::now() < asked_at + Span::from_secs(10) => {
                std::thread::sleep(std::time::Duration::from_millis(20))
            }
            answer => return answer.is_ok(),
        }
    }
}
