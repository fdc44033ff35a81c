//! Holding back a shutdown, with a delay lock of systemd-logind.
//!
//! The agent's unit raises `InhibitDelayMaxSec`, after which logind goes ahead whatever the lock says.

use std::io::{self, BufRead, BufReader, PipeReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

/// The sender is named so that no user can forge the signal.
const ANNOUNCEMENT: &str =
    "--match=type='signal',sender='org.freedesktop.login1',member='PrepareForShutdown'";

/// A shutdown waits until this is dropped.
pub struct DelayLock {
    holder: Child,
    output: BufReader<PipeReader>,
}

impl DelayLock {
    pub fn take() -> io::Result<DelayLock> {
        let (output, writer) = io::pipe()?;
        let holder = Command::new("systemd-inhibit")
            .args([
                "--what=shutdown",
                "--mode=delay",
                "--who=ebbtide-agent",
                "--why=Slurm jobs may be running",
            ])
            .args(["busctl", "monitor", ANNOUNCEMENT])
            .stdin(Stdio::null())
            .stderr(writer.try_clone()?)
            .stdout(writer)
            .process_group(0)
            .spawn()?;
        Ok(DelayLock { holder, output: BufReader::new(output) })
    }

    /// Returns when a shutdown has begun to wait for this lock. It fails if the lock is refused or lost.
    pub fn await_shutdown(mut self) -> io::Result<DelayLock> {
        let mut last = String::from("systemd-inhibit ended");
        loop {
            let mut line = String::new();
            if self.output.read_line(&mut line)? == 0 {
                return Err(io::Error::other(last));
            }
            match line.trim() {
                "BOOLEAN true;" => return Ok(self),
                "" => {}
                said => last = said.into(),
            }
        }
    }
}

impl Drop for DelayLock {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.holder), Signal::KILL);
        let _ = self.holder.wait();
    }
}
