//! `ebbtide stage`: staging by hand.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;

use crate::agent::stage::{self, Access, Options, Outcome, Progress};
use crate::agent::{Cause, Fault};
use crate::cli::{BadInput, output};
use crate::policy::agent::{DEFAULT_PARALLELISM, GOOGLE_STORAGE, MAX_PARALLELISM};
use crate::policy::stage::Source;
use crate::time::Span;

const REDRAW: Duration = Duration::from_millis(100);

/// Copy a Cloud Storage folder or a directory to local disk, checked and all at once
///
/// DIR becomes a link to a complete, read-only copy, which is kept in .DIR.ebbtide beside it. Run it again
/// to resume, or to fetch what has changed. STORAGE_EMULATOR_HOST names a stand-in for Cloud Storage.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  ebbtide stage gs://lab-data/meshes/ /mnt/localssd/meshes\n  ebbtide stage status"
)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub struct Stage {
    #[command(subcommand)]
    question: Option<crate::cli::query::Question>,
    #[command(flatten)]
    transfer: Transfer,
}

#[derive(Args)]
pub(super) struct Transfer {
    /// gs://BUCKET/FOLDER/, or a directory
    #[arg(required = true)]
    source: Option<String>,
    /// A new or empty directory, or one that was staged before
    #[arg(required = true)]
    dir: Option<PathBuf>,
    /// Transfers at one time
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PARALLELISM)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PARALLELISM)))]
    parallelism: u32,
    /// Read back what is already staged, and fetch again what is damaged
    #[arg(long, conflicts_with = "dry_run")]
    verify: bool,
    /// Send no credentials, for a public bucket
    #[arg(long)]
    anonymous: bool,
    /// How long Cloud Storage may keep failing
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    patience: Span,
    /// Say what would be fetched, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Stage {
    pub fn run(self, policy: Option<&std::path::Path>) -> anyhow::Result<ExitCode> {
        match self.question {
            Some(question) => question.run(policy),
            None => self.transfer.run(),
        }
    }
}

impl Transfer {
    pub(super) fn run(self) -> anyhow::Result<ExitCode> {
        let (source, dir) = (self.source.unwrap_or_default(), self.dir.unwrap_or_default());
        let source = if source.contains("://") || source.is_empty() {
            source.clone()
        } else {
            std::path::absolute(&source)?.to_string_lossy().into_owned()
        };
        let source: Source =
            source.parse().map_err(|cure| BadInput(format!("cannot stage {source:?}: {cure}")))?;
        let emulator = storage_emulator();
        let options = Options {
            parallelism: self.parallelism,
            access: if self.anonymous || emulator.is_some() { Access::Anonymous } else { Access::Default },
            endpoint: emulator.unwrap_or(GOOGLE_STORAGE.into()),
            patience: self.patience.to_std(),
            verify: self.verify,
            delay: Duration::ZERO,
            deadline: None,
        };
        let started = Instant::now();
        let result = if self.dry_run {
            stage::preview(&source, &dir, &options)
        } else {
            with_bar(|progress| stage::stage(&source, &dir, &options, progress))
        };
        if self.json {
            let mut shown =
                result.as_ref().map_or_else(|fault| json!({"failure": fault}), |outcome| json!(outcome));
            (shown["dry_run"], shown["elapsed_s"]) =
                (json!(self.dry_run), json!(started.elapsed().as_secs_f64()));
            output::json(&shown)?;
        } else if let Ok(outcome) = &result {
            output::text(&format!("{}: {}", dir.display(), describe(outcome, self.dry_run)))?;
        }
        result.map(|_| ExitCode::SUCCESS).map_err(blame)
    }
}

/// Google's clients take the variable with or without a scheme.
pub(super) fn storage_emulator() -> Option<String> {
    let host = std::env::var("STORAGE_EMULATOR_HOST").ok().filter(|host| !host.is_empty())?;
    Some(if host.contains("://") { host } else { format!("http://{host}") })
}

pub(super) fn blame(fault: Fault) -> anyhow::Error {
    if fault.cause == Cause::Config { BadInput(fault.message).into() } else { fault.into() }
}

pub(super) fn describe(outcome: &Outcome, dry_run: bool) -> String {
    let amount =
        |files: u64, bytes| format!("{} ({})", output::count(files as usize, "file"), HumanBytes(bytes));
    let fetched = amount(outcome.fetched_files, outcome.fetched_bytes);
    let change = match (outcome.changed, dry_run, outcome.damaged_files) {
        (false, ..) => "up to date".to_owned(),
        (true, true, _) => format!("would fetch {fetched}"),
        (true, false, 0) => format!("fetched {fetched}"),
        (true, false, damaged) => format!("found {damaged} damaged, fetched {fetched}"),
    };
    format!("version {}, {}; {change}", outcome.version, amount(outcome.files, outcome.bytes))
}

/// The bar draws itself only if standard error is a terminal.
fn with_bar<T>(work: impl FnOnce(&Progress) -> T) -> T {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} eta {eta}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    let progress = &Progress::default();
    std::thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                let (done, total) = progress.done_and_total();
                bar.set_position(done);
                if bar.length() != Some(total) {
                    bar.set_length(total);
                    // What was already in place says nothing about the speed.
                    bar.reset_eta();
                }
            }
            bar.finish_and_clear();
        });
        work(progress)
    })
}
