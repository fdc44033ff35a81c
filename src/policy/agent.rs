//! `[pool.NAME.agent]`: how the agent works on each of a pool's nodes.

use std::path::{Component, PathBuf};

use serde::{Deserialize, Serialize};

use super::health::{self, Health};
use super::kinds::{AbsolutePath, AnyText, Either, Flag};
use super::table::{Table, Value};
use super::{Pool, keys};
use crate::time::Span;

/// Each transfer holds about 1 MiB of buffers.
pub const MAX_PARALLELISM: u32 = 64;
pub const DEFAULT_PARALLELISM: u32 = 16;
pub const GOOGLE_STORAGE: &str = "https://storage.googleapis.com";
/// A file system offers 365 GiB of each 375 of Local SSD.
const USABLE_SHARE: (u64, u64) = (365, 375);
pub(super) const SIGNALS: [&str; 8] = ["HUP", "INT", "QUIT", "USR1", "USR2", "TERM", "URG", "XCPU"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentSettings {
    /// Where Local SSD is mounted.
    pub data_dir: PathBuf,
    /// False leaves the disks alone, and `data_dir` is used as it is.
    pub local_ssd: bool,
    pub parallelism: u32,
    /// The window over which the pool's nodes begin to fetch.
    pub stagger: Span,
    /// For disks, stagger and all datasets together at boot, and for each refresh.
    pub stage_timeout: Span,
    /// The count of the node's `tmpdisk` GRES.
    pub tmpdisk_gib: Option<u64>,
    /// Without `SIG`.
    pub preempt_signal: Option<String>,
    pub storage_endpoint: String,
    /// From the pool's `health` table.
    pub health: Option<Health>,
}

impl Default for AgentSettings {
    fn default() -> Self {
        AgentSettings {
            data_dir: keys::Agent::data_dir.default.0.into(),
            local_ssd: keys::Agent::local_ssd.default.0,
            parallelism: keys::Agent::parallelism.default.0,
            stagger: Span::ZERO,
            stage_timeout: keys::Agent::stage_timeout.default.0,
            tmpdisk_gib: None,
            preempt_signal: None,
            storage_endpoint: keys::Agent::storage_endpoint.default.0.into(),
            health: None,
        }
    }
}

impl Pool {
    /// How much longer than `boot_timeout` a node may take to register.
    pub fn staging_allowance(&self) -> Span {
        let staging = if self.datasets.is_empty() { Span::ZERO } else { self.agent.stage_timeout };
        staging + self.agent.health.as_ref().map_or(Span::ZERO, Health::boot_allowance)
    }

    /// The Local SSDs that come with every machine type that the pool may get.
    pub fn bundled_ssds(&self) -> u32 {
        self.rungs.iter().map(|rung| rung.machine.local_ssds).min().unwrap_or(self.machine.local_ssds)
    }
}

pub fn is_signal(name: &str) -> bool {
    SIGNALS.contains(&name)
}

pub(super) fn read(pool: &mut Pool, pool_table: &mut Table<'_, keys::Pool>) {
    let mut table = pool_table.section(keys::Pool::agent);
    // Nothing for a small pool, then 50 ms a node.
    let stagger = Span::from_millis(50 * i64::from(pool.size().saturating_sub(32))).min(Span::from_mins(1));
    let stage_timeout = table.read(keys::Agent::stage_timeout);
    let data_dir = table.get(keys::Agent::data_dir).and_then(|value| read_data_dir(&value));
    pool.agent = AgentSettings {
        data_dir: data_dir.unwrap_or(keys::Agent::data_dir.default.0.into()),
        local_ssd: table.read(keys::Agent::local_ssd),
        parallelism: table.read(keys::Agent::parallelism),
        stagger: table
            .read(keys::Agent::stagger.at_most(stage_timeout / 2))
            .unwrap_or(stagger.min(stage_timeout / 2)),
        stage_timeout,
        tmpdisk_gib: table.get(keys::Agent::tmpdisk).and_then(|value| read_tmpdisk(&value, pool)),
        preempt_signal: table.read(keys::Agent::preempt_signal).map(str::to_owned),
        storage_endpoint: table.read(keys::Agent::storage_endpoint),
        health: None,
    };
    table.finish();
    pool.agent.health = health::read(pool, pool_table);
}

fn read_data_dir(value: &Value<'_, AbsolutePath>) -> Option<PathBuf> {
    let path = value.read()?;
    if path.parent().is_none() || path.components().any(|part| part == Component::ParentDir) {
        value.error("cannot be a mount point", "give a directory of its own, like \"/mnt/localssd\"");
    }
    Some(path)
}

/// A size, or `true` for all of the machine's own Local SSD.
fn read_tmpdisk(value: &Value<'_, Either<Flag, AnyText>>, pool: &Pool) -> Option<u64> {
    let cure = "give the room that jobs may use, like \"500G\" or \"2T\"";
    let bundled = pool.rungs.iter().map(|rung| u64::from(rung.machine.local_ssds * rung.machine.gib_per_ssd));
    let whole = bundled.min().unwrap_or(0) * USABLE_SHARE.0 / USABLE_SHARE.1;
    let Some(text) = value.as_text() else {
        let wanted = value.first().read()?;
        if wanted && (whole == 0 || !pool.datasets.is_empty()) {
            value.error("needs a size here, as Slurm must know it before the node exists", cure);
        }
        return wanted.then_some(whole);
    };
    let in_unit = |unit, gib: u64| Some(u64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) * gib);
    let gib = in_unit('G', 1).or(in_unit('T', 1024)).filter(|&gib| gib > 0);
    match gib {
        None => value.error(format!("cannot be {text:?}"), cure),
        Some(gib) if whole > 0 && gib > whole => {
            value.error(format!("is more than the machine's {whole}G of Local SSD"), "lower it");
        }
        Some(_) => {}
    }
    gib
}
