//! Commands for trying it without a cloud: `sandbox` and `emulate`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::Context;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use super::{BadInput, block_on};
use crate::policy::Policy;
use crate::world::CloudFile;
use crate::{emulator, sandbox};

const SANDBOX_POLICY: &str = include_str!("../../policies/sandbox.toml");

/// The policy that the user named, by flag or variable. A sandbox never picks up a site's own by accident.
fn named_policy(flag: Option<&Path>) -> Option<PathBuf> {
    flag.map(Path::to_owned).or_else(|| env::var_os("EBBTIDE_POLICY").map(PathBuf::from))
}

fn load_cloud(file: Option<&Path>) -> Result<CloudFile, BadInput> {
    file.map_or(Ok(CloudFile::default()), |file| {
        CloudFile::load(file).map_err(|error| BadInput(error.to_string()))
    })
}

/// Run a command, or a shell, beside a private Slurm whose cloud is the emulator
///
/// Nothing in it can reach the network or outlive it. It exits with the command's status.
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide sandbox --policy policies/sandbox.toml -- srun -N2 hostname")]
pub struct Sandbox {
    /// The emulated cloud's timings, stock, reservations and events
    #[arg(long, value_name = "FILE")]
    cloud: Option<PathBuf>,
    /// Another line for slurm.conf; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    slurm_conf: Vec<String>,
    /// Serve a directory as a Cloud Storage bucket; may be repeated
    #[arg(long, value_name = "NAME=DIR")]
    bucket: Vec<emulator::BucketSeed>,
    /// Boot VMs as from an image that has no agent
    #[arg(long)]
    no_agent: bool,
    /// Run a backup controller too; `$EBBTIDE_SANDBOX/on backup COMMAND` runs a command there
    #[arg(long)]
    backup: bool,
    /// Keep the sandbox's logs and state in this empty directory
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Keep each API request and reply, for $EBBTIDE_EMULATOR/emulator/exchanges
    #[arg(long)]
    record: bool,
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Sandbox {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let policy = match named_policy(flag) {
            Some(file) => {
                Policy::load(&file)?.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
                fs::read_to_string(file)?
            }
            None => SANDBOX_POLICY.to_owned(),
        };
        load_cloud(self.cloud.as_deref())?;
        let cloud = self.cloud.map(fs::read_to_string).transpose()?.unwrap_or_default();
        let Sandbox { dir, record, command, .. } = self;
        let buckets = self.bucket.into_iter().map(|bucket| (bucket.name, bucket.directory)).collect();
        let extras = sandbox::Extras { record, agents: !self.no_agent, backup: self.backup, buckets };
        let options =
            sandbox::Options { policy, cloud, slurm_conf: self.slurm_conf.join("\n"), dir, extras, command };
        block_on(sandbox::run(options)).map(ExitCode::from)
    }
}

#[derive(Args)]
pub struct Supervisor {
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Supervisor {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        block_on(sandbox::supervise(self.command)).map(ExitCode::from)
    }
}

/// Serve the Compute Engine emulator, with no Slurm
///
/// The templates of the policy, if one is named, exist in it. It asks for no credentials.
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide emulate --listen 127.0.0.1:8080 --policy policies/sandbox.toml")]
pub struct Emulate {
    /// Address and port; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The emulated cloud's timings, stock, reservations and events
    #[arg(long, value_name = "FILE")]
    cloud: Option<PathBuf>,
    /// Serve a directory as a Cloud Storage bucket; may be repeated
    #[arg(long, value_name = "NAME=DIR")]
    bucket: Vec<emulator::BucketSeed>,
    /// Keep each API request and reply, for /emulator/exchanges
    #[arg(long)]
    record: bool,
}

impl Emulate {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let policy = named_policy(flag).map(|file| Policy::load(&file)).transpose()?;
        let templates = policy.map(|loaded| sandbox::template_seeds(&loaded.policy)).unwrap_or_default();
        let config =
            emulator::Config { cloud: load_cloud(self.cloud.as_deref())?, templates, record: self.record };
        block_on(async {
            let listener = tokio::net::TcpListener::bind(self.listen).await;
            let listener = listener
                .with_context(|| format!("cannot listen on {}; choose another with --listen", self.listen))?;
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            super::output::text(&format!("http://{}", listener.local_addr()?))?;
            tokio::select! {
                result = emulator::serve_with_buckets(listener, config, None, &self.bucket) => result?,
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            Ok(ExitCode::SUCCESS)
        })
    }
}
