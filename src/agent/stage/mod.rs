//! Staging: makes a directory a complete copy of a source, or leaves it as it was.

mod access;
mod bucket;
mod directory;
mod entry;
mod manifest;
mod plan;
mod store;
mod transfer;
mod verify;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use serde::Serialize;

pub use access::Access;
pub(super) use store::{Store, check_ours};

use self::bucket::Bucket;
use self::directory::Directory;
use self::entry::Entry;
use self::manifest::Manifest;
use super::fault::{Cause, Result, warn_of};
use super::files;
use crate::policy::stage::Source;

/// What one ranged read fetches, and so the most that one transfer loses when it is killed.
pub const CHUNK_BYTES: u64 = 16 << 20;
/// A source that changed, or a bad checksum, sends staging back to the listing this many times in all.
const ATTEMPTS: u32 = 3;

#[derive(Clone)]
pub struct Options {
    pub parallelism: u32,
    pub endpoint: String,
    pub access: Access,
    /// How long Cloud Storage may fail without a break.
    pub patience: Duration,
    /// Read back what is on disk, even if the machine has not restarted.
    pub verify: bool,
    /// A wait before fetching, if there is anything to fetch.
    pub delay: Duration,
    pub deadline: Option<Instant>,
}

/// Bytes of the dataset that are in place, for another thread to show.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    fetched: AtomicU64,
}

impl Progress {
    pub fn done_and_total(&self) -> (u64, u64) {
        let total = self.total.load(Relaxed);
        (self.done.load(Relaxed).min(total), total)
    }
}

/// Sizes are as the source stores them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    /// A digest of the listing, so equal on nodes that hold the same data.
    pub version: String,
    pub changed: bool,
    pub files: u64,
    pub bytes: u64,
    pub fetched_files: u64,
    pub fetched_bytes: u64,
    /// Files that had been staged, but were found missing or altered.
    pub damaged_files: u64,
}

enum Reader {
    Bucket(Box<Bucket>),
    Directory(Directory),
}

/// A version on disk.
struct Version {
    tree: PathBuf,
    manifest: Manifest,
}

impl Options {
    fn check_deadline(&self) -> Result<()> {
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Cause::Timeout.because("staging ran out of time; raise stage_timeout"));
        }
        Ok(())
    }
}

impl Reader {
    fn new(source: &Source, store: &Store, options: &Options) -> Result<Reader> {
        store.check_place()?;
        Ok(match source {
            Source::Bucket { bucket, prefix } => {
                let Options { endpoint, access, patience, .. } = options;
                Reader::Bucket(Box::new(Bucket::new(bucket, prefix, endpoint, access, *patience)?))
            }
            Source::Directory(path) => {
                let place = store.home().ancestors().skip(1).find_map(|parent| parent.canonicalize().ok());
                if place.zip(path.canonicalize().ok()).is_some_and(|(place, path)| place.starts_with(path)) {
                    return Err(Cause::Config.because(format!("cannot stage {path:?} into itself")));
                }
                Reader::Directory(Directory(path.clone()))
            }
        })
    }

    fn list(&self, found: &mut dyn FnMut(Entry) -> Result<()>) -> Result<()> {
        match self {
            Reader::Bucket(bucket) => bucket.list(found),
            Reader::Directory(directory) => directory.list(found),
        }
    }
}

impl Version {
    /// A version that is on disk and came from `source`.
    fn open(store: &Store, number: u64, source: &Source) -> Result<Option<Version>> {
        let Some(manifest) = Manifest::open(&store.manifest(number)) else { return Ok(None) };
        let (tree, same) = (store.tree(number), manifest.note("source")? == Some(source.to_string()));
        Ok((same && tree.is_dir()).then_some(Version { tree, manifest }))
    }

    fn create(store: &Store, number: u64, source: &Source) -> Result<Version> {
        store.discard(number)?;
        let (tree, manifest) = (store.tree(number), Manifest::create(&store.manifest(number))?);
        files::make_dir(&tree, 0o700)?;
        manifest.set_note("source", &source.to_string())?;
        manifest.set_note("boot", &files::boot_id()?)?;
        Ok(Version { tree, manifest })
    }
}

/// Makes `directory` show the present content of `source`. A failure leaves no unfinished version, unless it can be resumed.
pub fn stage(source: &Source, directory: &Path, options: &Options, progress: &Progress) -> Result<Outcome> {
    let store = Store::new(directory)?;
    let reader = Reader::new(source, &store, options)?;
    let _lock = store.lock()?;
    let resumed = store.tree(store.next()).exists();
    update(source, &reader, &store, options, progress).map_err(|fault| {
        // An outage or a time limit only interrupts a transfer, as a kill does, and the next run resumes it.
        let begun = resumed || progress.fetched.load(Relaxed) > 0;
        if begun && matches!(fault.cause, Cause::Unreachable | Cause::Timeout) {
            return fault.cause.because(format!("{fault}; the next run resumes from {:?}", store.home()));
        }
        warn_of(store.abandon());
        fault
    })
}

/// The caller holds the store's lock.
fn update(
    source: &Source,
    reader: &Reader,
    store: &Store,
    options: &Options,
    progress: &Progress,
) -> Result<Outcome> {
    store.collect()?;
    let current = store.current();
    let mut base = current.map(|number| Version::open(store, number, source)).transpose()?.flatten();
    let mut damaged_files = 0;
    match &base {
        Some(base) if options.verify || base.manifest.note("boot")? != Some(files::boot_id()?) => {
            damaged_files = verify::contents(base, options)?;
            if damaged_files > 0 {
                store.withdraw()?;
            }
        }
        None if options.verify => store.withdraw()?,
        _ => {}
    }
    let number = store.next();
    let mut work = match Version::open(store, number, source)? {
        Some(work) => {
            files::set_mode(&work.tree, 0o700)?;
            verify::unfinished(&work, options)?;
            work
        }
        None => Version::create(store, number, source)?,
    };
    let mut outcome = build(source, reader, (&mut work, base.as_mut()), options, progress)?;
    drop((work, base));
    match current.filter(|_| !outcome.changed) {
        Some(current) => {
            store.discard(number)?;
            store.publish(current)?;
        }
        None => store.publish(number)?,
    }
    store.collect()?;
    (outcome.damaged_files, outcome.fetched_bytes) = (damaged_files, progress.fetched.load(Relaxed));
    Ok(outcome)
}

fn build(
    source: &Source,
    reader: &Reader,
    (work, mut base): (&mut Version, Option<&mut Version>),
    options: &Options,
    progress: &Progress,
) -> Result<Outcome> {
    let (mut attempts, mut delay, mut fetched_files) = (0, options.delay, 0);
    loop {
        attempts += 1;
        let mut attempt = || {
            plan::list(source, reader, &work.manifest, Some(&work.tree), options)?;
            let outcome = plan::compare(&work.manifest, base.as_deref())?;
            progress.total.store(outcome.bytes, Relaxed);
            progress.done.store(outcome.bytes - outcome.fetched_bytes, Relaxed);
            fetched_files = fetched_files.max(outcome.fetched_files);
            if outcome.changed {
                check_room(&work.tree, outcome.fetched_bytes)?;
                if outcome.fetched_files > 0 {
                    std::thread::sleep(std::mem::take(&mut delay));
                }
                transfer::run(reader, work, base.as_deref_mut(), options, progress)?;
            }
            Ok(Outcome { fetched_files, ..outcome })
        };
        let result: Result<Outcome> = attempt();
        match result {
            Err(fault)
                if attempts < ATTEMPTS && matches!(fault.cause, Cause::Checksum | Cause::SourceChanged) => {}
            result => return result,
        }
    }
}

fn check_room(tree: &Path, needed: u64) -> Result<()> {
    let free = files::free_bytes(tree)?;
    if needed > free {
        let (needed, free) = (HumanBytes(needed), HumanBytes(free));
        let message = format!("the disk is too full: {needed} must be fetched, and {free} is free");
        return Err(Cause::DiskFull.because(format!("{message}; stage less, or add disks")));
    }
    Ok(())
}

/// What [`stage`] would fetch, were nothing on disk damaged or half fetched. Changes nothing.
pub fn preview(source: &Source, directory: &Path, options: &Options) -> Result<Outcome> {
    let store = Store::new(directory)?;
    let reader = Reader::new(source, &store, options)?;
    let _lock = store.current().map(|_| store.lock()).transpose()?;
    let base = store.current().map(|number| Version::open(&store, number, source)).transpose()?.flatten();
    let manifest = Manifest::create(Path::new(""))?;
    plan::list(source, &reader, &manifest, None, options)?;
    plan::compare(&manifest, base.as_ref())
}
