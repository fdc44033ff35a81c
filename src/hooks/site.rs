//! Hands the nodes that are not ours to the site's own power-saving program.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};

use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

use super::Hook;
use crate::names::without_domain;
use crate::policy::locate::HookSettings;
use crate::policy::site::{POWER_PROGRAMS, is_our_hook};
use crate::slurm::conf::INCLUDE_FILE;
use crate::slurm::{Client, hostlist};

pub(super) struct Call {
    program: PathBuf,
    nodes: String,
    pub has_every_node: bool,
    /// Slurm's resume file without our nodes, if it had any.
    resume_file: Option<String>,
}

/// `CLUSTER-POOL` for each of our pools.
struct Ours(BTreeSet<String>);

impl Ours {
    /// The include file also has a pool that an edit, or a slip, has taken out of the policy.
    fn find(settings: &HookSettings) -> Ours {
        let include_file = Client::from_environment().conf_path().with_file_name(INCLUDE_FILE);
        let text = fs::read_to_string(include_file).unwrap_or_default();
        let lists =
            text.lines().filter_map(|line| line.strip_prefix("NodeName=")?.split([' ', '[', ',']).next());
        let declared = lists.filter_map(|start| Some(start.rsplit_once('-')?.0.to_owned()));
        Ours(declared.chain(settings.node_prefixes.iter().cloned()).collect())
    }

    fn has(&self, node: &str) -> bool {
        let parts = without_domain(node).rsplit_once('-');
        parts.is_some_and(|(prefix, index)| self.0.contains(prefix) && index.parse::<u32>().is_ok())
    }

    /// The other nodes of a hostlist, and whether those are all.
    fn others(&self, list: &str) -> (String, bool) {
        let all = hostlist::expand(list).unwrap_or_default();
        let others: Vec<&String> = all.iter().filter(|node| !self.has(node)).collect();
        (hostlist::compress(&others), others.len() == all.len())
    }

    /// A program may start the nodes that the file lists, so it keeps only the site's nodes and their jobs.
    fn remove_from(&self, resume_file: &str) -> Option<String> {
        let keeps_any = |object: &mut Value, keys: [&str; 2]| {
            let Some(key) = keys.into_iter().find(|key| object[key].is_string()) else { return false };
            object[key] = self.others(object[key].as_str().unwrap_or_default()).0.into();
            object[key] != ""
        };
        let mut file: Value = serde_json::from_str(resume_file).ok()?;
        keeps_any(&mut file, ["all_nodes_resume", "all_nodes"]);
        if let Some(jobs) = file.get_mut("jobs").and_then(Value::as_array_mut) {
            jobs.retain_mut(|job| keeps_any(job, ["nodes_resume", "nodes"]));
        }
        Some(file.to_string())
    }
}

impl Call {
    /// `None` if the site has no such program, or no node in `list`.
    pub fn for_other_nodes(
        hook: Hook,
        settings: &HookSettings,
        list: &str,
        resume_file: Option<&str>,
    ) -> Option<Call> {
        let at = POWER_PROGRAMS.iter().position(|(_, name, _)| *name == hook.program())?;
        let program =
            settings.site_programs[at].clone().filter(|path| !is_our_hook(&path.to_string_lossy()))?;
        let ours = Ours::find(settings);
        let (nodes, has_every_node) = ours.others(list);
        let resume_file = resume_file.filter(|_| !has_every_node).and_then(|text| ours.remove_from(text));
        (!nodes.is_empty()).then_some(Call { program, nodes, has_every_node, resume_file })
    }

    /// Becomes the program, so that Slurm times it and logs its exit code as its own. Returns only why it could not.
    pub fn exec(self) -> String {
        let run = || -> io::Result<Infallible> {
            let mut command = Command::new(&self.program);
            let mut copy = None;
            if let Some(text) = &self.resume_file {
                // The descriptor stays open across exec, so the copy lasts as long as the program.
                let file = copy.insert(File::from(memfd_create("resume", MemfdFlags::empty())?));
                file.write_all(text.as_bytes())?;
                command.env("SLURM_RESUME_FILE", format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()));
            }
            Err(command.arg(&self.nodes).exec())
        };
        let Err(why) = run();
        format!("cannot run {} for {}: {why}", self.program.display(), self.nodes)
    }
}
