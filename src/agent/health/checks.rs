//! The checks themselves. Each gives its answer within its time limit, whatever a driver or a server does.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use serde::Serialize;

use super::gpus;
use crate::agent::node::Node;
use crate::agent::{files, process, ssd};
use crate::policy::health::{Health, SiteCheck};
use crate::policy::metadata::Config;

const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// The error is what is wrong, on one line.
pub(super) type Verdict = Result<(), String>;

#[derive(Serialize)]
pub struct Reading {
    pub name: String,
    pub failure: Option<String>,
}

type Check<'a> = (String, Box<dyn FnOnce() -> Verdict + 'a>);

impl Node {
    /// Each check runs when its reading is asked for.
    pub(super) fn readings<'a>(
        &self,
        config: &Config,
        health: &'a Health,
    ) -> impl Iterator<Item = Reading> + use<'a> {
        let (limit, real) = (health.timeout.to_std(), !self.environment.emulated);
        let mut checks: Vec<Check<'a>> = Vec::new();
        if health.gpus > 0 && real {
            checks.push(("gpus".into(), Box::new(move || gpus::check(health.gpus, limit))));
        }
        let mut add = |name: String, check: Box<dyn FnOnce() -> Verdict + Send>| {
            checks.push((name.clone(), Box::new(move || within(limit, name, check))));
        };
        if health.rdma && real {
            add("rdma".into(), Box::new(|| rdma(RDMA_DEVICES.as_ref())));
        }
        if health.local_ssd {
            let expected = if self.environment.data_root.is_none() { config.expected_ssds } else { 0 };
            let (by_id, home) = (self.environment.disks_by_id.clone(), self.home(config));
            add("local_ssd".into(), Box::new(move || local_ssd(&by_id, expected, &home)));
        }
        for path in health.mounts.clone() {
            add(format!("mount {}", path.display()), Box::new(move || mount(&path)));
        }
        for check in &health.commands {
            checks.push((check.name.clone(), Box::new(move || site(check))));
        }
        checks.into_iter().map(|(name, check)| Reading { name, failure: check().err() })
    }
}

/// A call into a dead file system never returns. Its thread is left behind, and no second one joins it.
fn within(limit: Duration, name: String, check: impl FnOnce() -> Verdict + Send + 'static) -> Verdict {
    static UNFINISHED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let unfinished = || UNFINISHED.lock().expect("no holder panics");
    let (sender, receiver) = mpsc::channel();
    if unfinished().insert(name.clone()) {
        std::thread::spawn(move || {
            let verdict = check();
            unfinished().remove(&name);
            sender.send(verdict)
        });
    } else {
        drop(sender);
    }
    receiver.recv_timeout(limit).unwrap_or_else(|_| Err(format!("no answer in {}s", limit.as_secs())))
}

fn site(check: &SiteCheck) -> Verdict {
    let (program, arguments) = check.run.split_first().ok_or("it names no program")?;
    let mut command = Command::new(program);
    command.args(arguments);
    match process::run(command, check.timeout.to_std()) {
        Ok(finished) if finished.status.success() => Ok(()),
        Ok(finished) => Err(finished.complaint()),
        Err(error) => Err(format!("{program}: {error}")),
    }
}

fn rdma(devices: &Path) -> Verdict {
    let children = |directory: PathBuf| files::children(&directory).unwrap_or_default();
    let mut ports: Vec<_> =
        children(devices.into()).iter().flat_map(|device| children(device.join("ports"))).collect();
    ports.sort();
    for port in &ports {
        // Such as `4: ACTIVE`.
        let text = fs::read_to_string(port.join("state")).unwrap_or_default();
        let state = text.split_whitespace().last().unwrap_or("unreadable");
        if state != "ACTIVE" {
            return Err(format!("{} is {state}", port.strip_prefix(devices).unwrap_or(port).display()));
        }
    }
    if ports.is_empty() { Err("there is no RDMA device; is its driver in the image?".into()) } else { Ok(()) }
}

fn local_ssd(by_id: &Path, expected: u32, home: &Path) -> Verdict {
    if expected > 0 {
        let found = ssd::find(by_id).map_err(|fault| fault.message)?.len();
        if found < expected as usize {
            return Err(format!("{found} of {expected} disks are present"));
        }
        mount(home.parent().unwrap_or(home))?;
    }
    let write = || -> io::Result<()> {
        let mut file = tempfile::tempfile_in(home)?;
        file.write_all(&[0xeb; 4096])?;
        file.sync_all()
    };
    match write() {
        // A disk that jobs have filled is sound.
        Err(error) if error.kind() != ErrorKind::StorageFull => {
            Err(format!("cannot write in {}: {error}", home.display()))
        }
        _ => Ok(()),
    }
}

fn mount(path: &Path) -> Verdict {
    // This sets off an automounter, and reaches the server, which `stat` need not.
    rustix::fs::statvfs(path).map_err(|error| io::Error::from(error).to_string())?;
    let path = path.canonicalize().map_err(|error| error.to_string())?;
    let table = fs::read("/proc/self/mountinfo").map_err(|error| error.to_string())?;
    let listed = |line: &str| line.split(' ').nth(4).is_some_and(|point| Path::new(point) == path);
    if String::from_utf8_lossy(&table).lines().any(listed) {
        Ok(())
    } else {
        Err(format!("nothing is mounted on {}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rdma_port_must_be_active_and_there_must_be_one() {
        let devices = tempfile::tempdir().unwrap();
        assert!(rdma(devices.path()).unwrap_err().contains("no RDMA device"));
        let set = |device: &str, state: &str| {
            let port = devices.path().join(device).join("ports/1");
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), state).unwrap();
            rdma(devices.path())
        };
        assert_eq!(set("mlx5_0", "4: ACTIVE\n"), Ok(()));
        assert_eq!(set("mlx5_1", "1: DOWN\n"), Err("mlx5_1/ports/1 is DOWN".into()));
    }

    #[test]
    fn a_missing_disk_fails_the_check() {
        let empty = tempfile::tempdir().unwrap();
        assert_eq!(local_ssd(empty.path(), 2, empty.path()), Err("0 of 2 disks are present".into()));
    }

    #[test]
    fn a_check_that_hangs_fails_and_is_not_started_again_until_it_ends() {
        let (release, held) = mpsc::channel::<()>();
        let hang = move || held.recv().map_err(|error| error.to_string());
        assert!(within(Duration::from_millis(20), "nfs".into(), hang).unwrap_err().contains("no answer"));
        assert!(within(Duration::from_secs(60), "nfs".into(), || Ok(())).is_err());
        drop(release);
    }
}
