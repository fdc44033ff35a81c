//! What is kept in the state directory. Each format carries a version. Nothing here decides anything.

mod database;
pub mod journal;
pub mod lease;
pub mod memory;
pub mod records;
pub mod spool;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The socket on which any user may ask the service.
pub fn control_socket(state_dir: &Path) -> PathBuf {
    state_dir.join("control.sock")
}

pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Replaces a file so that a reader, or a crash, sees the old text or the new and nothing between.
pub fn write_atomically(path: &Path, text: &str) -> io::Result<()> {
    let dir = directory_of(path);
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(text.as_bytes())?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}
