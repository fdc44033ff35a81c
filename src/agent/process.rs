//! Running another program with a time limit, and with a bound on what is kept of its output.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

const KEPT_BYTES: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(5);
/// How long the output may stay open after the program has ended, held by something that it left behind.
const LINGER: Duration = Duration::from_secs(2);

pub struct Finished {
    pub status: ExitStatus,
    /// The end of its standard output and standard error, as they came.
    pub output: String,
}

impl Finished {
    /// How it ended, and the last thing that it said.
    pub fn complaint(&self) -> String {
        match self.output.lines().rev().find(|line| !line.trim().is_empty()) {
            Some(line) => format!("{} ({})", line.trim(), self.status),
            None => self.status.to_string(),
        }
    }
}

/// At the limit, the program is killed with all that it started, and the error is `TimedOut`.
pub fn run(mut command: Command, limit: Duration) -> io::Result<Finished> {
    let (mut reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stderr(writer.try_clone()?).stdout(writer).process_group(0);
    let mut child = command.spawn()?;
    // It holds our end of the pipe.
    drop(command);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut kept = Vec::new();
        while (&mut reader).take(KEPT_BYTES as u64).read_to_end(&mut kept).is_ok_and(|count| count > 0) {
            kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
        }
        sender.send(String::from_utf8_lossy(&kept).into_owned())
    });
    let deadline = Instant::now() + limit;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(Finished { status, output: receiver.recv_timeout(LINGER).unwrap_or_default() });
        }
        std::thread::sleep(POLL);
    }
    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    // One that is stuck in a driver may never die.
    std::thread::spawn(move || child.wait());
    Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {}s", limit.as_secs())))
}
