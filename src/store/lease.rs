//! `active.json`: which controller's service acted last, and whether it has stopped.
//!
//! Slurm decides which controller is in charge. This only keeps one service from starting before the other has ended.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::time::Time;

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    version: u32,
    pub controller: String,
    /// When it last saw its own slurmctld in charge, by its own clock.
    pub renewed_at: Time,
    pub released: bool,
}

fn path(shared_dir: &Path) -> PathBuf {
    shared_dir.join("active.json")
}

impl Lease {
    /// A damaged one holds nobody up.
    pub fn read(shared_dir: &Path) -> Option<Lease> {
        serde_json::from_slice(&fs::read(path(shared_dir)).ok()?).ok()
    }

    pub fn renew(shared_dir: &Path, controller: &str) -> io::Result<()> {
        let controller = controller.to_owned();
        Lease { version: VERSION, controller, renewed_at: Time::now(), released: false }.save(shared_dir)
    }

    pub fn release(shared_dir: &Path, controller: &str) -> io::Result<()> {
        let held = Lease::read(shared_dir).filter(|lease| lease.controller == controller);
        held.map_or(Ok(()), |lease| Lease { released: true, ..lease }.save(shared_dir))
    }

    fn save(&self, shared_dir: &Path) -> io::Result<()> {
        super::write_atomically(&path(shared_dir), &serde_json::to_string_pretty(self)?)
    }
}
