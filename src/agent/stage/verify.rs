//! Checks a manifest against the disk, and strikes out whatever is not there as recorded.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;

use super::entry::Kind;
use super::manifest::{Row, Stored};
use super::transfer::{BUFFER_BYTES, combine};
use super::{CHUNK_BYTES, Options, Version};
use crate::agent::fault::Result;
use crate::agent::files;

/// Each reader holds a buffer, and the largest machines have hundreds of cores.
const MAX_READERS: u32 = 64;

/// Reads every file back. Returns how many entries are damaged, now or since an earlier check.
pub fn contents(version: &Version, options: &Options) -> Result<u64> {
    let readers = rayon::ThreadPoolBuilder::new().num_threads(options.parallelism.min(MAX_READERS) as usize);
    let readers = readers.build().map_err(|error| crate::agent::fault::Cause::Other.because(error))?;
    let (tree, manifest, mut damaged) = (&version.tree, &version.manifest, 0);
    manifest.each_page(|rows| {
        options.check_deadline()?;
        let bad: Vec<&Row> = readers.install(|| rows.par_iter().filter(|row| !is_sound(tree, row)).collect());
        damaged += bad.len() as u64;
        for row in bad {
            if row.entry.kind == Kind::Directory {
                manifest.delete(row.id)?;
            }
            manifest.set_stored(row.id, None)?;
            let (path, chunks) = (tree.join(&row.entry.path), manifest.chunks(row.id)?);
            let is_lost = |&&(start, crc): &&(u64, u32)| {
                File::open(&path).ok().and_then(|file| chunk_crc(&file, start, row.entry.size)) != Some(crc)
            };
            let lost: Vec<_> = readers.install(|| chunks.par_iter().filter(is_lost).collect());
            lost.iter().try_for_each(|(start, _)| manifest.drop_chunk(row.id, *start))?;
        }
        Ok(())
    })?;
    // A damaged version is checked again until it is replaced.
    manifest.set_note("boot", &if damaged == 0 { files::boot_id()? } else { String::new() })?;
    Ok(damaged)
}

/// Prepares to resume. Within one boot, what was written is still there unless it was removed.
pub fn unfinished(version: &Version, options: &Options) -> Result<()> {
    let (manifest, boot) = (&version.manifest, files::boot_id()?);
    if options.verify || manifest.note("boot")?.as_ref() != Some(&boot) {
        manifest.together(|| contents(version, options))?;
        return manifest.set_note("boot", &boot);
    }
    manifest.each_page(|rows| {
        for row in rows.iter().filter(|row| row.stored.is_some() || row.entry.size > CHUNK_BYTES) {
            if fs::symlink_metadata(version.tree.join(&row.entry.path)).is_err() {
                manifest.set_stored(row.id, None)?;
                manifest.drop_chunks(row.id)?;
            }
        }
        Ok(())
    })
}

fn is_sound(tree: &Path, row: &Row) -> bool {
    let path = tree.join(&row.entry.path);
    let Ok(found) = fs::symlink_metadata(&path) else { return false };
    match (row.entry.kind, row.stored) {
        (Kind::Directory, _) => found.is_dir(),
        (_, None) => false,
        (Kind::Link, Some(stored)) => {
            fs::read_link(&path).is_ok_and(|target| link_summary(&target) == stored)
        }
        (Kind::File | Kind::Gzip, Some(Stored { size, crc })) => {
            found.is_file() && found.len() == size && file_crc(&path, size) == Some(crc)
        }
    }
}

pub fn link_summary(target: &Path) -> Stored {
    let bytes = target.as_os_str().as_encoded_bytes();
    Stored { size: bytes.len() as u64, crc: crc32c::crc32c(bytes) }
}

fn file_crc(path: &Path, size: u64) -> Option<u32> {
    let file = File::open(path).ok()?;
    let starts = (0..size.div_ceil(CHUNK_BYTES)).into_par_iter().map(|index| index * CHUNK_BYTES);
    let chunks: Option<Vec<_>> = starts.map(|start| Some((start, chunk_crc(&file, start, size)?))).collect();
    Some(combine(&chunks?, size))
}

fn chunk_crc(file: &File, mut start: u64, size: u64) -> Option<u32> {
    let (end, mut crc) = (size.min(start + CHUNK_BYTES), 0);
    let mut buffer = vec![0; BUFFER_BYTES.min((end - start) as usize)];
    while start < end {
        let piece = &mut buffer[..BUFFER_BYTES.min((end - start) as usize)];
        file.read_exact_at(piece, start).ok()?;
        crc = crc32c::crc32c_append(crc, piece);
        start += piece.len() as u64;
    }
    Some(crc)
}
