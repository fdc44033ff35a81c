//! Which of a cluster's controllers is in charge.
//!
//! A backup on standby answers a ping and refuses all else, and Slurm's clients move on to the next
//! controller by themselves. So each is asked alone, through a slurm.conf that names no other.

use std::fmt::Write;
use std::path::PathBuf;

use super::client::Client;
use super::conf::Site;
use crate::names::without_domain;

/// What a client needs in order to be heard.
const CONNECTION_KEYS: [&str; 12] = [
    "ClusterName",
    "SlurmUser",
    "SlurmctldPort",
    "PluginDir",
    "AuthType",
    "AuthInfo",
    "CredType",
    "HashPlugin",
    "TLSType",
    "TLSParameters",
    "CommunicationParameters",
    "MessageTimeout",
];

/// The `SlurmctldHost` lines of slurm.conf, in their order of precedence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controllers {
    lines: Vec<String>,
    connection: String,
    /// Slurm's `StateSaveLocation`, which all of them must see.
    pub state_location: Option<PathBuf>,
}

impl Controllers {
    pub fn of(site: &Site) -> Controllers {
        let mut connection = String::new();
        for (key, value) in CONNECTION_KEYS.iter().filter_map(|key| Some((key, site.get(key)?))) {
            let _ = writeln!(connection, "{key}={value}");
        }
        let state_location = site.get("StateSaveLocation").map(PathBuf::from);
        Controllers { lines: site.all("SlurmctldHost").to_vec(), connection, state_location }
    }

    pub fn count(&self) -> usize {
        self.lines.len()
    }

    /// A line reads `NAME` or `NAME(ADDRESS)`.
    pub fn name(&self, position: usize) -> &str {
        self.lines[position].split('(').next().unwrap_or_default()
    }

    /// The position of the machine with this host name, by slurmctld's own rule.
    pub fn position_of(&self, host: &str) -> Option<usize> {
        let names = [host, without_domain(host), "localhost"];
        (0..self.count()).find(|at| self.name(*at).split(',').any(|name| names.contains(&name)))
    }

    /// The controller that is in charge, or is about to be, as the one at `own` sees it.
    pub async fn in_charge(&self, client: &Client, own: usize) -> Option<usize> {
        for (position, line) in self.lines.iter().enumerate() {
            let stub = tempfile::NamedTempFile::new().ok()?;
            std::fs::write(&stub, format!("{}SlurmctldHost={line}\n", self.connection)).ok()?;
            let alone = client.with_conf(stub.path());
            if !alone.run("scontrol", &["ping"]).await.is_ok_and(|text| text.contains(" is UP")) {
                continue;
            }
            // One of higher rank takes control when it starts.
            if position < own || alone.run("scontrol", &["show", "licenses"]).await.is_ok() {
                return Some(position);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_found_by_its_short_or_long_name() {
        let dir = tempfile::tempdir().unwrap();
        let conf = dir.path().join("slurm.conf");
        std::fs::write(&conf, "SlurmctldHost=ctl-0(10.0.0.2) # main\nInclude more.conf\n").unwrap();
        std::fs::write(dir.path().join("more.conf"), "slurmctldhost=ctl-1.lab\n").unwrap();
        let controllers = Controllers::of(&Site::read(&conf));
        let found = ["ctl-0.lab", "ctl-1.lab", "ctl-1", "login"].map(|host| controllers.position_of(host));
        assert_eq!(found, [Some(0), Some(1), None, None]);
    }
}
