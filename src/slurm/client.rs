//! Runs Slurm's commands: never through a shell, never without a deadline.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;

use rustix::fs::{Access, access};
use tokio::process::Command;

use crate::policy::Policy;

const DEADLINE: Duration = Duration::from_secs(60);
/// What a command needs in order to run, and to reach `auth/slurm`'s daemon where its socket has moved.
const KEPT_VARIABLES: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "SLURM_SACK_SOCKET"];
const DEFAULT_CONF: &str = "/etc/slurm/slurm.conf";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {program}: {source}; install Slurm's client, or set `slurm.bin_dir` in the policy")]
    Spawn { program: String, source: std::io::Error },
    #[error("{program} gave no answer in {DEADLINE:?}; is slurmctld running?")]
    Timeout { program: String },
    #[error("{program} failed: {message}")]
    Failed { program: String, message: String },
    #[error("cannot understand what {program} printed: {line:?}")]
    Output { program: &'static str, line: String },
    #[error("shadow mode changes nothing in Slurm")]
    Shadow,
}

#[derive(Clone, Debug)]
pub struct Client {
    bin_dir: Option<PathBuf>,
    conf: Option<PathBuf>,
    read_only: bool,
}

impl Client {
    pub fn new(policy: &Policy) -> Client {
        let conf = policy.slurm.conf.clone().or(Client::from_environment().conf);
        Client { bin_dir: policy.slurm.bin_dir.clone(), conf, read_only: policy.serving.shadow }
    }

    pub fn from_environment() -> Client {
        Client { bin_dir: None, conf: env::var_os("SLURM_CONF").map(PathBuf::from), read_only: false }
    }

    pub(super) fn with_conf(&self, conf: &std::path::Path) -> Client {
        Client { conf: Some(conf.to_owned()), ..self.clone() }
    }

    pub fn conf_path(&self) -> PathBuf {
        self.conf.clone().unwrap_or_else(|| DEFAULT_CONF.into())
    }

    /// Given a bare name and an environment, the standard library forks, which is expensive in a large process.
    fn locate(&self, program: &str) -> PathBuf {
        let on_path = || {
            let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
            env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(runs)
        };
        self.bin_dir.as_ref().map(|dir| dir.join(program)).or_else(on_path).unwrap_or_else(|| program.into())
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.locate(program));
        // Variables such as SINFO_PARTITION would hide nodes, and a hidden node looks like a removed one.
        command.env_clear().envs(KEPT_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.envs(self.conf.iter().map(|conf| ("SLURM_CONF", conf))).env("SLURM_TIME_FORMAT", "%s");
        command.kill_on_drop(true);
        command
    }

    /// Standard output, if the command succeeds.
    pub(super) async fn run<S: AsRef<OsStr>>(&self, program: &str, args: &[S]) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.output(program, args).await?.stdout).into_owned())
    }

    pub(super) async fn output<S: AsRef<OsStr>>(&self, program: &str, args: &[S]) -> Result<Output, Error> {
        if self.read_only && !only_reads(program, args) {
            return Err(Error::Shadow);
        }
        let mut command = self.command(program);
        command.args(args).stdin(Stdio::null());
        let program = program.to_owned();
        let output = match tokio::time::timeout(DEADLINE, command.output()).await {
            Ok(Ok(output)) => output,
            Ok(Err(source)) => return Err(Error::Spawn { program, source }),
            Err(_) => return Err(Error::Timeout { program }),
        };
        if output.status.success() {
            return Ok(output);
        }
        let said = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
        Err(Error::Failed { program, message: one_line(&String::from_utf8_lossy(said), 300) })
    }
}

/// What is not listed here counts as a change.
fn only_reads<S: AsRef<OsStr>>(program: &str, args: &[S]) -> bool {
    let verb = args.iter().map(|arg| arg.as_ref().to_string_lossy()).find(|arg| !arg.starts_with('-'));
    matches!((program, verb.as_deref()), ("sinfo" | "squeue", _) | ("scontrol", Some("show" | "ping")))
}

/// Text from elsewhere, made fit for a reason, a comment or a log line.
pub(super) fn one_line(text: &str, most: usize) -> String {
    let words: Vec<&str> =
        text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|w| !w.is_empty()).collect();
    words.join(" ").chars().map(|c| if c == '"' { '\'' } else { c }).take(most).collect()
}

/// The value of the first `key=` in a line of `scontrol --oneliner`. Only for keys that precede free text.
pub(super) fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}
