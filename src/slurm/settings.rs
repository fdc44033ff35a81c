//! Slurm's version, and the settings that the running controller really has.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::client::{Client, Error};
use crate::time::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

/// What `scontrol show config` printed.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<String, String>);

impl FromStr for Version {
    type Err = String;

    /// Reads `22.05`, `24.11.5` or `slurm-wlm 22.05.8`.
    fn from_str(text: &str) -> Result<Version, String> {
        let mut numbers = text.split_whitespace().last().unwrap_or_default().split('.').map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(year)), Some(Ok(month))) => Ok(Version(year, month)),
            _ => Err(format!("{text:?} is not a Slurm version; write it like 24.11")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

impl Settings {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn resume_timeout(&self) -> Option<Span> {
        self.get("ResumeTimeout")?.split(' ').next()?.parse().ok().map(Span::from_secs)
    }
}

impl Client {
    /// The installed version. It needs no controller.
    pub async fn version(&self) -> Result<Version, Error> {
        // Given no readable slurm.conf, the client would look for a controller in DNS even for this.
        let stub = tempfile::NamedTempFile::new().and_then(|file| {
            std::fs::write(&file, "ClusterName=version\nSlurmctldHost=localhost\n")?;
            Ok(file)
        });
        let stub = stub.map_err(|source| Error::Spawn { program: "sinfo".into(), source })?;
        let text = self.with_conf(stub.path()).run("sinfo", &["--version"]).await?;
        text.parse().map_err(|_| Error::Output { program: "sinfo", line: text })
    }

    pub async fn settings(&self) -> Result<Settings, Error> {
        let text = self.run("scontrol", &["show", "config"]).await?;
        let pairs = text.lines().filter_map(|line| line.split_once(" = "));
        Ok(Settings(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect()))
    }
}
