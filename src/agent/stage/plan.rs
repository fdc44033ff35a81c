//! From a source's listing to a manifest, and what that leaves to fetch.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::entry::{Entry, Kind};
use super::manifest::{Manifest, Stored};
use super::{CHUNK_BYTES, Options, Outcome, Reader, Version};
use crate::agent::fault::{Cause, Result};
use crate::agent::files;
use crate::policy::stage::Source;

/// Google's limit for an object. It bounds the list of a file's chunks.
const MAX_FILE_BYTES: u64 = 5 << 40;

/// Makes `manifest` match the source. What `tree` holds of entries that changed or went is removed.
pub fn list(
    source: &Source,
    reader: &Reader,
    manifest: &Manifest,
    tree: Option<&Path>,
    options: &Options,
) -> Result<()> {
    let listing = manifest.next_listing()?;
    let forget = |id, old: &Entry, new: Option<&Entry>| {
        // A directory whose mode changed keeps what is in it.
        let stays = old.kind == Kind::Directory && new.is_some_and(|new| new.kind == Kind::Directory);
        tree.filter(|_| !stays).map_or(Ok(()), |tree| files::remove(&tree.join(&old.path)))?;
        manifest.delete(id)
    };
    manifest.together(|| {
        let mut any = false;
        reader.list(&mut |entry| {
            options.check_deadline()?;
            any |= entry.kind != Kind::Directory;
            if entry.size > MAX_FILE_BYTES {
                return Err(Cause::Config.because(format!("{:?} is over 5 TiB; split it", entry.path)));
            } else if manifest.add(&entry, listing)? {
                return Ok(());
            }
            match manifest.find(&entry.path)? {
                Some(old) if old.entry == entry => manifest.keep(old.id, listing),
                Some(old) if old.listing < listing => {
                    forget(old.id, &old.entry, Some(&entry))?;
                    manifest.add(&entry, listing).map(drop)
                }
                _ => Err(Cause::BadName.because(format!(
                    "{:?} in {source} is both a file and a folder; rename one of them",
                    entry.path
                ))),
            }
        })?;
        // An empty mount point or a misspelt prefix must not replace a dataset with nothing.
        if !any {
            let message = format!("{source} holds no files; give the folder that holds the dataset");
            return Err(Cause::MissingSource.because(message));
        } else if listing == 1 {
            return Ok(());
        }
        manifest.each_page(|rows| {
            let mut gone = rows.iter().filter(|row| row.listing < listing);
            gone.try_for_each(|row| forget(row.id, &row.entry, None))
        })
    })
}

/// The file as the version before holds it, if that is what the source still has.
pub fn reusable(base: Option<&Version>, entry: &Entry) -> Result<Option<Stored>> {
    let old = base.map(|base| base.manifest.find(&entry.path)).transpose()?.flatten();
    Ok(old.filter(|old| old.entry == *entry).and_then(|old| old.stored))
}

pub fn compare(manifest: &Manifest, base: Option<&Version>) -> Result<Outcome> {
    let counted = base.map(|base| base.manifest.count()).transpose()?;
    let mut outcome = Outcome { changed: counted != Some(manifest.count()?), ..Outcome::default() };
    let mut digest = 0_u64;
    manifest.each_page(|rows| {
        for row in rows {
            let entry = &row.entry;
            // A sum, as the order of a listing differs between nodes.
            digest = digest.wrapping_add(fingerprint(entry));
            if entry.kind == Kind::Directory {
                let old = base.map(|base| base.manifest.find(&entry.path)).transpose()?.flatten();
                outcome.changed |= old.is_none_or(|old| old.entry != *entry);
                continue;
            }
            let reused = reusable(base, entry)?.is_some();
            outcome.changed |= !reused;
            outcome.files += 1;
            outcome.bytes = outcome.bytes.saturating_add(entry.size);
            if !reused && row.stored.is_none() {
                let chunks = if entry.size > CHUNK_BYTES { manifest.chunks(row.id)? } else { Vec::new() };
                let held: u64 = chunks.iter().map(|(start, _)| (entry.size - start).min(CHUNK_BYTES)).sum();
                outcome.fetched_files += 1;
                outcome.fetched_bytes = outcome.fetched_bytes.saturating_add(entry.size - held);
            }
        }
        Ok(())
    })?;
    Ok(Outcome { version: format!("{:012x}", digest >> 16), ..outcome })
}

fn fingerprint(entry: &Entry) -> u64 {
    let facts = [entry.size, entry.crc.unwrap_or(0).into(), entry.mode.into()].map(u64::to_le_bytes).concat();
    let parts = [entry.path.as_os_str().as_bytes(), entry.stamp.as_bytes(), &facts];
    // Multiplying spreads the checksum, so that like changes in two entries do not cancel in the sum.
    let crc = u64::from(parts.into_iter().fold(0, crc32c::crc32c_append));
    (crc << 32 | crc).wrapping_mul(crc | 0x9e37_79b9_0000_0001)
}
