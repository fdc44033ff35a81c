//! `ebbtide check`.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use serde_json::json;

use crate::cli::{block_on, output};
use crate::policy::locate::{self, Redirect};
use crate::policy::{Diagnostic, Loaded, Policy, PolicyError};
use crate::provider::gce;

/// Check the policy, with the loader that the service uses
///
/// Exits with 2 if it has an error. Warnings do not change the exit code.
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide check --policy policies/h4d.toml")]
pub struct Check {
    /// Also ask Compute Engine about templates, reservations and quota; nothing is changed [in a sandbox: always]
    #[arg(long)]
    online: bool,
    /// Print `valid`, `version`, `errors` and `warnings` as JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let file = locate::find(flag);
        let (policy, mut errors, mut warnings) = match Policy::load(&file) {
            Ok(Loaded { policy, warnings }) => (Some(Arc::new(policy)), Vec::new(), warnings),
            Err(PolicyError(errors)) => (None, errors, Vec::new()),
        };
        if let Some(policy) = policy.clone().filter(|_| self.online || Redirect::path_beside(&file).exists())
        {
            for finding in block_on(async { Ok(gce::Client::new(policy)?.review().await) })? {
                let cause = finding.to_string();
                let diagnostic = Diagnostic { file: file.clone(), line: None, cause, cure: finding.cure };
                if finding.error { errors.push(diagnostic) } else { warnings.push(diagnostic) }
            }
        }
        if self.json {
            let version = policy.as_ref().map(|policy| &policy.digest);
            output::json(
                &json!({ "valid": errors.is_empty(), "version": version, "errors": errors, "warnings": warnings }),
            )?;
            return Ok(ExitCode::from(if errors.is_empty() { 0 } else { 2 }));
        }
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let Some(policy) = policy.filter(|_| errors.is_empty()) else {
            return Err(PolicyError(errors).into());
        };
        let nodes = output::count(policy.pools.iter().map(|pool| pool.size() as usize).sum(), "node");
        let (pools, partitions) =
            (output::count(policy.pools.len(), "pool"), output::count(policy.partitions.len(), "partition"));
        output::text(&format!(
            "{} is valid (version {}): {pools}, up to {nodes}, {partitions}.",
            file.display(),
            policy.digest
        ))
    }
}
