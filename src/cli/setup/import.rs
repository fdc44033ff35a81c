//! `ebbtide import`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::template::Cloud;
use crate::cli::{BadInput, block_on, output};
use crate::import::draft::PoolDraft;
use crate::import::{self, Input, Left};
use crate::policy::{Loaded, Policy, PolicyError};
use crate::provider::gce::TemplateFacts;

/// Print a policy for a Cluster Toolkit cluster, with the same node names, partitions and labels
///
/// The settings that it does not carry over are listed on standard error. For a generated config.yaml it
/// reads each instance template from Compute Engine; a blueprint needs no network. Nothing is changed.
#[derive(Args)]
#[command(after_help = "Examples:\n  sudo ebbtide import /slurm/scripts/config.yaml > ebbtide.toml\n  \
    ebbtide import hpc-slurm.yaml --vars project_id=my-project")]
pub struct Import {
    /// The generated config.yaml, or a blueprint
    file: PathBuf,
    /// The blueprint's deployment file, whose variables beat its own
    #[arg(long, short, value_name = "FILE")]
    deployment_file: Option<PathBuf>,
    /// The blueprint's variables, which beat both files; may be repeated
    #[arg(long, value_name = "NAME=VALUE,...")]
    vars: Vec<String>,
    /// Take a nodeset's machine type from here instead of reading its template; may be repeated
    #[arg(long, value_name = "NODESET=TYPE", value_parser = pair)]
    machine_type: Vec<(String, String)>,
    #[command(flatten)]
    cloud: Cloud,
    /// Print `policy`, `not_carried_over`, `errors`, `warnings` and `notes` as JSON
    #[arg(long)]
    json: bool,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, machine_type) = text.split_once('=').ok_or("write it like h4d=h4d-highmem-192-lssd")?;
    Ok((name.into(), machine_type.into()))
}

impl Import {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut stated: BTreeMap<String, String> = self.machine_type.iter().cloned().collect();
        let (mut unread, mut outage, mut is_online) = (Vec::new(), None, false);
        let mut describe = |project: &str, pool: &PoolDraft| {
            if let Some(machine_type) = stated.remove(&pool.name) {
                let fate = "Unknown, since the template was not read: taken to be the Toolkit's defaults, one \
                    thread a core and not Spot";
                unread.push(Left {
                    setting: format!("nodeset.{}.instance_template's own settings", pool.name),
                    fate: fate.into(),
                });
                return Ok(TemplateFacts {
                    machine_type,
                    threads_per_core: Some(1),
                    ..TemplateFacts::default()
                });
            }
            let cure = format!("run this on the controller, or give --machine-type {}=TYPE", pool.name);
            if let Some(cause) = &outage {
                return Err(format!("has an unknown machine type: {cause}; {cure}"));
            }
            is_online = true;
            self.cloud.describe(project, &pool.template, &pool.zones[0]).map_err(|error| {
                outage = (!error.is::<BadInput>()).then_some("Compute Engine cannot be asked");
                format!("has an unknown machine type: {error}; {cure}")
            })
        };
        let input = Input {
            file: &self.file,
            deployment_file: self.deployment_file.as_deref(),
            variables: &self.vars,
        };
        let (mut draft, mut left) = import::import(&input, &mut describe)
            .map_err(|error| BadInput(output::printable(&error.to_string())))?;
        if let Some(name) = stated.keys().next() {
            let said =
                format!("--machine-type names `{name}`, which is no nodeset of a generated config.yaml");
            return Err(BadInput(said).into());
        }
        left.append(&mut unread);
        draft.endpoint.clone_from(&self.cloud.endpoint);
        let text = draft.text("Written by `ebbtide import`.");
        let (errors, warnings, notes) = match Policy::parse(Path::new("the imported policy"), &text) {
            Ok(Loaded { mut policy, warnings }) => {
                policy.cloud.endpoint = self.cloud.emulator().unwrap_or(policy.cloud.endpoint);
                (Vec::new(), warnings, block_on(import::reservations::notes(policy, is_online))?)
            }
            Err(PolicyError(errors)) => (errors, Vec::new(), Vec::new()),
        };
        if self.json {
            output::json(
                &json!({ "policy": text, "not_carried_over": left, "errors": errors, "warnings": warnings, "notes": notes }),
            )?;
            return Ok(ExitCode::from(if errors.is_empty() { 0 } else { 2 }));
        }
        // Printed even with errors, since they are mended sooner in it than in the input.
        output::text(&text)?;
        eprint!("{}", output::printable(&by_fate(&left)));
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        notes.iter().for_each(|note| eprintln!("note: {}", output::printable(note)));
        if errors.is_empty() { Ok(ExitCode::SUCCESS) } else { Err(PolicyError(errors).into()) }
    }
}

fn by_fate(left: &[Left]) -> String {
    let mut groups: BTreeMap<&str, String> = BTreeMap::new();
    for Left { setting, fate } in left {
        *groups.entry(fate).or_default() += &format!("    {setting}\n");
    }
    let listed: String = groups.iter().map(|(fate, settings)| format!("  {fate}.\n{settings}")).collect();
    if listed.is_empty() { listed } else { format!("\nNot carried over into the policy:\n{listed}") }
}
