//! Fills a version's tree. Each worker records what it has fetched before it takes more.
//!
//! A file is never written through an existing name unless chunks of it are recorded: that name could be
//! a hard link into a published version.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use flate2::write::MultiGzDecoder;

use super::entry::{Entry, Kind};
use super::manifest::{Row, Stored};
use super::verify::link_summary;
use super::{CHUNK_BYTES, Options, Progress, Reader, Version, plan};
use crate::agent::fault::{At, Cause, Fault, Result};
use crate::agent::files;

pub const BUFFER_BYTES: usize = 256 << 10;
/// Small files of a directory go this many to a task, so that workers seldom meet in one directory.
const BATCH_FILES: usize = 128;

enum Task {
    Whole(Vec<Row>),
    Chunk(Arc<Large>, u64),
}

enum Done {
    Whole(Vec<(i64, Stored)>),
    Chunk(Arc<Large>, u64, u32),
}

/// A file that is fetched in chunks.
struct Large {
    row: Row,
    file: File,
    /// The kernel lets one thread at a time write to a file, and the others would spin.
    turn: Mutex<()>,
}

/// What is left to do. It alone touches the manifests.
struct Queue<'a> {
    work: &'a mut Version,
    base: Option<&'a mut Version>,
    batch_files: usize,
    open_files: usize,
    rows: VecDeque<Row>,
    last_id: i64,
    /// Files that take turns, each with the starts of its chunks that no worker has taken.
    chunks: Vec<(Arc<Large>, VecDeque<u64>)>,
    /// Chunks not yet recorded, by file.
    missing: BTreeMap<i64, usize>,
}

struct Workers<'a> {
    reader: &'a Reader,
    tree: &'a Path,
    options: &'a Options,
    progress: &'a Progress,
    fault: OnceLock<Fault>,
}

pub fn run(
    reader: &Reader,
    work: &mut Version,
    base: Option<&mut Version>,
    options: &Options,
    progress: &Progress,
) -> Result<()> {
    let tree = work.tree.clone();
    let mut top = Entry::directory(Default::default());
    work.manifest.each_directory(|entry| {
        if entry.path.as_os_str().is_empty() {
            top = entry;
            return Ok(());
        }
        files::make_dir(&tree.join(&entry.path), 0o700)?;
        open_directory(&tree.join(&entry.path), &entry)
    })?;
    let batch_files = if matches!(reader, Reader::Directory(_)) { BATCH_FILES } else { 1 };
    let open_files = options.parallelism as usize;
    let (rows, chunks, missing) = Default::default();
    let queue = Mutex::new(Queue { work, base, batch_files, open_files, rows, last_id: 0, chunks, missing });
    let workers = Workers { reader, tree: &tree, options, progress, fault: OnceLock::new() };
    std::thread::scope(|scope| {
        for _ in 0..options.parallelism {
            scope.spawn(|| workers.work(&queue).map_err(|fault| workers.fault.set(fault)));
        }
    });
    // The top directory kept everyone out until now.
    workers.fault.into_inner().map_or_else(|| open_directory(&tree, &top), Err)
}

impl Queue<'_> {
    fn next(&mut self) -> Result<Option<Task>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < self.batch_files && bytes < CHUNK_BYTES && self.chunks.len() < self.open_files {
            if self.rows.is_empty() {
                self.refill()?;
            }
            let Some(row) = self.rows.pop_front() else { break };
            if row.entry.kind == Kind::File && row.entry.size > CHUNK_BYTES {
                self.split(row)?;
            } else {
                bytes += row.entry.size;
                batch.push(row);
            }
        }
        if batch.is_empty() {
            return Ok(self.next_chunk());
        }
        Ok(Some(Task::Whole(batch)))
    }

    /// From the file with the largest share left, so that the biggest is not written alone at the end.
    fn next_chunk(&mut self) -> Option<Task> {
        let left = |(large, starts): &(Arc<Large>, VecDeque<u64>)| {
            starts.len() as f64 / large.row.entry.size.div_ceil(CHUNK_BYTES) as f64
        };
        let index = (0..self.chunks.len())
            .min_by(|&a, &b| left(&self.chunks[b]).total_cmp(&left(&self.chunks[a])))?;
        let (large, starts) = &mut self.chunks[index];
        let task = Task::Chunk(large.clone(), starts.pop_front()?);
        if starts.is_empty() {
            self.chunks.remove(index);
        }
        Some(task)
    }

    /// Finds more rows to fetch, if there are any, and links those that the version before has.
    fn refill(&mut self) -> Result<()> {
        let (Version { tree, manifest }, base) = (&*self.work, self.base.as_deref());
        while self.rows.is_empty() {
            let page = manifest.page(self.last_id)?;
            let Some(last) = page.last() else { break };
            self.last_id = last.id;
            manifest.together(|| {
                for row in
                    page.into_iter().filter(|row| row.entry.kind != Kind::Directory && row.stored.is_none())
                {
                    if let Some((base, stored)) = base.zip(plan::reusable(base, &row.entry)?) {
                        let path = tree.join(&row.entry.path);
                        files::remove(&path)?;
                        // If someone has removed the old file, it is fetched like any other.
                        if fs::hard_link(base.tree.join(&row.entry.path), &path).is_ok() {
                            manifest.set_stored(row.id, Some(stored))?;
                            continue;
                        }
                    }
                    self.rows.push_back(row);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn split(&mut self, row: Row) -> Result<()> {
        let (path, held) = (self.work.tree.join(&row.entry.path), self.work.manifest.chunks(row.id)?);
        let file = if held.is_empty() {
            create(&path)?
        } else {
            files::set_mode(&path, 0o600)?;
            File::options().write(true).open(&path).at(&path)?
        };
        let starts = (0..row.entry.size).step_by(CHUNK_BYTES as usize);
        let large = Arc::new(Large { row, file, turn: Mutex::default() });
        let wanted: VecDeque<u64> =
            starts.filter(|start| held.binary_search_by_key(start, |chunk| chunk.0).is_err()).collect();
        if wanted.is_empty() {
            return self.finish(&large);
        }
        self.missing.insert(large.row.id, wanted.len());
        self.chunks.push((large, wanted));
        Ok(())
    }

    fn record(&mut self, done: Done) -> Result<()> {
        let manifest = &self.work.manifest;
        match done {
            Done::Whole(files) => manifest.together(|| {
                files.iter().try_for_each(|&(id, stored)| manifest.set_stored(id, Some(stored)))
            }),
            Done::Chunk(large, start, crc) => {
                manifest.add_chunk(large.row.id, start, crc)?;
                let missing =
                    self.missing.entry(large.row.id).and_modify(|missing| *missing -= 1).or_default();
                if *missing > 0 {
                    return Ok(());
                }
                self.missing.remove(&large.row.id);
                self.finish(&large)
            }
        }
    }

    fn finish(&self, Large { row, file, .. }: &Large) -> Result<()> {
        let (manifest, size) = (&self.work.manifest, row.entry.size);
        let crc = combine(&manifest.chunks(row.id)?, size);
        let checked = check(&row.entry, crc);
        if checked.is_ok() {
            seal(file, &row.entry).at(&row.entry.path)?;
            manifest.set_stored(row.id, Some(Stored { size, crc }))?;
        }
        manifest.drop_chunks(row.id)?;
        checked
    }
}

impl Workers<'_> {
    fn work(&self, queue: &Mutex<Queue<'_>>) -> Result<()> {
        let (mut buffer, mut done) = (vec![0; BUFFER_BYTES], None);
        loop {
            let task = {
                let mut queue = queue.lock().expect("no holder panics");
                done.map_or(Ok(()), |done| queue.record(done))?;
                if self.fault.get().is_some() { None } else { queue.next()? }
            };
            done = Some(match task {
                None => return Ok(()),
                Some(Task::Whole(rows)) => {
                    let fetch = |row: &Row| Ok((row.id, self.whole(&row.entry, &mut buffer)?));
                    Done::Whole(rows.iter().map(fetch).collect::<Result<_>>()?)
                }
                Some(Task::Chunk(large, start)) => {
                    let (entry, mut output) = (&large.row.entry, Output::new(&large.file, start));
                    let range = (start, entry.size.min(start + CHUNK_BYTES));
                    self.read(entry, range, &mut buffer, &mut |bytes| {
                        let _turn = large.turn.lock().expect("no holder panics");
                        output.write_all(bytes).at(&entry.path)
                    })?;
                    let crc = output.crc;
                    Done::Chunk(large, start, crc)
                }
            });
        }
    }

    fn whole(&self, entry: &Entry, buffer: &mut [u8]) -> Result<Stored> {
        let path = self.tree.join(&entry.path);
        if let (Kind::Link, Reader::Directory(directory)) = (entry.kind, self.reader) {
            let target = directory.link_target(entry)?;
            files::remove(&path)?;
            symlink(&target, &path).at(&path)?;
            return Ok(link_summary(&target));
        }
        let file = create(&path)?;
        let mut output = Output::new(&file, 0);
        if entry.kind == Kind::Gzip {
            self.inflate(entry, buffer, &mut output)?;
        } else {
            self.read(entry, (0, entry.size), buffer, &mut |bytes| output.write_all(bytes).at(&path))?;
            check(entry, output.crc)?;
        }
        seal(&file, entry).at(&path)?;
        Ok(Stored { size: output.position, crc: output.crc })
    }

    fn inflate(&self, entry: &Entry, buffer: &mut [u8], output: &mut Output<'_>) -> Result<()> {
        let fault = |error: io::Error| match error.raw_os_error() {
            Some(_) => Err(error).at(&entry.path),
            None => Err(Cause::Checksum.because(format!(
                "{:?} is marked as gzip, but does not inflate ({error}); upload it again",
                entry.path
            ))),
        };
        let (mut decoder, mut crc) = (MultiGzDecoder::new(output), 0);
        self.read(entry, (0, entry.size), buffer, &mut |bytes| {
            crc = crc32c::crc32c_append(crc, bytes);
            decoder.write_all(bytes).or_else(fault)
        })?;
        check(entry, crc)?;
        decoder.try_finish().or_else(fault)
    }

    fn read(
        &self,
        entry: &Entry,
        range: (u64, u64),
        buffer: &mut [u8],
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut counted = |bytes: &[u8]| {
            self.options.check_deadline()?;
            self.progress.done.fetch_add(bytes.len() as u64, Relaxed);
            self.progress.fetched.fetch_add(bytes.len() as u64, Relaxed);
            sink(bytes)
        };
        match self.reader {
            Reader::Bucket(bucket) => bucket.read(entry, range, &mut counted),
            Reader::Directory(directory) => directory.read(entry, range, buffer, &mut counted),
        }
    }
}

/// Writes from an offset onwards, and sums what it writes.
struct Output<'a> {
    file: &'a File,
    position: u64,
    crc: u32,
}

impl Output<'_> {
    fn new(file: &File, position: u64) -> Output<'_> {
        Output { file, position, crc: 0 }
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all_at(bytes, self.position)?;
        self.crc = crc32c::crc32c_append(self.crc, bytes);
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The checksum of a file, from those of all its chunks.
pub fn combine(chunks: &[(u64, u32)], size: u64) -> u32 {
    chunks.iter().fold(0, |whole, &(start, crc)| match start {
        0 => crc,
        _ => crc32c::crc32c_combine(whole, crc, (size - start).min(CHUNK_BYTES) as usize),
    })
}

fn check(entry: &Entry, crc: u32) -> Result<()> {
    match entry.crc {
        Some(listed) if listed != crc => Err(Cause::Checksum.because(format!(
            "{:?} has a bad checksum: CRC32C {crc:08x} arrived, but the source lists {listed:08x}; \
             upload it again, or look for a proxy that alters it",
            entry.path
        ))),
        _ => Ok(()),
    }
}

fn create(path: &Path) -> Result<File> {
    let new = || File::options().write(true).create_new(true).mode(0o600).open(path);
    match new() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            files::remove(path).and_then(|()| new().at(path))
        }
        created => created.at(path),
    }
}

/// The mode to give a copy, once `regroup` has tried to give it the source's group.
fn mode_for(entry: &Entry, regroup: impl FnOnce(u32) -> io::Result<()>) -> u32 {
    // Where the group may do just what others may, it does not matter which it is.
    let (group, others) = (entry.mode >> 3 & 7, entry.mode & 7);
    if group == others || entry.group.is_none_or(|id| regroup(id).is_ok()) {
        entry.mode
    } else {
        entry.mode & 0o700 | ((group & others) * 0o11)
    }
}

fn seal(file: &File, entry: &Entry) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode_for(entry, |group| fchown(file, None, Some(group)))))?;
    let modified = entry.modified_ns.and_then(|ns| u64::try_from(ns).ok());
    modified.map_or(Ok(()), |ns| file.set_modified(UNIX_EPOCH + Duration::from_nanos(ns)))
}

fn open_directory(path: &Path, entry: &Entry) -> Result<()> {
    files::set_mode(path, mode_for(entry, |group| chown(path, None, Some(group))))
}
