//! The nodes that the site keeps from being suspended: `SuspendExcNodes`, `SuspendExcParts` and `SuspendExcStates`.
//!
//! Slurm applies these only to its own idle timer, which our partitions turn off, so we apply them to ours.

use std::path::Path;

use super::client::{Client, Error, field};
use super::conf::{INCLUDE_FILE, Site};
use super::nodes::State;
use super::{Settings, hostlist};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exemptions {
    pub sets: Vec<ExemptSet>,
    /// As `sinfo` spells them.
    states: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExemptSet {
    pub hostlist: String,
    /// Only so many of them are kept up.
    pub count: Option<usize>,
}

impl Exemptions {
    /// `ignored` entries of `SuspendExcNodes` are not the site's.
    fn parse(nodes: &str, states: &str, ignored: &[String]) -> Exemptions {
        let set = |entry: &str| {
            let (hostlist, count) = entry.split_once(':').unwrap_or((entry, ""));
            ExemptSet { hostlist: hostlist.to_owned(), count: count.parse().ok().filter(|count| *count > 0) }
        };
        let sets = hostlist::words(nodes).filter(|entry| ignored.iter().all(|ours| ours != entry)).map(set);
        let states = states.split(',').filter(|state| !state.is_empty()).map(str::to_ascii_lowercase);
        Exemptions { sets: sets.collect(), states: states.collect() }
    }

    /// Slurm takes any start of a state's name for that state.
    pub fn covers(&self, state: &State) -> bool {
        self.states.iter().any(|exempt| state.words().any(|word| word.starts_with(exempt)))
    }
}

impl Client {
    /// Our include file lists the static nodes, and that list is out of date from a reload until the next apply.
    fn own_entries(&self) -> Vec<String> {
        let main = self.conf_path();
        let entries = |file: &Path| {
            let site = Site::read(file);
            hostlist::words(site.get("SuspendExcNodes").unwrap_or_default())
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        let (mut ours, theirs) = (entries(&main.with_file_name(INCLUDE_FILE)), entries(&main));
        ours.retain(|entry| !theirs.contains(entry));
        ours
    }

    pub(crate) async fn exemptions(&self, settings: &Settings) -> Result<Exemptions, Error> {
        let value = |key| settings.get(key).filter(|value| *value != "(null)").unwrap_or_default();
        let nodes = value("SuspendExcNodes");
        let ignored = if nodes.is_empty() { Vec::new() } else { self.own_entries() };
        let mut exemptions = Exemptions::parse(nodes, value("SuspendExcStates"), &ignored);
        let partitions = value("SuspendExcParts");
        if !partitions.is_empty() {
            let text = self.run("scontrol", &["-a", "-o", "show", "partitions"]).await?;
            let is_exempt = |line: &&str| {
                field(line, "PartitionName")
                    .is_some_and(|name| partitions.split(',').any(|other| other == name))
            };
            let lists = text.lines().filter(is_exempt).filter_map(|line| field(line, "Nodes"));
            exemptions.sets.extend(lists.map(|list| ExemptSet { hostlist: list.to_owned(), count: None }));
        }
        Ok(exemptions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_states_and_our_own_entries_are_told_apart() {
        let found = Exemptions::parse("c-a-[0-1],c-a-[4,6-9]:2,c-b-3", "DOWN,maint", &["c-a-[0-1]".into()]);
        let sets: Vec<_> = found.sets.iter().map(|set| (set.hostlist.as_str(), set.count)).collect();
        assert_eq!(sets, [("c-a-[4,6-9]", Some(2)), ("c-b-3", None)]);
        let covered =
            ["down+cloud", "idle+maintenance", "idle+drain"].map(|state| found.covers(&State::new(state)));
        assert_eq!(covered, [true, true, false]);
    }
}
