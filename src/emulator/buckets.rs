//! What the emulated Cloud Storage holds, and the faults ordered for it. Only live generations are kept.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::body::Bytes;
use serde::{Deserialize, Serialize};

use crate::time::Time;

const MAX_OBJECTS: usize = 2_000_000;
const MAX_FAULTS: usize = 1000;
pub const PAGE_SIZE: usize = 1000;

/// A bucket that serves the files of a directory, which must not change meanwhile.
#[derive(Clone, Debug)]
pub struct BucketSeed {
    pub name: String,
    pub directory: PathBuf,
}

impl std::str::FromStr for BucketSeed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<BucketSeed, Self::Err> {
        let parts = text
            .split_once('=')
            .filter(|(name, directory)| !name.is_empty() && Path::new(directory).is_dir());
        let (name, directory) = parts.ok_or("give NAME=DIR, with a directory that exists")?;
        Ok(BucketSeed { name: name.into(), directory: directory.into() })
    }
}

#[derive(Default)]
pub struct Buckets {
    pub by_name: BTreeMap<String, Bucket>,
    pub counts: Counts,
    faults: VecDeque<Spoil>,
    /// Downloads that are held go on when this rises.
    pub releases: u64,
    last_generation: i64,
}

#[derive(Default, Serialize)]
pub struct Counts {
    pub listings: u64,
    pub downloads: u64,
    pub bytes_downloaded: u64,
    /// Downloads that a `hold` has stopped, at present.
    pub held: u64,
}

#[derive(Default)]
pub struct Bucket {
    pub objects: BTreeMap<String, Arc<Object>>,
    pub access: Access,
    pub page_size: Option<usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    /// Clients that honour `STORAGE_EMULATOR_HOST` send no token.
    #[default]
    Public,
    Token,
    ListOnly,
    Denied,
}

pub struct Object {
    pub content: Content,
    pub size: u64,
    pub crc: u32,
    pub gzip: bool,
    pub generation: i64,
    pub created: Time,
}

pub enum Content {
    Memory(Bytes),
    File(PathBuf),
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum StorageEvent {
    Bucket { name: String, access: Option<Access>, page_size: Option<usize> },
    Download(Spoil),
}

/// What happens to the next `count` downloads of objects whose names contain `object`, after `skip` sound ones.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spoil {
    pub how: How,
    #[serde(default)]
    pub after_bytes: u64,
    #[serde(default)]
    object: String,
    #[serde(default)]
    skip: u32,
    count: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum How {
    Cut,
    Corrupt,
    Hold,
}

impl StorageEvent {
    pub const KINDS: [&str; 2] = ["bucket", "download"];
}

impl Buckets {
    pub fn seeded(seeds: &[BucketSeed]) -> anyhow::Result<Buckets> {
        let mut buckets = Buckets::default();
        for BucketSeed { name, directory } in seeds {
            buckets.by_name.entry(name.clone()).or_default();
            let seeded = buckets.seed(name, directory, "");
            seeded.with_context(|| format!("cannot serve {} as the bucket {name}", directory.display()))?;
        }
        Ok(buckets)
    }

    fn seed(&mut self, bucket: &str, directory: &Path, prefix: &str) -> anyhow::Result<()> {
        for child in fs::read_dir(directory)? {
            let child = child?;
            let (path, kind) = (child.path(), child.file_type()?);
            let name =
                child.file_name().into_string().ok().with_context(|| format!("{path:?} is not UTF-8"))?;
            if kind.is_dir() {
                self.seed(bucket, &path, &format!("{prefix}{name}/"))?;
            } else if kind.is_file() {
                let mut sum = crc32c::Crc32cWriter::new(std::io::sink());
                let size = std::io::copy(&mut File::open(&path)?, &mut sum)?;
                self.put(
                    bucket,
                    format!("{prefix}{name}"),
                    (Content::File(path), size, sum.crc32c()),
                    false,
                )?;
            }
        }
        Ok(())
    }

    pub fn put(
        &mut self,
        bucket: &str,
        name: String,
        (content, size, crc): (Content, u64, u32),
        gzip: bool,
    ) -> anyhow::Result<Arc<Object>> {
        let objects = &mut self.by_name.get_mut(bucket).context("no such bucket")?.objects;
        ensure!(objects.len() < MAX_OBJECTS, "a bucket holds at most {MAX_OBJECTS} objects");
        let created = Time::now();
        self.last_generation = (self.last_generation + 1).max(created.millis() * 1000);
        let object = Arc::new(Object { content, size, crc, gzip, generation: self.last_generation, created });
        objects.insert(name, object.clone());
        Ok(object)
    }

    pub fn apply(&mut self, event: StorageEvent) -> anyhow::Result<()> {
        match event {
            StorageEvent::Bucket { name, access, page_size } => {
                ensure!(
                    page_size.is_none_or(|size| (1..=PAGE_SIZE).contains(&size)),
                    "a page holds 1 to {PAGE_SIZE}"
                );
                let bucket = self.by_name.entry(name).or_default();
                (bucket.access, bucket.page_size) =
                    (access.unwrap_or(bucket.access), page_size.or(bucket.page_size));
            }
            StorageEvent::Download(spoil) => {
                ensure!(self.faults.len() < MAX_FAULTS, "{MAX_FAULTS} faults are waiting; send `release`");
                ensure!(spoil.count != Some(0), "`count` must be at least 1");
                self.faults.push_back(spoil);
            }
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.faults.clear();
        self.releases += 1;
    }

    /// Counts a download, and returns the fault that it meets.
    pub fn begin_download(&mut self, name: &str) -> Option<Spoil> {
        self.counts.downloads += 1;
        let index = self.faults.iter().position(|spoil| name.contains(&spoil.object))?;
        let spoil = &mut self.faults[index];
        match (spoil.skip, spoil.count) {
            (1.., _) => spoil.skip -= 1,
            (0, Some(count @ 2..)) => {
                spoil.count = Some(count - 1);
                return Some(spoil.clone());
            }
            (0, _) => return self.faults.remove(index),
        }
        None
    }
}
