//! The control socket: one line of JSON in, one out. Anyone may ask; only root and Slurm's user may change.
//!
//! The types of the answers are also what `--json` prints, so their fields are part of the interface.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, oneshot};

use super::{Message, Sender};
use crate::engine::NodeState;
use crate::machines::Capacity;
use crate::store::control_socket;
use crate::store::journal::Query;
use crate::store::memory::Breaker;
use crate::time::Time;

const MAX_REQUEST_BYTES: u64 = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(30);
const CONNECTIONS_PER_USER: usize = 128;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Answered with each [`NodeStaging`].
    Staging,
    Events(Query),
    /// `nodes` is a hostlist: the node asked about, or those of the job.
    Why {
        job: Option<u32>,
        nodes: String,
        partition: Option<String>,
    },
    Money(super::money::Request),
    /// Answered with each [`Window`](super::upkeep::Window).
    Windows,
    /// Answered with a [`Verdict`](super::upkeep::Verdict).
    Change {
        change: super::upkeep::Change,
        dry_run: bool,
    },
    Reload,
    ResetBreaker {
        pool: String,
        dry_run: bool,
    },
}

impl Request {
    pub(super) fn suits_a_shadow(&self) -> bool {
        matches!(
            self,
            Request::Status | Request::Windows | Request::Events(_) | Request::Why { .. } | Request::Reload
        )
    }
}

pub(super) struct Call {
    pub request: Request,
    pub uid: u32,
}

/// The answer as JSON, or why there is none.
pub(super) type Reply = Result<String, String>;

#[derive(Debug, Default)]
pub(super) struct Health {
    pub has_inventory: bool,
    pub policy_error: Option<String>,
    pub slurm_error: Option<String>,
    pub cloud_error: Option<String>,
    pub slurm_uid: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Active,
    /// It knows no pools or nodes.
    Standby,
    Shadow,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub cluster: String,
    pub role: Role,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby_reason: Option<String>,
    /// Both Slurm and the cloud have been read since the service started.
    pub ready: bool,
    /// An operator has stopped all changes in the cloud.
    pub paused: bool,
    pub policy: PolicyStatus,
    pub slurm_error: Option<String>,
    pub cloud_error: Option<String>,
    pub pools: Vec<PoolStatus>,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PolicyStatus {
    /// The version in force.
    pub applied: String,
    /// The version in the file; absent if that is not valid.
    pub wanted: Option<String>,
    /// Why the file is not in force.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub machine_type: String,
    pub node_count_static: u32,
    pub node_count_dynamic_max: u32,
    /// The one in force, which `idle_timeout_auto` says was learned.
    pub idle_timeout_s: f64,
    pub idle_timeout_auto: bool,
    pub states: BTreeMap<NodeState, u32>,
    pub unknown_to_slurm: u32,
    pub blocked: Option<Blocked>,
    pub breaker: Option<Breaker>,
    pub rollout: Option<crate::engine::Rollout>,
    /// So many nodes fail their health checks that none is replaced.
    pub health_alarm: bool,
    pub reservations: Vec<ReservationStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Blocked {
    pub reason: String,
    pub until: Time,
    /// Smaller requests are still made.
    pub from_size: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReservationStatus {
    pub name: String,
    pub zone: String,
    /// `ready`, `inactive`, `missing` or `unknown`.
    pub state: String,
    pub total: Option<u32>,
    pub free: Option<u32>,
    pub ours: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub pool: String,
    pub state: NodeState,
    #[serde(rename = "static")]
    pub is_static: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Ipv4Addr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// The job that waits for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<u32>,
    /// Someone else's drain reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_until: Option<Time>,
    /// When its host's maintenance may begin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance_at: Option<Time>,
    /// Its VM's template, if new VMs get another. `unknown` for a VM that ebbtide did not make.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_template: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unhealthy: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStaging {
    pub name: String,
    pub read_at: Option<Time>,
    pub datasets: Vec<crate::agent::report::DatasetReport>,
    /// Why its boot failed, or why nothing is known.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Why {
    pub nodes: Vec<NodeStatus>,
    pub waiting_since: Option<Time>,
    pub attempts: Vec<Attempt>,
    /// Everything else that happened to it.
    pub events: Vec<crate::store::journal::Entry>,
    pub next: String,
    pub next_at: Option<Time>,
}

impl Why {
    /// The attempts and the events together, in order.
    pub fn story(&self) -> Vec<(Time, String)> {
        let attempts = self.attempts.iter().map(|attempt| (attempt.at, attempt.detail.clone()));
        let events = self
            .events
            .iter()
            .map(|event| (event.at, format!("{}: {}", event.kind.replace('_', " "), event.reason)));
        let mut story: Vec<(Time, String)> = attempts.chain(events).collect();
        story.sort_by_key(|(at, _)| *at);
        story.dedup_by(|a, b| a.1 == b.1 && a.1.starts_with("renewed"));
        story
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub at: Time,
    pub capacity: Capacity,
    pub zone: String,
    pub outcome: String,
    pub detail: String,
}

#[derive(Debug, thiserror::Error)]
#[error("the service is not running ({socket}: {cause}); start it with `systemctl start ebbtide`")]
pub struct NotRunning {
    socket: String,
    cause: io::Error,
}

pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> anyhow::Result<T> {
    let socket = control_socket(state_dir);
    let connect = |socket: &Path| std::os::unix::net::UnixStream::connect(socket);
    // Before a cut-over, a shadow is the only service that there is.
    let shadow = control_socket(&crate::policy::locate::shadow_dir(state_dir));
    let connected = connect(&socket).or_else(|cause| connect(&shadow).map_err(|_| cause));
    let mut stream = connected.map_err(|cause| NotRunning { socket: socket.display().to_string(), cause })?;
    stream.set_read_timeout(Some(DEADLINE))?;
    // A refusal may come before the request has been read, which breaks the connection after the answer.
    let _ = stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes());
    let mut text = Vec::new();
    let read = io::Read::read_to_end(&mut stream, &mut text);
    if !text.ends_with(b"}") {
        read.context("the service gave no answer")?;
    }
    let reply: Result<T, String> = serde_json::from_slice(&text)
        .context("the service's answer makes no sense; restart it after an upgrade")?;
    reply.map_err(|error| anyhow!(error))
}

pub(super) async fn listen(listener: UnixListener, service: Sender) {
    // Each user has their own places, so that nobody can shut an operator out.
    let mut places = BTreeMap::<u32, Arc<Semaphore>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { continue };
        let own = places.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
        let Ok(place) = own.clone().try_acquire_owned() else {
            let error =
                format!("you have {CONNECTIONS_PER_USER} requests open, which is the limit; try again");
            let _ = stream.into_std().and_then(|mut stream| stream.write(envelope(Err(error)).as_bytes()));
            continue;
        };
        let conversation = tokio::time::timeout(DEADLINE, converse(stream, uid, service.clone()));
        tokio::spawn(async move { (conversation.await.is_ok(), drop(place)) });
    }
}

async fn converse(mut stream: UnixStream, uid: u32, service: Sender) -> Option<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES + 1)).read_until(b'\n', &mut line).await.ok()?;
    let reply = match serde_json::from_slice(&line) {
        _ if line.len() as u64 > MAX_REQUEST_BYTES => {
            Err(format!("the request is over the limit of {} MiB; name fewer nodes", MAX_REQUEST_BYTES >> 20))
        }
        Ok(request) => {
            let (sender, reply) = oneshot::channel();
            service.send(Message::Control(Call { request, uid }, sender)).ok()?;
            reply.await.ok()?
        }
        Err(error) => {
            Err(format!("the service does not understand the request ({error}); restart it after an upgrade"))
        }
    };
    stream.write_all(envelope(reply).as_bytes()).await.ok()
}

fn envelope(reply: Reply) -> String {
    match reply {
        Ok(json) => format!("{{\"Ok\":{json}}}"),
        Err(error) => serde_json::json!({ "Err": error }).to_string(),
    }
}
