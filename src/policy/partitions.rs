//! The `[partition.NAME]` tables, or one partition per pool when there are none.

use super::diagnostics::closest;
use super::kinds::Section;
use super::slurm_line::SlurmLine;
use super::table::{Named, Value};
use super::{Conf, Partition, Pool, keys};

pub(super) fn read(
    tables: &Named<'_, Section<keys::Partition>>,
    pool_tables: &Named<'_, Section<keys::Pool>>,
    pools: &[Pool],
) -> Vec<Partition> {
    let entries = tables.entries();
    let mut partitions: Vec<Partition> = Vec::new();
    if entries.is_empty() {
        let own = |(index, pool): (usize, &Pool)| Partition {
            name: pool.name.clone(),
            pools: vec![index],
            default: index == 0,
            exclusive: false,
            conf: Conf::default(),
        };
        partitions.extend(pools.iter().enumerate().map(own));
    }
    tables.check_size(|size| format!("names {size} partitions"));
    for (name, value) in entries {
        let Some(partition) = read_partition(name, &value, pools) else { continue };
        if let Some(other) = partitions.iter().find(|other| other.default && partition.default) {
            value.error(
                format!("is the default, and so is `{}`", other.name),
                "keep default = true on one only",
            );
        }
        partitions.push(partition);
    }
    for (name, value) in pool_tables.entries() {
        if let Some(index) = pools.iter().position(|pool| pool.name == name) {
            let homes: Vec<&Partition> =
                partitions.iter().filter(|home| home.pools.contains(&index)).collect();
            check_membership(&value, &pools[index], &homes);
        }
    }
    partitions
}

fn read_partition(
    name: &str,
    value: &Value<'_, Section<keys::Partition>>,
    pools: &[Pool],
) -> Option<Partition> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    if !plain || !(1..=64).contains(&name.len()) || name.eq_ignore_ascii_case("default") {
        value.error(
            "cannot name a partition",
            "use up to 64 letters, digits, `_`, `-` and `.`, and not \"default\"",
        );
    }
    let mut table = value.table()?;
    let mut members = Vec::new();
    for item in table.items(keys::Partition::pools) {
        let Some(wanted) = item.read() else { continue };
        match pools.iter().position(|pool| pool.name == wanted) {
            Some(index) if members.contains(&index) => {
                item.error(format!("repeats {wanted:?}"), "name it once")
            }
            Some(index) => members.push(index),
            None => {
                let meant = closest(&wanted, pools.iter().map(|pool| pool.name.as_str()));
                let cure = meant.map_or("add that pool, or remove it here".into(), |name| {
                    format!("did you mean \"{name}\"?")
                });
                item.error(format!("names {wanted:?}, which is not a pool"), cure);
            }
        }
    }
    let partition = Partition {
        name: name.to_owned(),
        pools: members,
        default: table.read(keys::Partition::default),
        exclusive: table.read(keys::Partition::exclusive),
        conf: table.read(keys::Partition::conf).unwrap_or_default(),
    };
    if let Some(conf) = table.get(keys::Partition::conf) {
        check_memory_default(&conf, &partition, pools);
    }
    table.finish();
    Some(partition)
}

fn check_memory_default(value: &Value<'_, SlurmLine>, partition: &Partition, pools: &[Pool]) {
    for key in ["DefMemPerNode", "DefMemPerCPU", "DefMemPerGPU"] {
        let Some(wanted) = partition.conf.number::<u64>(key) else { continue };
        let offers = partition
            .pools
            .iter()
            .map(|&at| (pools[at].memory_for_jobs_mib(&Conf::default()), &pools[at].name));
        if let Some((least, pool)) = offers.min().filter(|(least, _)| *least < wanted) {
            value.warn(
                format!("sets {key}={wanted}, so a job that names no memory cannot run in pool `{pool}`"),
                format!("lower it to {least}, which is what a node there has for jobs"),
            );
        }
    }
}

fn check_membership(value: &Value<'_, Section<keys::Pool>>, pool: &Pool, homes: &[&Partition]) {
    if homes.is_empty() {
        return value.warn("is in no partition, so no job can use it", "add it to a partition's `pools`");
    }
    if pool.name == "default" && homes.iter().any(|home| home.name == "default") {
        value.error(
            "would get a partition named \"default\", which Slurm refuses",
            "rename it, or give it a [partition.NAME]",
        );
    }
    let unlimited =
        |home: &&&Partition| ["DefaultTime", "MaxTime"].iter().all(|key| home.conf.get(key).is_none());
    if let Some(home) = homes.iter().find(unlimited).filter(|_| pool.keeps_expiring_vms()) {
        value.warn(
            "may have static or spare flex-start nodes, which expire, so Slurm gives them no job that lacks a time limit",
            format!("set conf = {{ DefaultTime = \"4:00:00\" }} in [partition.{}]", home.name),
        );
    }
    let Some(exclusive) = homes.iter().find(|home| home.exclusive) else { return };
    let name = &exclusive.name;
    if pool.static_count > 0 || homes.iter().any(|home| !home.exclusive) {
        value.warn(
            format!(
                "keeps VMs between jobs, so a job in the exclusive partition `{name}` may get a used one"
            ),
            "give that partition a pool of its own, with no static nodes",
        );
    } else if let Some(idle) = value.table().and_then(|mut table| table.get(keys::Pool::idle_timeout)) {
        idle.warn(
            format!("has no effect: in the exclusive partition `{name}`, a VM goes when its job ends"),
            "remove it, or make the partition non-exclusive",
        );
    }
}
