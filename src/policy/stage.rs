//! `[[pool.NAME.stage]]`: the datasets that each of a pool's nodes has.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::kinds::{Section, parsed};
use super::table::{Table, Value};
use super::{Pool, keys};
use crate::time::Span;

pub const MAX_DATASETS: usize = 32;
pub const NAME_RULE: &str = "use up to 63 letters, digits, `_`, `-` and `.`, starting with a letter or digit";
/// Google's limit for an object's name.
const MAX_SOURCE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dataset {
    pub name: String,
    pub source: Source,
    /// How often a running node looks for changes. `None` is only on command.
    pub refresh: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Source {
    /// `prefix` is empty or ends in `/`.
    Bucket {
        bucket: String,
        prefix: String,
    },
    Directory(PathBuf),
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Source, String> {
        if text.len() > MAX_SOURCE_BYTES || text.contains(char::is_control) {
            return Err(format!("use at most {MAX_SOURCE_BYTES} bytes, without control characters"));
        }
        if text.starts_with('/') {
            return Ok(Source::Directory(PathBuf::from(text).components().collect()));
        }
        let rest = text.strip_prefix("gs://").ok_or("give gs://BUCKET/PREFIX/ or an absolute directory")?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let spelt = bucket.starts_with(plain) && bucket.chars().all(|c| plain(c) || "-_.".contains(c));
        if !spelt || bucket.len() > 222 {
            return Err("a bucket's name has lower-case letters, digits, `-`, `_` and `.`".into());
        }
        let slash = if prefix.is_empty() || prefix.ends_with('/') { "" } else { "/" };
        Ok(Source::Bucket { bucket: bucket.into(), prefix: format!("{prefix}{slash}") })
    }
}

impl TryFrom<String> for Source {
    type Error = String;

    fn try_from(text: String) -> Result<Source, String> {
        text.parse()
    }
}

impl From<Source> for String {
    fn from(source: Source) -> String {
        source.to_string()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::Bucket { bucket, prefix } => write!(f, "gs://{bucket}/{prefix}"),
            Source::Directory(path) => path.display().fmt(f),
        }
    }
}

/// Whether `name` may name a dataset or a phase. Such a name is safe as a file's.
pub fn is_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

pub(super) fn read(pool: &mut Pool, pool_table: &mut Table<'_, keys::Pool>) {
    for value in &pool_table.items(keys::Pool::stage) {
        let dataset = read_dataset(value, &pool.datasets);
        pool.datasets.extend(dataset);
    }
    super::agent::read(pool, pool_table);
}

fn read_dataset(value: &Value<'_, Section<keys::Dataset>>, earlier: &[Dataset]) -> Option<Dataset> {
    let mut table = value.table()?;
    let name = table.get(keys::Dataset::name).and_then(|value| {
        let name = value.read()?;
        if earlier.iter().any(|dataset| dataset.name == name) {
            value.error(format!("repeats {name:?}"), "give each dataset of a pool its own name");
        }
        Some(name)
    });
    let source = table.get(keys::Dataset::source).and_then(|value| parsed(&value, str::parse));
    let refresh = table.read(keys::Dataset::refresh);
    table.finish();
    Some(Dataset { name: name?, source: source?, refresh })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::policy::Policy;

    fn pool(rest: &str) -> Result<Pool, String> {
        let text = format!(
            "version = 1\ncluster = 'hpc'\ncloud.project = 'my-project'\n[pool.p]\n\
             machine_type = 'h4d-highmem-192-lssd'\ninstance_template = 't'\nzones = ['us-central1-a']\n\
             node_count_dynamic_max = 232\n{rest}"
        );
        let loaded = Policy::parse(Path::new("test"), &text).map_err(|error| error.to_string())?;
        Ok(loaded.policy.pools[0].clone())
    }

    #[test]
    fn datasets_and_settings_are_read_with_their_defaults() {
        let read = pool(
            "stage = [{name = 'a', source = 'gs://lab/m', refresh = '1h'}, {name = 'b', source = '/nfs/b/'}]\n\
             agent = {tmpdisk = '2T', preempt_signal = 'SIGUSR1'}",
        )
        .unwrap();
        let sources: Vec<_> = read.datasets.iter().map(|dataset| dataset.source.to_string()).collect();
        assert_eq!(sources, ["gs://lab/m/", "/nfs/b"]);
        assert_eq!(
            (read.agent.tmpdisk_gib, read.agent.preempt_signal.as_deref()),
            (Some(2048), Some("USR1"))
        );
        assert_eq!(
            (read.agent.stagger, read.staging_allowance()),
            (Span::from_secs(10), Span::from_hours(1))
        );
        let plain = pool("agent.tmpdisk = true").unwrap();
        assert_eq!((plain.agent.tmpdisk_gib, plain.staging_allowance()), (Some(3650), Span::ZERO));
    }

    #[test]
    fn mistakes_are_refused_with_their_cure() {
        for (text, words) in [
            ("stage = [{name = '../a', source = '/a'}]", "starting with a letter"),
            ("stage = [{name = 'a', source = 's3://a'}]", "gs://BUCKET"),
            ("stage = [{name = 'a', sorce = '/a'}]", "did you mean `source`"),
            ("stage = [{name = 'a', source = '/a'}, {name = 'a', source = '/b'}]", "its own name"),
            ("stage = [{name = 'a', source = '/a'}]\nagent.tmpdisk = true", "needs a size"),
            ("agent.tmpdisk = '9T'", "3650G"),
            ("agent.data_dir = '/'", "directory of its own"),
            ("agent.preempt_signal = 'KILL'", "USR1"),
            ("agent = {stagger = '1h', stage_timeout = '10m'}", "5m"),
        ] {
            let error = pool(text).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
