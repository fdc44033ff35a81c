//! `ebbtide doctor`.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use serde_json::json;

use crate::cli::{BadInput, block_on, output, policy_in_force};
use crate::install::doctor::{self, CHECKS, Report, trial};
use crate::policy::{Loaded, Policy, locate};

/// Check the installation, and give a cure for each finding
///
/// It reads the policy, Slurm, the service and Compute Engine, and without --live changes nothing.
/// Exits with 1 if it finds an error, and with 2 if that is in the policy. Warnings do not change the exit code.
#[derive(Args)]
#[command(after_help = "Examples:\n  sudo ebbtide doctor\n  sudo ebbtide doctor --live --pool h4d")]
pub struct Doctor {
    /// Also run one job on a new VM, check its output and delete the VM, after stating the price and asking
    ///
    /// Until the service and Slurm are running, it only boots a VM, and says that no job has run.
    #[arg(long)]
    live: bool,
    /// With --live: a node of this pool [default: the cheapest]
    #[arg(long, requires = "live")]
    pool: Option<String>,
    /// With --live: do not ask
    #[arg(long, requires = "live")]
    yes: bool,
    /// With --live: state the price, and create nothing
    #[arg(long, requires = "live")]
    dry_run: bool,
    /// Print `ok`, `findings`, `skipped`, `hints` and `live` as JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let file = locate::find(flag);
        let loaded = Policy::load(&file);
        let fallback = loaded.as_ref().err().and_then(|_| policy_in_force(flag)).map(|last| {
            format!(
                "the service keeps version {}, its last good policy, until the file is corrected",
                last.policy.digest
            )
        });
        let Loaded { policy, warnings } = match loaded {
            Err(errors) if self.json => {
                return json(&Report::of_bad_policy(errors, fallback), None).map(|_| ExitCode::from(2));
            }
            loaded => {
                loaded.inspect_err(|_| fallback.iter().for_each(|text| eprintln!("ebbtide: {text}")))?
            }
        };
        let policy = Arc::new(policy);
        let choose = || {
            trial::choose_pool(&policy, self.pool.as_deref())
                .ok_or_else(|| BadInput::no_pool(self.pool.as_deref().unwrap_or_default()))
        };
        let pool = self.live.then(choose).transpose()?;
        let mut report = block_on(doctor::examine(&policy, &file, warnings))?;
        if !self.json {
            output::text(&report.text(&CHECKS))?;
        }
        let mut tried = None;
        if let Some(pool) = pool {
            let trial = block_on(async { Ok(trial::Trial::plan(&policy, pool).await) })?;
            eprintln!("\n{}", trial.offer());
            if !self.dry_run && (self.yes || is_agreed()?) {
                tried = Some(block_on(trial.run(&mut report))?);
            }
        }
        let errors = report.errors();
        if self.json {
            json(&report, tried)?;
        } else {
            let warnings = output::count(report.findings.len() - errors, "warning");
            let live = report.text(if tried.is_some() { &[trial::CHECK] } else { &[] });
            output::text(&format!("{live}\n{} and {warnings}.", output::count(errors, "error")))?;
        }
        Ok(ExitCode::from(u8::from(errors > 0)))
    }
}

fn json(report: &Report, tried: Option<trial::Tried>) -> anyhow::Result<ExitCode> {
    let Report { findings, skipped, hints } = report;
    output::json(
        &json!({ "ok": report.errors() == 0, "findings": findings, "skipped": skipped, "hints": hints, "live": tried }),
    )
}

fn is_agreed() -> anyhow::Result<bool> {
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().lock().take(100).read_line(&mut answer)?;
    if answer.is_empty() {
        return Err(
            BadInput("there was no answer, so nothing was created; in a script, give --yes".into()).into()
        );
    }
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
