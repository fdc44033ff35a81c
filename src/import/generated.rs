//! The config.yaml that the Toolkit generates. It names each template, and only that knows the machine.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use super::draft::{Draft, PoolDraft};
use super::settings::{Findings, Settings};
use super::{Describe, ImportError, MAX_PARTS, fates, nodeset, partition, yaml};

/// Each map of the merged file, and the folder that holds its members in the bucket.
const FOLDERS: [(&str, &str); 4] = [
    ("nodeset", "nodeset_configs"),
    ("partitions", "partition_configs"),
    ("nodeset_dyn", "nodeset_dyn_configs"),
    ("nodeset_tpu", "nodeset_tpu_configs"),
];

/// Makes a copy of the bucket's folder read like the controller's merged file.
pub(super) fn merge_folders(document: &mut Map<String, Value>, file: &Path) -> Result<(), ImportError> {
    for (key, folder) in FOLDERS {
        let entries = fs::read_dir(file.with_file_name(folder)).into_iter().flatten().flatten();
        let files =
            entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("yaml".as_ref()));
        if !document.contains_key(key) {
            let read = |path: std::path::PathBuf| {
                Ok((
                    path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
                    yaml::read(&path)?.into(),
                ))
            };
            let members = files.take(MAX_PARTS + 1).map(read).collect::<Result<_, ImportError>>()?;
            document.insert(key.into(), Value::Object(members));
        }
    }
    Ok(())
}

fn members<'a>(cluster: &mut Settings<'a>, key: &str) -> Vec<Settings<'a>> {
    let Some(mut map) = cluster.section(key) else { return Vec::new() };
    if map.values.len() > MAX_PARTS {
        map.error(format!("is over the limit of {MAX_PARTS} members"));
        return Vec::new();
    }
    let names: Vec<String> = map.values.keys().cloned().collect();
    names.iter().filter_map(|name| map.section(name)).collect()
}

pub(super) fn read(document: Map<String, Value>, describe: &mut Describe<'_>, findings: &Findings) -> Draft {
    let mut cluster = Settings { owner: String::new(), values: document, scope: None, findings };
    let mut draft = Draft {
        cluster: cluster.required("slurm_cluster_name"),
        project: cluster.required("project"),
        bin_dir: cluster.text("slurm_bin_dir"),
        ..Draft::default()
    };
    for mut settings in members(&mut cluster, "nodeset") {
        let denied = settings.texts("zone_policy_deny");
        let mut pool = PoolDraft {
            name: settings.required("nodeset_name"),
            template: settings.required("instance_template"),
            zones: settings
                .texts("zone_policy_allow")
                .into_iter()
                .filter(|zone| !denied.contains(zone))
                .collect(),
            ..PoolDraft::default()
        };
        if pool.zones.is_empty() {
            settings.error("allows no zone; list one in its `zone_policy_allow`");
        } else if !pool.template.is_empty() && !draft.project.is_empty() {
            match describe(&draft.project, &pool) {
                Ok(facts) => pool.facts = facts,
                Err(cause) => settings.error(cause),
            }
        }
        draft.pools.push(nodeset::read(&mut settings, pool, &draft.project));
        if settings.text("subnetwork").is_some() {
            findings.leave(settings.path("subnetwork"), fates::IN_TEMPLATE);
        }
        settings.finish(fates::NOT_KNOWN);
    }
    let mut partitions = Vec::new();
    for mut settings in members(&mut cluster, "partitions") {
        let pools = settings.texts("partition_nodeset");
        if pools.is_empty() {
            findings.leave(settings.owner, fates::NOT_SUPPORTED);
            continue;
        }
        let exclusive = settings.flag("enable_job_exclusive").unwrap_or(true);
        partitions.push(partition::read(&mut settings, pools, exclusive, Vec::new()));
        settings.finish(fates::NOT_KNOWN);
    }
    for settings in ["nodeset_dyn", "nodeset_tpu"].into_iter().flat_map(|key| members(&mut cluster, key)) {
        findings.leave(settings.owner, fates::NOT_SUPPORTED);
    }
    partition::install(&mut draft, partitions, &mut cluster);
    cluster.finish(fates::WITH_TOOLKIT);
    draft
}
