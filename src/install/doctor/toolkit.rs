//! Finds a pool that the Cluster Toolkit's image would refuse to join.
//!
//! Its set-up takes the nodeset from the VM's name, and aborts unless the cluster's bucket has that nodeset.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;

use super::Report;
use crate::import::nodesets_in;
use crate::policy::Policy;
use crate::provider::gce::{Client, ToolkitOrigin};

/// The controller's copy of the bucket's configuration, and the variable with which the Toolkit moves it.
const CONFIG_FILE: &str = "/slurm/scripts/config.yaml";
const CONFIG_VARIABLE: &str = "SLURM_CONFIG_YAML";
const HARM: &str = "its VMs would be billed and never join Slurm";

pub(super) async fn check(policy: &Policy, client: &Client, report: &mut Report) {
    let file = env::var_os(CONFIG_VARIABLE).map_or(PathBuf::from(CONFIG_FILE), PathBuf::from);
    let mut deployed = None;
    for pool in policy.pools.iter().filter(|pool| pool.size() > 0) {
        for template in BTreeSet::from_iter(pool.rungs.iter().map(|rung| &rung.template)) {
            let Some(ToolkitOrigin { cluster, nodeset }) = client.toolkit_origin(template).await else {
                continue;
            };
            let deployed = deployed.get_or_insert_with(|| nodesets_in(&file));
            let (name, about) =
                (&pool.name, format!("pool `{}`: template {template} is the Toolkit's", pool.name));
            let cure = format!(
                "add a nodeset `{name}` to the blueprint, deploy it and use its template; or grow a pool that is a nodeset"
            );
            let cluster = cluster.or_else(|| Some(deployed.as_ref().ok()?.0.clone()));
            if let Some(cluster) = cluster.filter(|cluster| *cluster != policy.cluster) {
                let cause = format!("{about}, for cluster `{cluster}`, so {HARM}");
                report.error(
                    "templates",
                    cause,
                    format!("set cluster = \"{cluster}\", or use another template"),
                );
            // The controller's copy lacks a nodeset that was deployed after the cut-over, but its template shows it.
            } else if nodeset.as_ref() != Some(name) {
                match deployed {
                    Ok((_, nodesets)) if nodesets.contains(name) => {}
                    Ok(_) => {
                        let cause =
                            format!("{about}, and {} has no nodeset `{name}`, so {HARM}", file.display());
                        report.error("templates", cause, cure);
                    }
                    Err(error) => {
                        let cause = format!(
                            "{about}, for another nodeset. Unless `{name}` is one too, {HARM} ({error})"
                        );
                        report.warn("templates", cause, cure);
                    }
                }
            }
        }
    }
}
