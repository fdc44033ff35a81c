//! The configuration that Slurm needs for a policy. It only makes text; `slurm-conf --apply` writes it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use super::{Version, hostlist};
use crate::policy::{Conf, Policy, Pool};

pub const INCLUDE_FILE: &str = "ebbtide.conf";
pub const GRES_FILE: &str = "ebbtide-gres.conf";
pub const HEADER: &str = "# Written by `ebbtide slurm-conf`. Edit the policy, not this file.";
const JOB_SCRIPT_KEYS: [&str; 3] = ["Prolog", "TaskProlog", "Epilog"];
const MAX_INCLUDE_DEPTH: usize = 8;
/// Slurm saves power only if this is finite. Our partitions override it, so it is as long as is useful.
const GLOBAL_SUSPEND_TIME: &str = "31536000";

/// The address of a node without a VM: unique, numeric, and never another machine's.
///
/// Debian's 22.05 controller freezes for ten seconds on each node name that does not resolve.
pub fn placeholder(pool: usize, index: u32) -> Ipv4Addr {
    Ipv4Addr::new(127, 128 + pool as u8, (index >> 8) as u8, index as u8)
}

/// What the site's slurm.conf says without our include file.
#[derive(Debug, Default)]
pub struct Site {
    settings: BTreeMap<String, String>,
    /// The value of each `SlurmctldHost` line.
    pub controllers: Vec<String>,
    pub includes_ours: bool,
    /// It does so by a path, which a configless controller does not follow.
    pub includes_by_path: bool,
    /// Keys that are set after that Include, and so beat ours.
    pub after_ours: Vec<String>,
    /// The hostlist of each `NodeName` line.
    pub nodes: Vec<String>,
}

impl Site {
    pub fn read(conf: &Path) -> Site {
        let mut site = Site::default();
        site.read_file(conf, 0);
        site
    }

    fn read_file(&mut self, file: &Path, depth: usize) {
        for line in fs::read_to_string(file).unwrap_or_default().lines() {
            let words: Vec<&str> = line.split('#').next().unwrap_or_default().split_whitespace().collect();
            let first = words.first().and_then(|word| word.split_once('='));
            self.nodes.extend(
                first.filter(|pair| pair.0.eq_ignore_ascii_case("NodeName")).map(|pair| pair.1.into()),
            );
            match words[..] {
                [word, path] if word.eq_ignore_ascii_case("include") => {
                    if Path::new(path).ends_with(INCLUDE_FILE) {
                        (self.includes_ours, self.includes_by_path) = (true, path != INCLUDE_FILE);
                    } else if depth < MAX_INCLUDE_DEPTH {
                        self.read_file(&file.with_file_name("").join(path), depth + 1);
                    }
                }
                [setting] => {
                    let (key, value) = setting.split_once('=').unwrap_or_default();
                    self.controllers
                        .extend(key.eq_ignore_ascii_case("SlurmctldHost").then(|| value.to_owned()));
                    self.after_ours.extend(self.includes_ours.then(|| key.to_owned()));
                    self.settings.insert(key.to_ascii_lowercase(), value.to_owned());
                }
                _ => {}
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(&key.to_ascii_lowercase()).map(String::as_str)
    }

    /// A later line replaces an earlier one, so ours repeats the site's entries.
    fn merged(&self, key: &str, ours: &[&str], without: &[&str]) -> String {
        let theirs = self.get(key).unwrap_or_default().split(',');
        let kept = theirs.filter(|item| !item.is_empty() && !ours.contains(item) && !without.contains(item));
        format!("{key}={}", kept.chain(ours.iter().copied()).collect::<Vec<_>>().join(","))
    }
}

pub struct Plan<'a> {
    pub policy: &'a Policy,
    pub version: Version,
    pub hook_dir: &'a Path,
    pub site: &'a Site,
    /// Per pool, how many nodes to declare: its size, or more while surplus nodes are still up.
    pub sizes: Vec<u32>,
    pub topology: bool,
}

impl Plan<'_> {
    fn range(&self, pool: &Pool, first: u32, end: u32) -> String {
        let prefix = format!("{}-{}-", self.policy.cluster, pool.name);
        if end - first == 1 { format!("{prefix}{first}") } else { format!("{prefix}[{first}-{}]", end - 1) }
    }

    /// The hostlist of the declared nodes of these pools.
    pub fn nodes_of(&self, pools: impl Iterator<Item = usize>) -> String {
        let filled = pools.filter(|&at| self.sizes[at] > 0);
        filled.map(|at| self.range(&self.policy.pools[at], 0, self.sizes[at])).collect::<Vec<_>>().join(",")
    }

    /// The site's own `PrologSlurmctld`, if ours would displace it.
    pub fn displaced_prolog(&self) -> Option<&str> {
        let chained = self.policy.slurm.site_prolog.is_some();
        self.site.get("PrologSlurmctld").filter(|path| !chained && !path.ends_with("ebbtide-prolog"))
    }

    /// What the admin must still do before jobs see their staged data, if anything.
    pub fn job_script_note(&self) -> Option<String> {
        let pool = &self.policy.pools.iter().find(|pool| pool.prepares_jobs())?.name;
        let theirs: Vec<&str> =
            JOB_SCRIPT_KEYS.into_iter().filter(|key| self.site.get(key).is_some()).collect();
        match &self.policy.slurm.job_script {
            None if theirs.len() < JOB_SCRIPT_KEYS.len() => Some(format!(
                "Jobs in pool {pool} need ebbtide-agent-job on every node. Set `slurm.job_script` to its path there."
            )),
            Some(script) if !theirs.is_empty() => Some(format!(
                "slurm.conf has its own {}, which must call {}.",
                theirs.join(" and "),
                script.display()
            )),
            _ => None,
        }
    }

    pub fn include_file(&self) -> String {
        let mut lines = vec![HEADER.to_owned(), String::new()];
        lines.extend(self.settings());
        for (at, pool) in self.policy.pools.iter().enumerate().filter(|(at, _)| self.sizes[*at] > 0) {
            lines.push(String::new());
            lines.extend(self.node_lines(at, pool));
        }
        lines.push(String::new());
        for partition in &self.policy.partitions {
            let nodes = self.nodes_of(partition.pools.iter().copied());
            let mut ours = vec![("Nodes", if nodes.is_empty() { "\"\"".to_owned() } else { nodes })];
            // The engine decides when an idle node goes.
            ours.push(("SuspendTime", "INFINITE".into()));
            ours.extend(partition.default.then(|| ("Default", "YES".into())));
            ours.extend(partition.exclusive.then(|| ("OverSubscribe", "EXCLUSIVE".into())));
            // Otherwise a job that names no memory takes a whole node's.
            let shapes = partition.pools.iter().map(|&at| self.policy.pools[at].shape());
            let per_cpu =
                shapes.map(|shape| shape.memory_mib / u64::from(shape.cpus.max(1))).min().unwrap_or(1);
            let stated =
                ["DefMemPerNode", "DefMemPerGPU"].iter().any(|key| partition.conf.get(key).is_some());
            ours.extend((!stated).then(|| ("DefMemPerCPU", per_cpu.max(1).to_string())));
            lines.push(line(&format!("PartitionName={}", partition.name), ours, &partition.conf));
        }
        lines.join("\n") + "\n"
    }

    fn settings(&self) -> Vec<String> {
        let (slurm, site) = (&self.policy.slurm, self.site);
        let hook = |key: &str, name: &str| format!("{key}={}", self.hook_dir.join(name).display());
        let mut lines = vec![
            hook("ResumeProgram", "ebbtide-resume"),
            hook("SuspendProgram", "ebbtide-suspend"),
            hook("ResumeFailProgram", "ebbtide-resume-fail"),
        ];
        if slurm.prompt_starts && self.displaced_prolog().is_none() {
            lines.push(hook("PrologSlurmctld", "ebbtide-prolog"));
        }
        let finite = site.get("SuspendTime").filter(|time| time.parse::<u32>().is_ok());
        lines.extend([
            "# A rate would split one job's nodes over many calls.".to_owned(),
            "ResumeRate=0".to_owned(),
            "SuspendRate=0".to_owned(),
            format!("ResumeTimeout={}", slurm.resume_timeout.secs()),
            format!("SuspendTimeout={}", slurm.suspend_timeout.secs()),
            format!("SuspendTime={}", finite.unwrap_or(GLOBAL_SUSPEND_TIME)),
            // With cloud_dns, Slurm would not pass on the addresses that we set.
            site.merged("SlurmctldParameters", &["idle_on_node_suspend"], &["cloud_dns", "cloud_reg_addrs"]),
        ]);
        if self.version < Version(23, 2) {
            lines.extend([
                "# Without this, powered-down nodes are invisible.".into(),
                site.merged("PrivateData", &["cloud"], &[]),
            ]);
        }
        if self.version < Version(23, 11) {
            lines.extend([
                "# Nodes do not know each other's addresses, so none forwards messages.".into(),
                "TreeWidth=65533".into(),
            ]);
        }
        let pools = || self.policy.pools.iter();
        let mut kinds: Vec<&str> = pools().flat_map(resources).map(|(kind, _)| kind).collect();
        kinds.sort_unstable();
        kinds.dedup();
        lines.extend((!kinds.is_empty()).then(|| site.merged("GresTypes", &kinds, &[])));
        if let Some(script) = slurm.job_script.as_ref().filter(|_| pools().any(Pool::prepares_jobs)) {
            let unset = JOB_SCRIPT_KEYS.iter().filter(|key| site.get(key).is_none());
            lines.extend(unset.map(|key| format!("{key}={}", script.display())));
            lines.push(site.merged("PrologFlags", &["Alloc"], &[]));
        }
        let statics =
            pools().filter(|pool| pool.static_count > 0).map(|pool| self.range(pool, 0, pool.static_count));
        let excluded: Vec<String> = statics.collect();
        if !excluded.is_empty() {
            let all = excluded.iter().map(String::as_str).chain(site.get("SuspendExcNodes"));
            lines.push(format!("SuspendExcNodes={}", all.collect::<Vec<_>>().join(",")));
        }
        lines.extend(self.topology.then(|| "TopologyPlugin=topology/tree".to_owned()));
        lines
    }

    fn node_lines(&self, at: usize, pool: &Pool) -> Vec<String> {
        let shape = pool.shape();
        let mut ours = vec![("CPUs", shape.cpus.to_string())];
        let layout = ["Boards", "Sockets", "SocketsPerBoard", "CoresPerSocket", "ThreadsPerCore"];
        if layout.iter().all(|key| pool.node_conf.get(key).is_none()) {
            let threads =
                if shape.cpus.is_multiple_of(shape.threads_per_core) { shape.threads_per_core } else { 1 };
            ours.push(("Sockets", "1".into()));
            ours.push(("CoresPerSocket", (shape.cpus / threads).to_string()));
            ours.push(("ThreadsPerCore", threads.to_string()));
        }
        ours.push(("RealMemory", shape.memory_mib.to_string()));
        let gres: Vec<String> = resources(pool).map(|(kind, count)| format!("{kind}:{count}")).collect();
        ours.extend((!gres.is_empty()).then(|| ("Gres", gres.join(","))));
        ours.push(("State", "CLOUD".into()));
        let size = self.sizes[at];
        if self.version >= Version(23, 11) {
            return vec![line(&format!("NodeName={}", self.range(pool, 0, size)), ours, &pool.node_conf)];
        }
        let block = |first: u32| {
            let end = size.min(first + 256);
            let addresses = hostlist::compress((first..end).map(|index| placeholder(at, index).to_string()));
            let head = format!("NodeName={} NodeAddr={addresses}", self.range(pool, first, end));
            line(&head, ours.clone(), &pool.node_conf)
        };
        (0..size).step_by(256).map(block).collect()
    }

    /// Lines for gres.conf, if any pool has GPUs or a tmpdisk. `devices` is the GPUs' path, less the number.
    pub fn gres_file(&self, devices: &str) -> Option<String> {
        let mut text = String::new();
        for (at, pool) in self.policy.pools.iter().enumerate().filter(|(at, _)| self.sizes[*at] > 0) {
            let nodes = self.nodes_of([at].into_iter());
            if let Some(last) = pool.shape().gpus.checked_sub(1) {
                let _ = writeln!(text, "NodeName={nodes} Name=gpu File={devices}[0-{last}]");
            }
            if let Some(gib) = pool.agent.tmpdisk_gib {
                let _ = writeln!(text, "NodeName={nodes} Name=tmpdisk Count={gib}G Flags=CountOnly");
            }
        }
        (!text.is_empty()).then(|| format!("{HEADER}\n{text}"))
    }
}

/// A pool's generic resources, and how much of each.
fn resources(pool: &Pool) -> impl Iterator<Item = (&'static str, String)> {
    let gpus = Some(pool.shape().gpus).filter(|count| *count > 0).map(|count| ("gpu", count.to_string()));
    gpus.into_iter().chain(pool.agent.tmpdisk_gib.map(|gib| ("tmpdisk", format!("{gib}G"))))
}

fn line(head: &str, ours: Vec<(&str, String)>, overrides: &Conf) -> String {
    let ours = ours.iter().filter(|(key, _)| overrides.get(key).is_none()).map(|(key, value)| (*key, value));
    let theirs = overrides.0.iter().map(|(key, value)| (key.as_str(), value));
    ours.chain(theirs).fold(head.to_owned(), |line, (key, value)| format!("{line} {key}={value}"))
}

/// A tree for topology.conf. Each node comes with its path from the root, such as `pool/cluster/block`.
///
/// Slurm rejects a job that needs a node outside the file or two unconnected switches, so all hang on one root.
pub fn topology(nodes: &[(String, String)]) -> String {
    let mut leaves: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
    for (name, path) in nodes {
        leaves.entry(path.split('/').collect()).or_default().push(name);
    }
    let mut switches: BTreeMap<&[&str], Vec<String>> = BTreeMap::new();
    let mut text = format!("{HEADER}\n");
    for (number, (path, names)) in leaves.iter().enumerate() {
        let _ = writeln!(text, "SwitchName=leaf{number} Nodes={}", hostlist::compress(names));
        switches.entry(&path[..path.len() - 1]).or_default().push(format!("leaf{number}"));
    }
    // Children sort after their parents, so going backwards completes each switch before it is written.
    let mut number = 0;
    while let Some((path, children)) = switches.pop_last() {
        let name = if path.is_empty() { "root".to_owned() } else { format!("switch{number}") };
        let _ = writeln!(text, "SwitchName={name} Switches={}", children.join(","));
        if let Some((_, parent)) = path.split_last() {
            switches.entry(parent).or_default().push(name);
        }
        number += 1;
    }
    text
}
