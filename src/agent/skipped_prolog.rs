//! Does the work of a Prolog that Slurm has skipped.
//!
//! slurmd 22.05 runs no Prolog for a job whose first step reaches it before the request for one. That can happen to an
//! `srun` whose `PrologSlurmctld` ended before its nodes were up. The TaskProlog has no privilege, so it sends the job's
//! id to `watch`. Anyone may send an id, so Slurm is asked whether the job runs here, and whose it is.

use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::drain::SLURM_TIMEOUT;
use super::fault::{At, Result, warn_of};
use super::files;
use super::node::Node;
use crate::policy::metadata::Config;

const PATIENCE: Duration = Duration::from_secs(20);
const ASK_EVERY: Duration = Duration::from_millis(500);

impl Node {
    fn prolog_socket(&self) -> PathBuf {
        self.environment.run_dir.join("prolog.sock")
    }

    /// Returns at once if the job has had its Prolog, or needs none.
    pub(super) fn await_prolog(&self, config: &Config, job: u32) {
        let is_needed = !config.datasets.is_empty() || config.settings.tmpdisk_gib.is_some();
        let deadline = Instant::now() + PATIENCE;
        while is_needed && !self.is_prepared(config, job) && Instant::now() < deadline {
            // `watch` may be restarting or busy, and is then asked again.
            let _ = UnixDatagram::unbound().and_then(|socket| {
                socket.set_nonblocking(true)?;
                socket.send_to(&job.to_be_bytes(), self.prolog_socket())
            });
            std::thread::sleep(ASK_EVERY);
        }
    }

    pub(super) fn make_up_prologs(&self, config: &Config, name: &str) -> Result<()> {
        let path = self.prolog_socket();
        files::remove(&path)?;
        let socket = UnixDatagram::bind(&path).at(&path)?;
        files::set_mode(&path, 0o666)?;
        loop {
            let mut id = [0; 4];
            if socket.recv(&mut id).at(&path)? == id.len() {
                warn_of(self.make_up_prolog(config, name, u32::from_be_bytes(id)));
            }
        }
    }

    fn make_up_prolog(&self, config: &Config, name: &str, job: u32) -> Result<()> {
        let _lock = self.lock_job(job)?;
        if self.is_prepared(config, job) {
            return Ok(());
        }
        let running = self.queue(SLURM_TIMEOUT, name, "RUNNING", "--format=%A %U");
        let owner = running.iter().find_map(|row| match &row[..] {
            [id, user] if id.parse() == Ok(job) => user.parse().ok(),
            _ => None,
        });
        let Some(owner) = owner else { return Ok(()) };
        tracing::warn!("Slurm ran no Prolog for job {job}, so the agent prepares its data and directory");
        self.prepare_job(config, name, job, owner)
    }
}
