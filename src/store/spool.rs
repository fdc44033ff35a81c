//! Hook calls, one file each, kept until the service has recorded them.
//!
//! The directory is private to Slurm's user, which is what keeps everyone but that user and root from
//! submitting a request or reaching the two sockets in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::time::Time;

const VERSION: u32 = 1;
pub const MAX_RESUME_FILE_BYTES: u64 = 32 << 20;
const MAX_REQUEST_BYTES: u64 = 4 * MAX_RESUME_FILE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Hook {
    Resume,
    Suspend,
    ResumeFail,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    version: u32,
    pub hook: Hook,
    pub at: Time,
    /// A hostlist.
    pub nodes: String,
    /// Slurm's resume file, as it was.
    pub resume_file: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Spool(PathBuf);

impl Hook {
    pub fn program(self) -> &'static str {
        match self {
            Hook::Resume => "ebbtide-resume",
            Hook::Suspend => "ebbtide-suspend",
            Hook::ResumeFail => "ebbtide-resume-fail",
        }
    }
}

impl Request {
    pub fn new(hook: Hook, at: Time, nodes: String, resume_file: Option<String>) -> Request {
        Request { version: VERSION, hook, at, nodes, resume_file }
    }
}

impl Spool {
    pub fn new(state_dir: &Path) -> Spool {
        Spool(state_dir.join("spool"))
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn wake_socket(&self) -> PathBuf {
        self.0.join("wake.sock")
    }

    pub fn prolog_socket(&self) -> PathBuf {
        self.0.join("prolog.sock")
    }

    /// Makes the directory, but not the state directory: whoever may not write there has no business here.
    pub fn create(&self) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Stores a request durably, and wakes the service if it is up.
    pub fn submit(&self, request: &Request) -> io::Result<()> {
        self.create()?;
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(&serde_json::to_vec(request)?)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        let file =
            file.persist(self.0.join(format!("{:014}-{}.json", request.at.millis(), std::process::id())))?;
        // The service need not wait for the disk.
        if let Ok(socket) =
            UnixDatagram::unbound().and_then(|socket| socket.set_nonblocking(true).map(|()| socket))
        {
            let _ = socket.send_to(b"!", self.wake_socket());
        }
        file.sync_all()?;
        File::open(&self.0)?.sync_all()
    }

    /// The stored requests' files, oldest first.
    pub fn pending(&self) -> io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(&self.0)?.filter_map(|entry| Some(entry.ok()?.path()));
        let mut files: Vec<PathBuf> =
            paths.filter(|path| path.extension().is_some_and(|end| end == "json")).collect();
        files.sort();
        Ok(files)
    }

    /// A file that cannot be read is set aside as `.bad`, so that it neither blocks the rest nor is lost.
    pub fn read(&self, file: &Path) -> io::Result<Request> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(file)?.take(MAX_REQUEST_BYTES).read_to_end(&mut bytes)?;
            let request: Request = serde_json::from_slice(&bytes)?;
            if request.version > VERSION {
                return Err(io::Error::other("it is from a newer release"));
            }
            Ok(request)
        };
        read().inspect_err(|_| drop(fs::rename(file, file.with_extension("bad"))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_file_is_set_aside_and_the_rest_are_read_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::new(dir.path());
        let request = |hook, at| Request::new(hook, Time::from_secs(at), "n[1-2]".into(), None);
        spool.submit(&request(Hook::Suspend, 20)).unwrap();
        spool.submit(&request(Hook::Resume, 3)).unwrap();
        fs::write(spool.dir().join("0-0.json"), "{\"vers").unwrap();
        let read: Vec<_> = spool.pending().unwrap().iter().filter_map(|file| spool.read(file).ok()).collect();
        assert_eq!(read, [request(Hook::Resume, 3), request(Hook::Suspend, 20)]);
        assert!(spool.dir().join("0-0.bad").exists());
    }

    #[test]
    fn version_1_is_read() {
        let text = r#"{"version":1,"hook":"resume-fail","at":"2026-12-25T10:00:00Z","nodes":"n1","resume_file":null}"#;
        assert_eq!(serde_json::from_str::<Request>(text).unwrap().hook, Hook::ResumeFail);
    }
}
