//! A directory as a source. Links are copied, never followed, and a file that changes while read is refused.

use std::fs::{self, DirEntry, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rustix::fs::{Mode, OFlags};

use super::entry::{Entry, Kind, check_length};
use crate::agent::fault::{Cause, Fault, Result};

/// Each level of a walk holds a directory open.
const MAX_DEPTH: usize = 128;
/// On NFS each `stat` may be a round trip, so this many are asked for together.
const STAT_BATCH: usize = 512;

pub struct Directory(pub PathBuf);

impl Directory {
    pub fn list(&self, found: &mut dyn FnMut(Entry) -> Result<()>) -> Result<()> {
        let missing = |why: &dyn std::fmt::Display| {
            Cause::MissingSource.because(format!("cannot stage {:?}: {why}; is it mounted?", self.0))
        };
        let top = fs::metadata(&self.0).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => missing(&error),
            _ => unreadable(&self.0, &error),
        })?;
        if !top.is_dir() {
            return Err(missing(&"it is not a directory"));
        }
        found(describe(PathBuf::new(), Kind::Directory, &top))?;
        self.walk(Path::new(""), 0, found)
    }

    fn walk(&self, within: &Path, depth: usize, found: &mut dyn FnMut(Entry) -> Result<()>) -> Result<()> {
        let path = self.0.join(within);
        if depth > MAX_DEPTH {
            return Err(Cause::BadName.because(format!("{path:?} is over {MAX_DEPTH} directories deep")));
        }
        let mut children = fs::read_dir(&path).map_err(|error| unreadable(&path, &error))?;
        loop {
            let batch: io::Result<Vec<DirEntry>> = children.by_ref().take(STAT_BATCH).collect();
            let batch = batch.map_err(|error| unreadable(&path, &error))?;
            if batch.is_empty() {
                return Ok(());
            }
            let facts: Vec<_> = batch.par_iter().with_min_len(32).map(DirEntry::metadata).collect();
            for (child, facts) in batch.iter().zip(facts) {
                let facts = facts.map_err(|error| unreadable(&child.path(), &error))?;
                let kind = match facts.file_type() {
                    kind if kind.is_dir() => Kind::Directory,
                    kind if kind.is_file() => Kind::File,
                    kind if kind.is_symlink() => Kind::Link,
                    // Sockets, pipes and devices hold no data.
                    _ => continue,
                };
                let entry = describe(within.join(child.file_name()), kind, &facts);
                check_length(&entry)?;
                let below = (kind == Kind::Directory).then(|| entry.path.clone());
                found(entry)?;
                if let Some(below) = below {
                    self.walk(&below, depth + 1, found)?;
                }
            }
        }
    }

    pub fn read(
        &self,
        entry: &Entry,
        (mut start, end): (u64, u64),
        buffer: &mut [u8],
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let path = self.0.join(&entry.path);
        let fault = |error: io::Error| unreadable(&path, &error);
        // It may have become a link or a pipe since it was listed.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, Mode::empty()).map_err(|e| fault(e.into()))?);
        while start < end {
            let length = (end - start).min(buffer.len() as u64) as usize;
            file.read_exact_at(&mut buffer[..length], start).map_err(fault)?;
            sink(&buffer[..length])?;
            start += length as u64;
        }
        if stamp(&file.metadata().map_err(fault)?) == entry.stamp { Ok(()) } else { Err(changed(&path)) }
    }

    pub fn link_target(&self, entry: &Entry) -> Result<PathBuf> {
        let path = self.0.join(&entry.path);
        fs::read_link(&path).map_err(|error| unreadable(&path, &error))
    }
}

fn describe(path: PathBuf, kind: Kind, facts: &Metadata) -> Entry {
    // The copy belongs to whoever stages it. Others keep what they could read, and nobody may write.
    let mode = facts.mode() & 0o555;
    let group = Some(facts.gid());
    if kind == Kind::Directory {
        return Entry { mode: mode | 0o700, group, ..Entry::directory(path) };
    }
    let modified_ns =
        facts.mtime().checked_mul(1_000_000_000).and_then(|ns| ns.checked_add(facts.mtime_nsec()));
    let size = if kind == Kind::File { facts.len() } else { 0 };
    Entry { path, kind, size, stamp: stamp(facts), crc: None, mode: mode | 0o400, group, modified_ns }
}

/// The change time catches an edit that keeps the size and puts the modification time back.
fn stamp(facts: &Metadata) -> String {
    format!("{}:{}:{}.{}", facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec())
}

fn changed(path: &Path) -> Fault {
    Cause::SourceChanged.because(format!("{path:?} changed while it was staged; stage it when it is at rest"))
}

fn unreadable(path: &Path, error: &io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof | io::ErrorKind::StaleNetworkFileHandle => {
            changed(path)
        }
        io::ErrorKind::PermissionDenied => Cause::Denied
            .because(format!("reading {path:?} was denied; make it readable (NFS may treat root as nobody)")),
        _ => Cause::Unreachable.because(format!("cannot read {path:?}: {error}")),
    }
}
