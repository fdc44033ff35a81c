//! `ebbtide doctor`: every check of an installation, and the report.

mod host;
mod live;
mod slurm;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use crate::cli::{block_on, output};
use crate::gce;
use crate::policy::locate::{self, Redirect};
use crate::policy::{Loaded, Policy};

/// In the order of the report.
const CHECKS: [&str; 11] = [
    "policy",
    "slurm-conf",
    "hooks",
    "sync-timer",
    "service",
    "timeouts",
    "credentials",
    "permissions",
    "templates",
    "reservations",
    "quota",
];

/// Check the installation, and give a cure for each finding
///
/// It reads the policy, Slurm, the service and Compute Engine, and without --live changes nothing.
/// Exits with 1 if it finds an error. Warnings do not change the exit code.
#[derive(Args)]
#[command(after_help = "Examples:\n  sudo ebbtide doctor\n  sudo ebbtide doctor --live --pool h4d")]
pub struct Doctor {
    /// Also create, boot and delete one VM, after stating its price and asking
    #[arg(long)]
    live: bool,
    /// With --live: a VM of this pool [default: the cheapest]
    #[arg(long, requires = "live")]
    pool: Option<String>,
    /// With --live: do not ask
    #[arg(long, requires = "live")]
    yes: bool,
    /// With --live: state the price, and create nothing
    #[arg(long, requires = "live")]
    dry_run: bool,
    /// Print `ok`, `findings`, `skipped` and `live` as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    severity: &'static str,
    cause: String,
    cure: String,
}

#[derive(Default)]
struct Report {
    findings: Vec<Finding>,
    /// Checks that another's finding kept from running.
    skipped: Vec<&'static str>,
}

impl Report {
    fn error(&mut self, check: &'static str, cause: impl Into<String>, cure: impl Into<String>) {
        self.findings.push(Finding { check, severity: "error", cause: cause.into(), cure: cure.into() });
    }

    fn warn(&mut self, check: &'static str, cause: impl Into<String>, cure: impl Into<String>) {
        self.findings.push(Finding { check, severity: "warning", cause: cause.into(), cure: cure.into() });
    }

    fn add(&mut self, finding: gce::Finding) {
        let add = if finding.error { Report::error } else { Report::warn };
        add(self, finding.topic, finding.to_string(), finding.cure);
    }

    fn errors(&self) -> usize {
        self.findings.iter().filter(|finding| finding.severity == "error").count()
    }

    fn text(&self, checks: &[&str]) -> String {
        let mut text = String::new();
        for check in checks {
            let findings: Vec<_> = self.findings.iter().filter(|finding| finding.check == *check).collect();
            if findings.is_empty() {
                text +=
                    &format!("{:8} {check}\n", if self.skipped.contains(check) { "skipped" } else { "ok" });
            }
            for Finding { severity, cause, cure, .. } in findings {
                text += &format!("{severity:8} {check}: {cause}\n           to fix: {cure}\n");
            }
        }
        text
    }
}

impl Doctor {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let file = locate::find(flag);
        let Loaded { policy, warnings } = Policy::load(&file)?;
        let policy = Arc::new(policy);
        let trial = self.live.then(|| live::Trial::choose(&policy, self.pool.as_deref())).transpose()?;
        let mut report = Report::default();
        for warning in warnings {
            report.warn(
                "policy",
                format!("line {}: {}", warning.line.unwrap_or(1), warning.cause),
                warning.cure,
            );
        }
        block_on(async {
            let settings = slurm::check(&policy, Redirect::path_beside(&file).exists(), &mut report).await;
            host::check(&policy, &file, settings.as_ref(), &mut report).await;
            check_cloud(&policy, &mut report).await
        })?;
        if !self.json {
            output::text(&report.text(&CHECKS))?;
        }
        let mut tried = None;
        if let Some(trial) = trial {
            eprintln!("\n{}", trial.offer());
            if !self.dry_run && (self.yes || live::is_agreed()?) {
                tried = Some(block_on(trial.run(&mut report))?);
            }
        }
        let errors = report.errors();
        if self.json {
            let Report { findings, skipped } = &report;
            output::json(
                &json!({ "ok": errors == 0, "findings": findings, "skipped": skipped, "live": tried }),
            )?;
        } else {
            let warnings = output::count(report.findings.len() - errors, "warning");
            let live = report.text(if tried.is_some() { &[live::CHECK] } else { &[] });
            output::text(&format!("{live}\n{} and {warnings}.", output::count(errors, "error")))?;
        }
        Ok(ExitCode::from(u8::from(errors > 0)))
    }
}

async fn check_cloud(policy: &Arc<Policy>, report: &mut Report) -> anyhow::Result<()> {
    let client = gce::Client::impatient(policy.clone())?;
    match client.review_access().await {
        Ok(findings) => {
            findings.into_iter().chain(client.review().await).for_each(|finding| report.add(finding))
        }
        Err(finding) => {
            report.add(finding);
            report.skipped.extend(["permissions", "templates", "reservations", "quota"]);
        }
    }
    Ok(())
}
