//! The `[pool.NAME]` tables.

use jiff::tz::TimeZone;

use super::cluster::{is_project, is_resource_name};
use super::diagnostics::closest;
use super::table::{Table, Value};
use super::{Breaker, Placement, Pool, idle, ladder, node_conf, stage};
use crate::machines::{self, Machine};
use crate::time::Span;

const MAX_POOLS: usize = 120;
/// The most names that one range of a Slurm hostlist holds.
const MAX_POOL_NODES: u32 = 65_536;
const NODE_KEYS: &str = "BcastAddr Boards CoreSpecCount CoresPerSocket CpuBind CPUs CpuSpecList Feature Features Gres \
    MemSpecLimit Parameters Port Procs RealMemory Reason RestrictedCoresPerGPU Sockets SocketsPerBoard \
    ThreadsPerCore TmpDisk Topology TRESWeights Weight";
const MAX_ZONES: usize = 16;
/// Google allows 64 labels on a VM, which ours and the template's share.
const MAX_LABELS: usize = 48;

pub(super) fn read(tables: &Table<'_>, project: &str, zone: &TimeZone) -> Vec<Pool> {
    let entries = tables.entries();
    if entries.is_empty() {
        tables.error("names no pool", "add a [pool.NAME] table; policies/ has examples");
    } else if entries.len() > MAX_POOLS {
        tables.error(format!("names {} pools", entries.len()), format!("keep at most {MAX_POOLS}"));
    }
    let read_one = |(name, value): (&str, Value<'_>)| {
        if !is_resource_name(name, 15) {
            let rule = "use up to 15 lower-case letters, digits and hyphens, starting with a letter";
            value.error("cannot be part of a VM's name", rule);
        }
        Some(read_pool(name, value.table()?, project, zone))
    };
    entries.into_iter().filter_map(read_one).collect()
}

fn read_pool(name: &str, mut table: Table<'_>, project: &str, zone: &TimeZone) -> Pool {
    let type_value = table.require("machine_type", "\"c2-standard-60\"");
    let machine_type = type_value.as_ref().and_then(read_machine_type).unwrap_or_default();
    let machine = read_machine(type_value.as_ref(), &machine_type, &mut table);
    let zones = table.require("zones", "[\"us-central1-a\"]");
    let static_count = table.count("node_count_static", 0..=MAX_POOL_NODES).unwrap_or(0);
    let dynamic_max = table.count("node_count_dynamic_max", 0..=MAX_POOL_NODES).unwrap_or(0);
    let reserved_keys = ["NodeName", "NodeAddr", "NodeHostname", "State"];
    let mut breaker = table.section("breaker");
    let mut pool = Pool {
        name: name.to_owned(),
        machine: machine.unwrap_or(Machine {
            vcpus: 0,
            memory_mib: 0,
            threads_per_core: 1,
            gpus: 0,
            local_ssds: 0,
        }),
        threads_per_core: table.count("threads_per_core", 1..=machine.map_or(2, |m| m.threads_per_core)),
        visible_cores: table
            .count("visible_cores", 1..=machine.map_or(u32::MAX, |m| m.vcpus / m.threads_per_core)),
        template: table
            .require("instance_template", "\"my-template\"")
            .and_then(|v| read_template(&v))
            .unwrap_or_default(),
        zones: zones.as_ref().map(read_zones).unwrap_or_default(),
        static_count,
        dynamic_max,
        idle_timeout: idle::DEFAULT_TIMEOUT,
        auto_idle: None,
        boot_timeout: table
            .span("boot_timeout", Span::from_secs(1), Span::from_hours(17))
            .unwrap_or(Span::from_mins(15)),
        placement: table.get("placement").and_then(|value| read_placement(&value, &machine_type)),
        min_idle: table
            .get("min_idle")
            .and_then(|value| super::spares::read(&value, static_count + dynamic_max, zone)),
        rungs: Vec::new(),
        best_effort: table.flag("best_effort").unwrap_or(false),
        reuse: table.flag("reuse").unwrap_or(false),
        rdma: table.flag("rdma").unwrap_or(false),
        breaker: Breaker {
            failures: breaker.count("failures", 1..=1_000_000).unwrap_or(5),
            trial_after: breaker
                .span("trial_after", Span::from_secs(1), Span::from_hours(24))
                .unwrap_or(Span::from_mins(10)),
        },
        labels: read_labels(&table.section("labels")),
        node_conf: table
            .get("node_conf")
            .map(|value| value.conf(NODE_KEYS, &reserved_keys))
            .unwrap_or_default(),
        datasets: Vec::new(),
        agent: Default::default(),
        upkeep: super::upkeep::read(&mut table, zone),
        budget: None,
        commitment: Default::default(),
        machine_type,
    };
    breaker.finish();
    if pool.size() > MAX_POOL_NODES {
        table.error(format!("has {} nodes", pool.size()), format!("split it; a pool holds {MAX_POOL_NODES}"));
    }
    if let Some(zones) = zones.filter(|_| pool.rdma && pool.zones.len() > 1) {
        zones.error("names several zones, but an RDMA network lies in one", "keep only the network's zone");
    }
    ladder::read(&mut pool, &mut table, project);
    idle::read(&mut pool, &mut table);
    pool.budget = super::budget::read(&mut table, std::slice::from_ref(&pool));
    stage::read(&mut pool, &mut table);
    if let Some(value) = table.get("node_conf").filter(|_| machine.is_some()) {
        node_conf::check(&pool, &value);
    }
    table.finish();
    pool
}

pub(super) fn read_machine_type(value: &Value<'_>) -> Option<String> {
    value.name(|name| is_resource_name(name, 63), "give the bare name, like \"c2-standard-60\"")
}

/// The hardware of `machine_type`: as the table's `machine` describes it, or else built in.
pub(super) fn read_machine(
    named: Option<&Value<'_>>,
    machine_type: &str,
    table: &mut Table<'_>,
) -> Option<Machine> {
    if let Some(value) = table.get("machine") {
        let mut described = value.table()?;
        let vcpus = described.require("vcpus", "32").and_then(|value| value.count(1..=4096));
        let memory_gib =
            described.require("memory_gib", "128").and_then(|value| value.number(0.5..=65_536.0));
        let even = vcpus.is_none_or(|vcpus| vcpus % 2 == 0);
        let most_threads = if even { 2 } else { 1 };
        let threads_per_core = described.count("threads_per_core", 1..=most_threads).unwrap_or(most_threads);
        let gpus = described.count("gpus", 0..=64).unwrap_or(0);
        let local_ssds = described.count("local_ssds", 0..=128).unwrap_or(0);
        described.finish();
        return Some(Machine {
            vcpus: vcpus?,
            memory_mib: (memory_gib? * 1024.0) as u64,
            threads_per_core,
            gpus,
            local_ssds,
        });
    }
    let machine = machines::machine(machine_type);
    if let Some(named) = named.filter(|_| machine.is_none() && !machine_type.is_empty()) {
        let describe = "describe it with machine = { vcpus = 32, memory_gib = 128, gpus = 0 }";
        let cure = match closest(machine_type, machines::names()) {
            Some(meant) => format!("did you mean \"{meant}\"? If not, {describe}"),
            None => describe.to_owned(),
        };
        named.error(format!("is \"{machine_type}\", which is not built in"), cure);
    }
    machine
}

/// A global template's name, or the path or URL of a global or regional one.
pub(super) fn read_template(value: &Value<'_>) -> Option<String> {
    let text = value.text()?;
    let path =
        text.find("/projects/").filter(|_| text.starts_with("https://")).map_or(text, |at| &text[at + 1..]);
    let name = |name| is_resource_name(name, 63);
    let valid = match path.split('/').collect::<Vec<_>>()[..] {
        [template] => name(template),
        ["projects", project, "global", "instanceTemplates", template] => {
            is_project(project) && name(template)
        }
        ["projects", project, "regions", region, "instanceTemplates", template] => {
            is_project(project) && name(region) && name(template)
        }
        _ => false,
    };
    if !valid {
        let cure = "give a template's name, or a path like projects/P/regions/R/instanceTemplates/NAME";
        value.error(format!("cannot be {text:?}"), cure);
    }
    valid.then(|| path.to_owned())
}

pub(super) fn read_zones(value: &Value<'_>) -> Vec<String> {
    let is_zone = |zone: &str| is_resource_name(zone, 63) && zone.split('-').count() == 3;
    let mut zones = Vec::new();
    for item in value.list(MAX_ZONES) {
        match item.name(is_zone, "give a zone, like \"us-central1-a\"; a region is not enough") {
            Some(zone) if zones.contains(&zone) => {
                item.error(format!("repeats \"{zone}\""), "name each zone once")
            }
            Some(zone) => zones.push(zone),
            None => {}
        }
    }
    zones
}

fn read_placement(value: &Value<'_>, machine_type: &str) -> Option<Placement> {
    let placement = match value.as_text() {
        Some("none") => return None,
        Some("compact") => Placement { per_pool: false, max_distance: None },
        Some(other) => {
            let cure = "use \"compact\", \"none\" or { scope = \"pool\", max_distance = 2 }";
            value.error(format!("cannot be {other:?}"), cure);
            return None;
        }
        None => {
            let mut table = value.table()?;
            let is_scope = |scope: &str| ["job", "pool"].contains(&scope);
            let scope = table.get("scope").and_then(|scope| scope.name(is_scope, "use \"job\" or \"pool\""));
            let least = machines::family(machine_type).map_or(1, |family| family.min_distance);
            let max_distance =
                table.count("max_distance", u32::from(least)..=3).map(|distance| distance as u8);
            table.finish();
            Placement { per_pool: scope.as_deref() == Some("pool"), max_distance }
        }
    };
    if machine_type.starts_with("e2-") {
        value.error("asks for compact placement, which E2 machines do not support", "remove it");
    }
    Some(placement)
}

fn read_labels(table: &Table<'_>) -> Vec<(String, String)> {
    let is_label = |text: &str| {
        text.len() <= 63
            && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-".contains(c))
    };
    let rule = "use up to 63 lower-case letters, digits, `_` and `-`; a key starts with a letter";
    let entries = table.entries();
    if entries.len() > MAX_LABELS {
        table.error(format!("has {} entries", entries.len()), format!("keep at most {MAX_LABELS}"));
    }
    let read_one = |(key, value): (&str, Value<'_>)| {
        if !is_label(key) || !key.starts_with(|c: char| c.is_ascii_lowercase()) {
            value.error("is not a label's key", rule);
        } else if key.starts_with("slurm_") || key.starts_with("ebbtide_") {
            value.error("is among the labels by which ebbtide knows its VMs", "choose another key");
        }
        Some((key.to_owned(), value.name(is_label, rule)?))
    };
    entries.into_iter().filter_map(read_one).collect()
}
