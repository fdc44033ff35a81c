//! A dataset's versions on disk. A published version never changes, and a pinned one is never removed.
//!
//! `DIR` is a link to `.DIR.ebbtide/current`, which is a link to a numbered tree. The tree being built
//! is private, and has the number after the current one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use crate::agent::fault::{At, Cause, Result};
use crate::agent::files;

pub struct Store {
    link: PathBuf,
    home: PathBuf,
}

impl Store {
    pub fn new(link: &Path) -> Result<Store> {
        let link: PathBuf = std::path::absolute(link).at(link)?.components().collect();
        let unnamed = || Cause::Config.because(format!("cannot stage into {link:?}; name a new directory"));
        let mut name = OsString::from(".");
        name.extend([link.file_name().ok_or_else(unnamed)?, ".ebbtide".as_ref()]);
        Ok(Store { home: link.with_file_name(name), link })
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    fn link_target(&self) -> PathBuf {
        Path::new(self.home.file_name().unwrap_or_default()).join("current")
    }

    /// Refuses a place that holds anything that staging did not put there.
    pub fn check_place(&self) -> Result<()> {
        let vacant = match fs::symlink_metadata(&self.link) {
            Ok(found) if found.is_dir() => fs::read_dir(&self.link).at(&self.link)?.next().is_none(),
            Ok(_) => fs::read_link(&self.link).is_ok_and(|target| target == self.link_target()),
            Err(_) => true,
        };
        if !vacant {
            let message = format!("{:?} holds other files; name a new or empty directory", self.link);
            return Err(Cause::Config.because(message));
        }
        check_ours(&self.home)
    }

    /// Creates the store if need be, and waits for any other staging of it to end.
    pub fn lock(&self) -> Result<File> {
        let path = self.home.join("stage.lock");
        loop {
            // The staging that was waited for may have failed, and taken the store and its lock away.
            let lock = self.create().and_then(|()| files::lock(&path))?;
            let held = lock.metadata().at(&path)?.ino();
            if fs::metadata(&path).is_ok_and(|found| found.ino() == held) {
                return Ok(lock);
            }
        }
    }

    fn create(&self) -> Result<()> {
        let parent = self.home.parent().unwrap_or(&self.home);
        fs::create_dir_all(parent).at(parent)?;
        files::make_dir(&self.home, 0o755)?;
        self.check_place()?;
        files::make_dir(&self.home.join("pins"), 0o700)?;
        // A manifest names files that not everyone may be allowed to see.
        files::make_dir(&self.home.join("manifests"), 0o700)
    }

    /// Removes the unfinished version, and the whole store if it has no other. The caller holds the lock.
    pub fn abandon(&self) -> Result<()> {
        self.discard(self.next())?;
        if self.current().is_some() {
            return Ok(());
        }
        // It goes in one step, so that a staging which starts now never finds half a store.
        let parent = self.home.parent().unwrap_or(&self.home);
        let removed = tempfile::tempdir_in(parent).at(parent)?;
        fs::rename(&self.home, removed.path()).at(&self.home)?;
        removed.close().at(parent)
    }

    /// The number of the version that is being built, or would be.
    pub fn next(&self) -> u64 {
        self.current().unwrap_or(0) + 1
    }

    pub fn current(&self) -> Option<u64> {
        number(&fs::read_link(self.home.join("current")).ok()?)
    }

    pub fn is_visible(&self) -> bool {
        self.link.is_symlink() && self.link.is_dir()
    }

    pub fn tree(&self, version: u64) -> PathBuf {
        self.home.join(version.to_string())
    }

    pub fn manifest(&self, version: u64) -> PathBuf {
        self.home.join(format!("manifests/{version}.db"))
    }

    pub fn publish(&self, version: u64) -> Result<()> {
        files::relink(&self.home.join("current"), Path::new(&version.to_string()))?;
        if !self.link.is_symlink() {
            if self.link.is_dir() {
                fs::remove_dir(&self.link).at(&self.link)?;
            }
            symlink(self.link_target(), &self.link).at(&self.link)?;
        }
        Ok(())
    }

    /// Hides a damaged dataset. What is sound in it can still be reused.
    pub fn withdraw(&self) -> Result<()> {
        if self.link.is_symlink() { files::remove(&self.link) } else { Ok(()) }
    }

    pub fn discard(&self, version: u64) -> Result<()> {
        self.discard_manifest(version)?;
        files::remove(&self.tree(version))
    }

    fn discard_manifest(&self, version: u64) -> Result<()> {
        files::remove(&self.manifest(version).with_extension("db-wal"))?;
        files::remove(&self.manifest(version))
    }

    /// Keeps the current version until [`Store::unpin`], and returns its tree.
    pub fn pin(&self, holder: &str) -> Result<Option<PathBuf>> {
        if !self.is_visible() {
            return Ok(None);
        }
        let _lock = files::lock(&self.home.join("pins.lock"))?;
        let Some(version) = self.current() else { return Ok(None) };
        files::relink(&self.home.join("pins").join(holder), Path::new(&version.to_string()))?;
        Ok(Some(self.tree(version)))
    }

    pub fn unpin(&self, holder: &str) -> Result<()> {
        files::remove(&self.home.join("pins").join(holder))
    }

    pub fn unpin_all(&self) -> Result<()> {
        files::children(&self.home.join("pins"))?.iter().try_for_each(|pin| files::remove(pin))
    }

    /// Removes the versions before the current one that nobody pins.
    pub fn collect(&self) -> Result<()> {
        let Some(current) = self.current() else { return Ok(()) };
        let _collecting = files::lock(&self.home.join("collect.lock"))?;
        // Only the current version gains pins, so a starting job need not wait for the removal.
        let pinned: Vec<u64> = {
            let _lock = files::lock(&self.home.join("pins.lock"))?;
            let pins = files::children(&self.home.join("pins"))?;
            pins.iter().filter_map(|pin| number(&fs::read_link(pin).ok()?)).collect()
        };
        let mut versions = files::children(&self.home)?.into_iter().filter_map(|path| number(&path));
        versions.try_for_each(|old| {
            if old < current && !pinned.contains(&old) { self.discard(old) } else { Ok(()) }
        })
    }
}

fn number(path: &Path) -> Option<u64> {
    path.file_name()?.to_str()?.parse().ok()
}

/// In a directory that all may write, another user could have made `path` first.
pub fn check_ours(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() => {
            Err(Cause::Config.because(format!("{path:?} is not a directory of this user's; remove it")))
        }
        _ => Ok(()),
    }
}
