//! The cloud file. Every part is optional, and an unknown key is an error with its line.

use std::io::Read;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, de};

use super::{Event, Metric, Recurring, TimedEvent, TimingFile};
use crate::machines::Capacity;
use crate::time::Span;

/// Room for about 50,000 events.
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct CloudFile {
    pub seed: u64,
    pub timing: TimingFile,
    pub faults: Faults,
    pub limits: Limits,
    pub stock: Vec<StockEntry>,
    pub quota: Vec<QuotaEntry>,
    pub reservation: Vec<ReservationEntry>,
    pub template: Vec<TemplateEntry>,
    /// There may be many, and a sweep has a copy of the file for each run.
    pub event: Arc<[TimedEvent]>,
    pub maintenance: Option<Recurring>,
}

impl<'de> Deserialize<'de> for CloudFile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let cloud = CloudFile::deserialize(deserializer)?;
        let is_known = |name: &String| cloud.reservation.iter().any(|entry| entry.name == *name);
        for timed in cloud.event.iter() {
            if let Event::Reservation { name, .. } | Event::Degrade { name, .. } = &timed.event
                && !is_known(name)
            {
                let cause = format!(
                    "an event resizes or degrades the reservation {name:?}, which no [[reservation]] names"
                );
                return Err(de::Error::custom(format!("{cause}; correct the name, or add one")));
            }
        }
        Ok(cloud)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CloudFileError {
    #[error("cannot read the cloud file {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{}: a cloud file may be at most {} MiB; is this the right file?", path.display(), MAX_FILE_BYTES >> 20)]
    TooLarge { path: PathBuf },
    #[error("{}: a cloud file is TOML in UTF-8, and not compressed", path.display())]
    NotText { path: PathBuf },
    #[error("{}:{line}: {message}", path.display())]
    Invalid { path: PathBuf, line: usize, message: String },
}

impl CloudFile {
    pub fn load(path: impl AsRef<Path>) -> Result<CloudFile, CloudFileError> {
        CloudFile::parse(&CloudFile::read(path.as_ref())?, path)
    }

    pub(crate) fn read(path: &Path) -> Result<String, CloudFileError> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| CloudFileError::Unreadable { path: path.into(), cause })?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(CloudFileError::TooLarge { path: path.into() });
        }
        String::from_utf8(bytes).map_err(|_| CloudFileError::NotText { path: path.into() })
    }

    /// `path` only names the text in errors.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<CloudFile, CloudFileError> {
        toml::from_str(text).map_err(|error| {
            let line = line_of(&error, text);
            CloudFileError::Invalid { path: path.as_ref().into(), line, message: error.message().into() }
        })
    }
}

pub(crate) fn line_of(error: &toml::de::Error, text: &str) -> usize {
    let offset = error.span().map_or(0, |span| span.start);
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// A ceiling on the VMs that exist at one time.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StockEntry {
    pub zone: String,
    /// Without it, the ceiling is shared by all capacity outside reservations.
    pub capacity: Option<Capacity>,
    pub machine_type: Option<String>,
    pub count: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuotaEntry {
    pub metric: Metric,
    pub region: String,
    pub limit: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct ReservationEntry {
    pub name: String,
    pub zone: String,
    pub machine_type: String,
    pub count: u32,
    /// The owner, if it is shared from another project.
    pub project: Option<String>,
    /// False lets any matching VM consume it.
    #[serde(default = "yes")]
    pub specific: bool,
    #[serde(default)]
    pub dense: bool,
    /// False makes reading it a 403, while VMs can still consume it.
    #[serde(default = "yes")]
    pub readable: bool,
    /// The name of its own compact placement policy.
    pub placement: Option<String>,
    /// `count` is spread evenly over the sub-blocks.
    #[serde(default)]
    pub blocks: Vec<BlockEntry>,
    /// Makes it a future reservation, delivered this long after the start.
    pub begins: Option<Span>,
    pub ends: Option<Span>,
    #[serde(default)]
    pub calendar: bool,
    /// The name of the future reservation that delivers it, if that is not `name`. Emulator only.
    pub future_name: Option<String>,
    /// If it is not `specific`, only a VM that asks for this platform consumes it. Emulator only.
    pub min_cpu_platform: Option<String>,
    /// How many of its slots are on hosts under repair.
    #[serde(default)]
    pub degraded: u32,
}

pub(super) fn yes() -> bool {
    true
}

impl Default for ReservationEntry {
    fn default() -> ReservationEntry {
        ReservationEntry {
            name: String::new(),
            zone: String::new(),
            machine_type: String::new(),
            count: 0,
            project: None,
            specific: true,
            dense: false,
            readable: true,
            placement: None,
            blocks: Vec::new(),
            begins: None,
            ends: None,
            calendar: false,
            future_name: None,
            min_cpu_platform: None,
            degraded: 0,
        }
    }
}

impl<'de> Deserialize<'de> for ReservationEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entry = ReservationEntry::deserialize(deserializer)?;
        let problem = match entry.ends {
            Some(ends) if ends <= entry.begins.unwrap_or_default() => "`ends` must come after `begins`",
            None if entry.calendar => "a calendar reservation needs `ends`",
            _ => return Ok(entry),
        };
        Err(de::Error::custom(format!("reservation `{}`: {problem}", entry.name)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BlockEntry {
    pub name: String,
    #[serde(default)]
    pub sub_blocks: Vec<String>,
}

/// Changes one of the policy's instance templates or, with `machine_type`, adds one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TemplateEntry {
    pub name: String,
    pub machine_type: Option<String>,
    pub threads_per_core: Option<u32>,
    pub visible_cores: Option<u32>,
    pub rdma_zone: Option<String>,
    #[serde(default)]
    pub never_boots: bool,
    /// The template does not exist, though the policy names it.
    #[serde(default)]
    pub missing: bool,
}

/// A probability.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Fraction(pub f64);

impl TryFrom<f64> for Fraction {
    type Error = String;

    fn try_from(value: f64) -> Result<Fraction, String> {
        let valid = (0.0..=1.0).contains(&value);
        valid
            .then_some(Fraction(value))
            .ok_or_else(|| format!("{value} is not a fraction; write 0.1 for 10%"))
    }
}

/// Seeded misbehaviour. By default there is none.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// The mean time for which a Spot VM runs before it is preempted.
    pub spot_lifetime: Option<Span>,
    /// The mean time for which any VM runs before its host fails.
    pub vm_lifetime: Option<Span>,
    /// Boots that never finish.
    pub never_boots: Fraction,
    /// For how long after its creation listings may be wrong about a VM.
    pub listing_lag: Span,
    pub listing_omits: Fraction,
    pub listing_omits_address: Fraction,
    /// VMs of a failed creation that are listed until the operation ends.
    pub doomed_listed: Fraction,
    /// Calls that get a 503 and do nothing.
    pub api_errors: Fraction,
    /// Mutations that take place and then get a 503.
    pub lost_replies: Fraction,
    /// Failed creations that are refused at once instead of through their operation.
    pub immediate_errors: Fraction,
    /// Missed minimum counts that do not say why.
    pub cause_missing: Fraction,
    /// Deletes of a VM still being created that are refused as not ready.
    pub busy_deletes: Fraction,
    /// Cancellations of a resize request that are overtaken by its grant.
    pub grant_races_cancel: Fraction,
    /// Notices of maintenance give only `startTimeWindow`, as they once did. Emulator only.
    pub older_maintenance_shape: bool,
    /// Every listing begins with a page that holds only a token. Emulator only.
    pub empty_pages: bool,
    /// An operation's `wait` answers at once, finished or not. Emulator only.
    pub early_waits: bool,
    /// The insert of a flex-start VM ends when the VM is queued, not when it runs.
    pub early_inserts: bool,
}

impl Default for Faults {
    fn default() -> Faults {
        let never = Fraction(0.0);
        Faults {
            spot_lifetime: None,
            vm_lifetime: None,
            never_boots: never,
            listing_lag: Span::from_secs(90),
            listing_omits: never,
            listing_omits_address: never,
            doomed_listed: never,
            api_errors: never,
            lost_replies: never,
            immediate_errors: never,
            cause_missing: never,
            busy_deletes: never,
            grant_races_cancel: never,
            older_maintenance_shape: false,
            empty_pages: false,
            early_waits: false,
            early_inserts: false,
        }
    }
}

/// The API's own limits. Rates are unlimited unless set, and only the emulator applies them.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub reads_per_minute: Option<u32>,
    pub writes_per_minute: Option<u32>,
    /// The most items on one page of a listing.
    pub page_size: Option<NonZeroU32>,
    pub concurrent_operations: Option<u32>,
    /// Unfinished bulk creates. Google allows 10.
    pub bulk_operations: Option<u32>,
    /// Calls to `bulkInsert` in any second. Google allows 20.
    pub bulk_per_second: Option<u32>,
    /// How long a finished operation, and with it its request id, is remembered.
    pub keep_operations: Span,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            reads_per_minute: None,
            writes_per_minute: None,
            page_size: None,
            concurrent_operations: None,
            bulk_operations: None,
            bulk_per_second: None,
            keep_operations: Span::from_hours(1),
        }
    }
}
