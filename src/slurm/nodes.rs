//! Reading nodes. A state is a base and a set of flags; a reason is free text and never implies a state.

use std::net::Ipv4Addr;

use super::client::{Client, Error, field};
use super::hostlist;
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Idle,
    /// Allocated, wholly or in part.
    Busy,
    Down,
    Other,
}

/// Such as `idle+cloud+powered_down`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State(String);

/// Nodes with the same state and reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRow {
    /// A hostlist.
    pub nodes: String,
    pub state: State,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeDetail {
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub last_busy: Option<Time>,
    /// By the controller's clock, from the node's uptime.
    pub boot_time: Option<Time>,
}

impl State {
    pub fn new(text: &str) -> State {
        State(text.to_ascii_lowercase())
    }

    pub fn base(&self) -> Base {
        match self.0.split('+').next() {
            Some("idle") => Base::Idle,
            Some("mixed" | "allocated") => Base::Busy,
            Some("down") => Base::Down,
            _ => Base::Other,
        }
    }

    pub fn has(&self, flag: &str) -> bool {
        self.0.split('+').any(|word| word == flag)
    }
}

impl Client {
    /// Every node, grouped, which stays fast with tens of thousands.
    pub async fn nodes(&self) -> Result<Vec<NodeRow>, Error> {
        // A reason may hold newlines and anything that looks like a row, but cannot guess this.
        let marker = format!("|{}|", uuid::Uuid::new_v4().simple());
        let format = format!("NodeList:|,StateComplete:|,Reason:{marker}");
        parse_rows(&self.run("sinfo", &["-a", "-h", "-e", "-O", &format]).await?, &marker)
    }

    pub async fn node_details(&self, names: &[String]) -> Result<Vec<NodeDetail>, Error> {
        let mut details = Vec::new();
        for (list, _) in hostlist::arguments(names) {
            let text = self.run("scontrol", &["-a", "-o", "show", "nodes", &list]).await?;
            details.extend(parse_details(&text));
        }
        Ok(details)
    }
}

fn parse_rows(text: &str, marker: &str) -> Result<Vec<NodeRow>, Error> {
    let bad = |line: &str| Error::Output { program: "sinfo", line: line.chars().take(120).collect() };
    let mut rows: Vec<&str> = text.split(marker).collect();
    // Output that was cut short is no reading.
    if let Some(rest) = rows.pop().filter(|rest| !rest.trim().is_empty()) {
        return Err(bad(rest));
    }
    let parse = |row: &str| {
        let mut fields = row.trim_start().splitn(3, '|');
        let (nodes, state, reason) = (fields.next()?, fields.next()?, fields.next()?);
        let reason = if reason == "none" { "" } else { reason };
        Some(NodeRow {
            nodes: nodes.trim().to_owned(),
            state: State::new(state.trim()),
            reason: reason.to_owned(),
        })
    };
    rows.into_iter().map(|row| parse(row).ok_or_else(|| bad(row))).collect()
}

fn parse_details(text: &str) -> impl Iterator<Item = NodeDetail> {
    text.lines().filter(|line| line.starts_with("NodeName=")).filter_map(|line| {
        let time = |key| field(line, key)?.parse::<u32>().ok().map(|secs| Time::from_secs(secs.into()));
        Some(NodeDetail {
            name: field(line, "NodeName")?.to_owned(),
            address: field(line, "NodeAddr").and_then(|text| text.parse().ok()),
            last_busy: time("LastBusyTime"),
            boot_time: time("BootTime"),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_listings_are_read() {
        for sample in [
            include_str!("../../tests/data/slurm/22.05/sinfo-grouped.txt"),
            include_str!("../../tests/data/slurm/24.11/sinfo-grouped.txt"),
        ] {
            let rows = parse_rows(&sample.replace('\n', "§\n"), "§").unwrap();
            assert_eq!((rows.len(), rows[4].nodes.as_str(), rows[4].reason.as_str()), (9, "n[9-12]", ""));
            assert_eq!(rows[3].state.base(), Base::Down);
            assert!(rows[7].state.has("power_down") && !rows[7].state.has("powered_down"));
        }
    }

    #[test]
    fn fuzz_slurm_nodes() {
        let listing = include_str!("../../tests/data/slurm/22.05/sinfo-grouped.txt").replace('\n', "§\n");
        crate::fuzz::run_on_text("slurm-listings", &[listing], |text| {
            let sound = |row: &NodeRow| hostlist::for_each(&row.nodes, |_| {}).is_ok();
            parse_rows(text, "§").is_ok_and(|rows| rows.iter().all(sound))
        });
        let line = "NodeName=n4 NodeAddr=10.0.0.4 BootTime=1798198000 LastBusyTime=1798198085 Reason=x\n";
        crate::fuzz::run_on_text("slurm-details", &[line], |text| {
            // The engine adds timeouts to these.
            parse_details(text).any(|node| node.last_busy.map(|at| at + crate::time::Span::MAX).is_some())
        });
    }

    #[test]
    fn a_reason_cannot_pose_as_a_row() {
        let rows = parse_rows("n1|idle+drain|two\nn2|idle+powered_down|x§\n", "§").unwrap();
        assert_eq!((rows.len(), rows[0].reason.as_str()), (1, "two\nn2|idle+powered_down|x"));
    }

    #[test]
    fn a_cut_listing_is_an_error() {
        assert!(parse_rows("n1|idle|none§\nn2|id", "§").is_err());
    }

    #[test]
    fn details_come_from_the_first_mention_of_a_key() {
        let line = "NodeName=n4 NodeAddr=10.0.0.4 LastBusyTime=1798198085 Reason=x NodeAddr=1.1.1.1\n";
        let found: Vec<_> = parse_details(line).collect();
        assert_eq!(found[0].address, Some(Ipv4Addr::new(10, 0, 0, 4)));
        assert_eq!(found[0].last_busy, Some(Time::from_secs(1_798_198_085)));
    }
}
