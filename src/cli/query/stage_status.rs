//! `ebbtide stage status`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use indicatif::HumanBytes;
use serde_json::json;

use crate::cli::{output, state_dir};
use crate::control::{self, NodeStaging, Request};
use crate::slurm::hostlist;

#[derive(clap::Subcommand)]
pub enum Question {
    /// On the controller: show each node's datasets, their versions and their progress
    ///
    /// It is what the nodes' agents last said, and may be half a minute old.
    #[command(after_help = "Example:\n  ebbtide stage status")]
    Status {
        /// Print JSON, with an entry for every node
        #[arg(long)]
        json: bool,
    },
}

impl Question {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let Question::Status { json } = self;
        let nodes: Vec<NodeStaging> = control::ask(&state_dir(flag), &Request::Staging)?;
        if json {
            return output::json(&json!({ "nodes": nodes }));
        }
        if nodes.is_empty() {
            return output::text("No node that stages data is up.");
        }
        let mut rows: BTreeMap<Vec<String>, Vec<&str>> = BTreeMap::new();
        for node in &nodes {
            for dataset in &node.datasets {
                let state = json!(dataset.state).as_str().unwrap_or_default().to_owned();
                let progress =
                    format!("{} of {}", HumanBytes(dataset.bytes_done), HumanBytes(dataset.bytes_total));
                let failure = dataset
                    .failure
                    .as_ref()
                    .map(ToString::to_string)
                    .or(node.error.clone())
                    .unwrap_or_default();
                let row = vec![
                    dataset.name.clone(),
                    state,
                    dataset.version.clone().unwrap_or("-".into()),
                    progress,
                    failure,
                ];
                rows.entry(row).or_default().push(&node.name);
            }
            if node.datasets.is_empty() {
                let row = ["-", "unknown", "-", "-", node.error.as_deref().unwrap_or_default()];
                rows.entry(row.map(str::to_owned).to_vec()).or_default().push(&node.name);
            }
        }
        let rows = rows.into_iter().map(|(row, names)| [vec![hostlist::compress(names)], row].concat());
        output::text(&output::table(&["NODES", "DATASET", "STATE", "VERSION", "PROGRESS", ""], rows))
    }
}
