//! Small file operations that the agent's parts share. None follows a link at the path that it is given.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::fault::{At, Result};

/// Makes a directory with exactly `mode`, whatever the umask. One that exists is left as it is.
pub fn make_dir(path: &Path, mode: u32) -> Result<()> {
    match fs::create_dir(path) {
        Ok(()) => set_mode(path, mode),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error).at(path),
    }
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).at(path)
}

/// Removes a file, link or tree, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.at(path)
}

/// What is in a directory. A missing one is empty.
pub fn children(directory: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Ok(entries) => entries.map(|entry| Ok(entry.at(directory)?.path())).collect(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).at(directory),
    }
}

/// Waits for the lock, which lasts until the file is dropped or the process dies.
pub fn lock(path: &Path) -> Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    // Anyone who could open it could hold it for ever.
    let file = File::options().append(true).create(true).mode(0o600).open(path).at(path)?;
    file.lock().at(path)?;
    Ok(file)
}

/// Replaces a file in one step. Everyone may read it.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).at(path)?;
    file.write_all(bytes).at(path)?;
    set_mode(file.path(), 0o644)?;
    file.persist(path).map(drop).at(path)
}

/// Points a link at `target` in one step. The caller holds a lock that covers it.
pub fn relink(link: &Path, target: &Path) -> Result<()> {
    let fresh = link.with_added_extension("new");
    remove(&fresh)?;
    symlink(target, &fresh).at(&fresh)?;
    fs::rename(&fresh, link).at(link)
}

/// Whether our own user owns it.
pub fn is_ours(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}

/// Differs after every restart of the machine.
pub fn boot_id() -> Result<String> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    Ok(fs::read_to_string(path).at(path)?.trim().to_owned())
}

pub fn free_bytes(directory: &Path) -> Result<u64> {
    let space = rustix::fs::statvfs(directory).at(directory)?;
    Ok(space.f_bavail.saturating_mul(space.f_frsize))
}
