//! `[pool.NAME.health]`: what the agent checks on a node before it lets jobs onto it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::kinds::Section;
use super::table::{Table, Value};
use super::{Pool, keys};
use crate::time::Span;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// The least number of GPUs that the VM has. With none, they are not checked.
    pub gpus: u32,
    pub rdma: bool,
    pub local_ssd: bool,
    pub mounts: Vec<PathBuf>,
    pub commands: Vec<SiteCheck>,
    /// For each built-in check.
    pub timeout: Span,
    /// Between the checks of an idle node.
    pub interval: Span,
    /// For how long a bad reading at boot is tried again.
    pub settle: Span,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteCheck {
    pub name: String,
    /// The program and its arguments.
    pub run: Vec<String>,
    pub timeout: Span,
}

impl Health {
    /// The longest that a boot waits for a verdict: a last round of checks may begin as `settle` ends.
    pub fn boot_allowance(&self) -> Span {
        let built_in = [self.gpus > 0, self.rdma, self.local_ssd].into_iter().filter(|&on| on).count();
        let timeouts = std::iter::repeat_n(self.timeout, built_in + self.mounts.len());
        timeouts
            .chain(self.commands.iter().map(|check| check.timeout))
            .fold(self.settle, |sum, one| sum + one)
    }
}

/// `None` if the pool has no such table. It needs the pool's ladder and `agent` table to have been read.
pub(super) fn read(pool: &Pool, table: &mut Table<'_, keys::Pool>) -> Option<Health> {
    let mut table = table.get(keys::Pool::health)?.table()?;
    let gpus = pool.rungs.iter().map(|rung| rung.machine.gpus).min().unwrap_or(pool.machine.gpus);
    if let Some(value) = table.get(keys::Health::gpus).filter(|value| gpus == 0 && value.read() == Some(true))
    {
        value
            .error("is true, but not every machine of the pool has GPUs", "remove it, or set `machine.gpus`");
    }
    let timeout = table.read(keys::Health::timeout);
    let (mounts, commands) = (table.items(keys::Health::mounts), table.items(keys::Health::commands));
    let health = Health {
        gpus: if gpus > 0 && table.read(keys::Health::gpus).unwrap_or(true) { gpus } else { 0 },
        rdma: table.read(keys::Health::rdma).unwrap_or(pool.rdma),
        local_ssd: table
            .read(keys::Health::local_ssd)
            .unwrap_or(pool.agent.local_ssd && pool.bundled_ssds() > 0),
        mounts: mounts.iter().filter_map(Value::read).collect(),
        commands: commands.iter().filter_map(|value| read_check(value, timeout)).collect(),
        timeout,
        interval: table.read(keys::Health::interval),
        settle: table.read(keys::Health::settle),
    };
    table.finish();
    Some(health)
}

fn read_check(value: &Value<'_, Section<keys::SiteCheck>>, usual_timeout: Span) -> Option<SiteCheck> {
    let mut table = value.table()?;
    let name = table.read(keys::SiteCheck::name);
    let run = table.read(keys::SiteCheck::run);
    let timeout = table.read(keys::SiteCheck::timeout).unwrap_or(usual_timeout);
    table.finish();
    Some(SiteCheck { name: name?, run: run?, timeout })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Policy;

    fn pool(machine_type: &str, rest: &str) -> Result<Pool, String> {
        let text = format!(
            "version = 1\ncluster = 'hpc'\ncloud.project = 'my-project'\n[pool.p]\ninstance_template = 't'\n\
             machine_type = '{machine_type}'\nzones = ['us-central1-a']\nnode_count_static = 1\n{rest}"
        );
        Ok(Policy::parse("test".as_ref(), &text).map_err(|error| error.to_string())?.policy.pools.remove(0))
    }

    #[test]
    fn an_empty_table_checks_the_hardware_that_the_pool_has_and_lengthens_its_boots() {
        let checked = pool("a3-highgpu-8g", "health = {}").unwrap();
        let health = checked.agent.health.as_ref().unwrap();
        assert_eq!((health.gpus, health.rdma, health.local_ssd), (8, false, true));
        let plain = pool("a3-highgpu-8g", "").unwrap();
        assert_eq!(checked.boot_allowance() - plain.boot_allowance(), Span::from_mins(6));
    }

    #[test]
    fn mistakes_are_refused_with_their_cure() {
        for (text, words) in [
            ("health.gpus = true", "not every machine"),
            ("health.mounts = ['home']", "absolute path"),
            ("health.commands = [{name = 'a', run = '/bin/true'}]", "square brackets"),
            ("health.commands = [{name = 'a', run = ['nhc -t 30']}]", "absolute path"),
            ("health.intervall = '1m'", "did you mean `interval`"),
        ] {
            let error = pool("c2-standard-8", text).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
