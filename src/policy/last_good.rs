//! The last policy that the service accepted: a copy in the state directory, and a pointer to that directory.
//!
//! The pointer lets the service, the hooks and the commands find the state directory when the policy file is
//! missing or names another one.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::load::read_text;
use super::locate::DEFAULT_STATE_DIR;
use super::{Loaded, Policy};
use crate::store::ensure_text;

pub fn path(dir: &Path) -> PathBuf {
    dir.join("last-good.toml")
}

/// The unit lets the service write only to the default state directory. A service run by hand may lack that one.
fn pointers(file: &Path) -> [PathBuf; 2] {
    let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let key = crc32c::crc32c(file.as_os_str().as_encoded_bytes());
    [
        file.with_file_name(format!(".{name}.state-dir")),
        Path::new(DEFAULT_STATE_DIR).join(format!("state-dir-{key:08x}")),
    ]
}

/// The state directory of the service that was last started with this policy file.
pub fn state_dir(file: &Path) -> Option<PathBuf> {
    let dirs = pointers(file).into_iter().filter_map(|pointer| fs::read_to_string(pointer).ok());
    dirs.map(PathBuf::from).find(|dir| path(dir).exists())
}

pub fn point_to(file: &Path, state_dir: &Path) -> io::Result<()> {
    if self::state_dir(file).as_deref() == Some(state_dir) {
        return Ok(());
    }
    let ([beside, central], text) = (pointers(file), state_dir.to_string_lossy());
    ensure_text(&beside, &text, 0o644).or_else(|_| ensure_text(&central, &text, 0o644))
}

/// Stores the text of the policy in force, unless the copy has it already.
pub fn store(file: &Path, dir: &Path, text: &str) -> io::Result<()> {
    // The copy shows nobody what the file hides.
    let lets_others =
        |path: &Path, bit: u32| fs::metadata(path).map(|found| found.permissions().mode() & bit != 0);
    let is_reachable = file.ancestors().skip(1).all(|parent| lets_others(parent, 0o001).unwrap_or(true));
    let public =
        is_reachable && lets_others(file, 0o004).or_else(|_| lets_others(&path(dir), 0o004)).unwrap_or(false);
    ensure_text(&path(dir), text, if public { 0o644 } else { 0o600 })
}

/// The copy in `dir`, and its text. `state_dir` replaces the copy's own, as a state directory may be moved whole.
pub fn load(file: &Path, dir: &Path, state_dir: &Path) -> Option<(Loaded, String)> {
    let text = read_text(&path(dir)).ok()?;
    let mut loaded = Policy::from_earlier_text_of(file, &text)
        .inspect_err(|error| tracing::warn!("{} is of no use: {error}", path(dir).display()))
        .ok()?;
    loaded.policy.state_dir = state_dir.to_owned();
    Some((loaded, text))
}
