//! One item of a source's listing. Its path is relative and has no `..`, so it stays inside any tree.

use std::path::PathBuf;

use crate::agent::fault::{Cause, Result};

/// Linux's limits for a name, and for a path less room for the directory that it is staged in.
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 3072;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Directory = 0,
    File = 1,
    /// An object stored with `contentEncoding: gzip`. It is checked as stored, and staged inflated.
    Gzip = 2,
    Link = 3,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Empty for the top directory.
    pub path: PathBuf,
    pub kind: Kind,
    pub size: u64,
    /// Changes whenever the content may have: an object's generation, or a file's inode and times.
    pub stamp: String,
    /// The source's own checksum, if it has one.
    pub crc: Option<u32>,
    pub mode: u32,
    pub group: Option<u32>,
    pub modified_ns: Option<i64>,
}

impl Entry {
    pub fn directory(path: PathBuf) -> Entry {
        let (kind, stamp) = (Kind::Directory, String::new());
        Entry { path, kind, size: 0, stamp, crc: None, mode: 0o755, group: None, modified_ns: None }
    }
}

/// The path for an object's name, less the prefix. Nothing is normalised: two names never share a file.
pub fn object_path(name: &str) -> Result<PathBuf> {
    let unfit = |part: &str| matches!(part, "" | "." | "..") || part.len() > MAX_NAME_BYTES;
    if name.len() > MAX_PATH_BYTES || name.contains('\0') || name.split('/').any(unfit) {
        return Err(Cause::BadName.because(format!(
            "the object {name:?} cannot be a file: a part of its name is empty, `.`, `..` or over \
             {MAX_NAME_BYTES} bytes; rename it, or move it out of the dataset"
        )));
    }
    Ok(name.into())
}

pub fn check_length(entry: &Entry) -> Result<()> {
    if entry.path.as_os_str().len() > MAX_PATH_BYTES {
        let message = format!("{:?} is over {MAX_PATH_BYTES} bytes long; shorten it", entry.path);
        return Err(Cause::BadName.because(message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use super::*;

    proptest::proptest! {
        #[test]
        fn an_accepted_name_only_descends(name in r"[a./\\\x00]{0,8}") {
            if let Ok(path) = object_path(&name) {
                let parts: Vec<_> = path.components().collect();
                assert!(parts.iter().all(|part| matches!(part, Component::Normal(_))));
                assert_eq!(parts.len(), name.split('/').count());
            }
        }
    }
}
