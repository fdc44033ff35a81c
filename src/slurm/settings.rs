//! Slurm's version, and the settings that the running controller really has.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::client::{Client, Error};
use crate::time::Span;

const LOADED_AT: &str = "Configuration data as of";
/// Stands for `INFINITE`.
const NO_TIMEOUT: Span = Span::from_hours(365 * 24);
/// From this number on, Slurm means that there is no limit.
const NO_PROLOG_TIMEOUT: i64 = 65_534;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

/// A version with its third number, which is 0 if none is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub Version, pub u32);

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

impl FromStr for Release {
    type Err = String;

    fn from_str(text: &str) -> Result<Release, String> {
        let third = text.split('.').nth(2).and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
        Ok(Release(text.parse()?, third.and_then(|digits| digits.parse().ok()).unwrap_or(0)))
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

    pub fn release(&self) -> Option<Release> {
        self.get("SLURM_VERSION")?.parse().ok()
    }

    pub fn resume_timeout(&self) -> Option<Span> {
        match self.get("ResumeTimeout")?.split(' ').next()? {
            "INFINITE" => Some(NO_TIMEOUT),
            secs => secs.parse().ok().map(Span::from_secs),
        }
    }

    /// How long a `PrologSlurmctld` may run, if there is a limit.
    pub fn prolog_timeout(&self) -> Option<Span> {
        // From 25.05, Slurm prints the second key only where the prolog's and the epilog's limits are equal.
        let text = self.get("PrologTimeout").or(self.get("PrologEpilogTimeout"))?;
        let secs = text.split(' ').next()?.parse().ok().filter(|secs| *secs < NO_PROLOG_TIMEOUT);
        secs.map(Span::from_secs)
    }

    /// Changes whenever the controller starts.
    pub fn boot_time(&self) -> &str {
        self.get("BOOT_TIME").unwrap_or_default()
    }

    /// Changes whenever the controller starts or is reconfigured.
    pub fn loaded_at(&self) -> &str {
        self.get(LOADED_AT).unwrap_or_default()
    }

    fn parse(text: &str) -> Settings {
        let pair = |line| {
            let loaded_at = str::strip_prefix(line, LOADED_AT).map(|time| (LOADED_AT, time));
            loaded_at.or_else(|| str::split_once(line, " = "))
        };
        let pairs = text.lines().filter_map(pair);
        Settings(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }
}

impl Client {
    /// The installed version. It needs no controller.
    pub async fn version(&self) -> Result<Version, Error> {
        Ok(self.release().await?.0)
    }

    pub(crate) async fn release(&self) -> Result<Release, Error> {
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
        Ok(Settings::parse(&self.run("scontrol", &["show", "config"]).await?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_ordered_by_all_three_numbers() {
        let releases = ["25.11", "slurm-wlm 25.11.2\n", "25.11.3-1", "25.11.10", "26.05.0"];
        let releases = releases.map(|text| text.parse::<Release>().unwrap());
        assert!(releases.is_sorted_by(|a, b| a < b) && releases[2] == Release(Version(25, 11), 3));
    }

    #[test]
    fn timeouts_are_read_as_each_release_prints_them() {
        let old = Settings::parse(
            "Configuration data as of 17\nPrologEpilogTimeout = 65534\nResumeTimeout = 60 sec",
        );
        assert_eq!((old.prolog_timeout(), old.resume_timeout()), (None, Some(Span::from_mins(1))));
        assert_eq!(old.loaded_at(), "17");
        let new = Settings::parse("EpilogTimeout = 65534\nPrologTimeout = 15\nResumeTimeout = INFINITE");
        assert_eq!(
            (new.prolog_timeout(), new.resume_timeout()),
            (Some(Span::from_secs(15)), Some(NO_TIMEOUT))
        );
    }
}
