//! `ebbtide init`.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;

use super::template::{Cloud, causes};
use crate::cli::{BadInput, output};
use crate::import::draft::{Draft, PoolDraft};
use crate::policy::{Policy, locate};
use crate::slurm::{self, conf::Site};

/// Write a first policy, with one pool, from an instance template
///
/// It reads the template from Compute Engine, writes where the policy is looked for, and replaces no file.
#[derive(Args)]
#[command(after_help = "Example:\n  sudo ebbtide init hpc-c2 --project my-project --zones us-central1-a")]
pub struct Init {
    /// A global template's name, or the path or URL of any
    template: String,
    /// Where VMs are made [default: the project in the template's path]
    #[arg(long)]
    project: Option<String>,
    /// The pool's zones, in order of preference
    #[arg(long, required = true, value_delimiter = ',', value_name = "ZONE,...")]
    zones: Vec<String>,
    /// Starts every node's name [default: the template's slurm_cluster_name label, or Slurm's ClusterName]
    #[arg(long)]
    cluster: Option<String>,
    /// The name of the pool and its partition [default: the template's slurm_nodeset label, or its machine family]
    #[arg(long)]
    pool: Option<String>,
    /// The most nodes that the pool may have. None runs until a job needs it
    #[arg(long, default_value_t = 4, value_name = "N")]
    max_nodes: u32,
    #[command(flatten)]
    cloud: Cloud,
    /// Print the policy, and write nothing
    #[arg(long)]
    dry_run: bool,
}

impl Init {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let in_path =
            self.template.split('/').skip_while(|part| *part != "projects").nth(1).map(str::to_owned);
        let project = self.project.or(in_path).ok_or(BadInput("name the project with --project".into()))?;
        let facts = self.cloud.describe(&project, &self.template, &self.zones[0])?;
        let site = Site::read(&slurm::Client::from_environment().conf_path());
        let cluster =
            self.cluster.or(facts.cluster.clone()).or(site.get("ClusterName").map(str::to_lowercase));
        let cluster = cluster.ok_or(BadInput("slurm.conf has no ClusterName; give --cluster".into()))?;
        let family = facts.machine_type.split('-').next().unwrap_or_default().to_owned();
        let pool = PoolDraft {
            name: self.pool.or(facts.nodeset.clone()).unwrap_or(family),
            template: self.template,
            facts,
            zones: self.zones,
            dynamic_max: self.max_nodes,
            ..PoolDraft::default()
        };
        let what = format!(
            "pool {} has up to {} of {}",
            pool.name,
            output::count(self.max_nodes as usize, "node"),
            pool.facts.machine_type
        );
        let draft =
            Draft { cluster, project, endpoint: self.cloud.endpoint, pools: vec![pool], ..Draft::default() };
        let (file, text) = (locate::find(flag), draft.text("Written by `ebbtide init`."));
        Policy::parse(&file, &text).map_err(causes)?;
        if self.dry_run {
            return output::text(&text);
        }
        let made =
            file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::File::create_new(&file));
        if made.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            let cure = "name another file with --policy, or print the policy with --dry-run";
            return Err(BadInput(format!("{} exists; {cure}", file.display())).into());
        }
        made.and_then(|mut made| made.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}; try sudo, or --policy", file.display()))?;
        output::text(&format!(
            "Wrote {}: {what}.\nRead it, then run `ebbtide slurm-conf --apply` and `ebbtide doctor`.",
            file.display()
        ))
    }
}
