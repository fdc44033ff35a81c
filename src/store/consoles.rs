//! The saved consoles of failed VMs: one file for each node, in a directory that only the service's user may enter.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::time::{Span, Time};

pub const MAX_BYTES: usize = 64 << 10;
pub const MAX_FILES: usize = 1000;
pub const MAX_AGE: Span = Span::from_hours(7 * 24);
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    pub zone: String,
    pub read_at: Time,
    pub text: String,
}

impl Saved {
    /// Keeps the end of `text`.
    pub fn new(zone: String, read_at: Time, text: &str) -> Saved {
        let start = text.ceil_char_boundary(text.len().saturating_sub(MAX_BYTES));
        Saved { version: VERSION, zone, read_at, text: text[start..].to_owned() }
    }
}

#[derive(Clone)]
pub struct Consoles(PathBuf);

impl Consoles {
    pub fn new(state_dir: &Path) -> Consoles {
        Consoles(state_dir.join("consoles"))
    }

    /// `None` for a name that no VM can have, and that might lead out of the directory.
    fn path(&self, node: &str) -> Option<PathBuf> {
        let plain = node.len() < 64 && node.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        plain.then(|| self.0.join(format!("{node}.json")))
    }

    /// Replaces the node's last one.
    pub fn save(&self, node: &str, console: &Saved) -> io::Result<()> {
        let path = self.path(node).ok_or(io::ErrorKind::InvalidFilename)?;
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        // Only its owner may read a temporary file.
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(&serde_json::to_vec(console)?)?;
        if rustix::process::geteuid().is_root() {
            // `doctor` saves one as root, and the service, which owns the state directory, must still have its own.
            let owner = fs::metadata(self.0.with_file_name(""))?.uid();
            lchown(&self.0, Some(owner), None)?;
            fchown(file.as_file(), Some(owner), None)?;
        }
        file.persist(path)?;
        self.prune();
        Ok(())
    }

    /// A file that is damaged, too old or from another release counts as none.
    pub fn load(&self, node: &str) -> io::Result<Option<Saved>> {
        let bytes = match self.path(node).map(fs::read) {
            None => return Ok(None),
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Some(result) => result?,
        };
        let is_current = |saved: &Saved| saved.version == VERSION && Time::now() - saved.read_at <= MAX_AGE;
        Ok(serde_json::from_slice(&bytes).ok().filter(is_current))
    }

    /// Removes the files that are too old, and the oldest of too many.
    pub fn prune(&self) {
        let dated = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
        let mut files: Vec<_> =
            fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(dated).collect();
        files.sort_unstable();
        let (excess, oldest) = (files.len().saturating_sub(MAX_FILES), SystemTime::now() - MAX_AGE.to_std());
        for (index, (modified, path)) in files.iter().enumerate() {
            if index < excess || *modified < oldest {
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consoles_are_kept_within_their_size_count_and_age() {
        let dir = tempfile::tempdir().unwrap();
        let (store, now) = (Consoles::new(dir.path()), Time::now().to_second());
        let long = Saved::new("z".into(), now, &format!("{}end", "é".repeat(MAX_BYTES)));
        assert!(long.text.len() == MAX_BYTES - 1 && long.text.ends_with("éend"));
        store.save("c-p-0", &long).unwrap();
        assert_eq!(store.load("c-p-0").unwrap(), Some(long.clone()));
        assert_eq!(store.load("../consoles/c-p-0").unwrap(), None);

        store.save("c-p-1", &Saved::new("z".into(), now - MAX_AGE * 2, "old")).unwrap();
        assert_eq!(store.load("c-p-1").unwrap(), None);
        let aged = |name: &str, age: Span| {
            let path = store.path(name).unwrap();
            fs::File::create(&path).unwrap().set_modified(SystemTime::now() - age.to_std()).unwrap();
            path
        };
        let expired = aged("c-p-1", MAX_AGE * 2);
        store.prune();
        assert!(!expired.exists());

        let others = (0..MAX_FILES as i64).map(|age| aged(&format!("c-q-{age}"), Span::from_mins(1 + age)));
        let others: Vec<PathBuf> = others.collect();
        store.save("c-p-0", &long).unwrap();
        assert_eq!(fs::read_dir(&store.0).unwrap().count(), MAX_FILES);
        assert!(others[0].exists() && !others[MAX_FILES - 1].exists());
    }
}
