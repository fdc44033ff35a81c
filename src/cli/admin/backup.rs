//! `ebbtide backup`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;

use crate::cli::{BadInput, output, state_dir};

/// Copy the history database to a new file, also while the service runs
///
/// To restore it, stop the service, remove journal.db* from the state directory, and put the copy there as
/// journal.db, owned by the service's user.
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide backup /backup/ebbtide-$(date +%F).db")]
pub struct Backup {
    file: PathBuf,
    /// Say what would happen, and write nothing
    #[arg(long)]
    dry_run: bool,
}

impl Backup {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let (file, dir) = (self.file.display(), state_dir(flag));
        if self.file.symlink_metadata().is_ok() {
            return Err(BadInput(format!("{file} exists, and is not overwritten; name a new file")).into());
        }
        if !crate::store::directory_of(&self.file).is_dir() {
            return Err(BadInput(format!("the directory of {file} does not exist; create it first")).into());
        }
        let journal = crate::cli::history::open_journal(&dir)?;
        if self.dry_run {
            return output::text(&format!("Would copy the journal in {} to {file}.", dir.display()));
        }
        journal.copy_to(&self.file).with_context(|| format!("cannot copy the journal to {file}"))?;
        output::text(&format!("Copied the journal in {} to {file}.", dir.display()))
    }
}
