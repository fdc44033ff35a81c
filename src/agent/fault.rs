//! Why the agent failed: a cause that a program can branch on, and a message that names the cure.

use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    MissingSource,
    Denied,
    Checksum,
    DiskFull,
    BadName,
    SourceChanged,
    Unreachable,
    Timeout,
    LocalSsd,
    Health,
    Config,
    /// Also what a newer agent's cause reads as.
    #[serde(other)]
    Other,
}

impl Cause {
    pub fn because(self, message: impl Display) -> Fault {
        Fault { cause: self, message: message.to_string() }
    }
}

pub(super) fn warn_of<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|fault| tracing::warn!("{fault}")).ok()
}

pub(super) trait At<T> {
    /// Names the node's own file that an error is about.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    Cause::DiskFull.because(format!("the disk is full at {path:?}; stage less, or add disks"))
                }
                _ => Cause::Other.because(format!("{path:?}: {error}")),
            }
        })
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Fault {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => {
                Cause::DiskFull.because("the disk is too full for the manifest; stage less, or add disks")
            }
            _ => Cause::Other.because(format!("cannot use the manifest: {error}")),
        }
    }
}
