//! Starting the service: its state directory, sockets, signals and tasks; and reloading its policy.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::{UnixDatagram, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::election::{Election, Term};
use super::terms::Host;
use super::{Message, Sender, Service, cloud, listener, prologs, slurm_worker, web};
use crate::engine::{Engine, Event};
use crate::gce;
use crate::policy::{Loaded, Policy};
use crate::store::journal::Journal;
use crate::store::memory::MemoryFile;
use crate::store::spool::Spool;
use crate::store::{control_socket, write_atomically};

/// Runs until SIGTERM or SIGINT. Requests in flight are in the journal, and the next start follows them up.
pub fn serve(policy_path: PathBuf, loaded: Loaded) -> anyhow::Result<()> {
    let policy = Arc::new(loaded.policy);
    loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // The sockets and the election have a thread of their own, and outlast each term.
    let front = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let inside_front = front.enter();
    let (sender, inbox) = mpsc::unbounded_channel();
    forward_signals(&sender)?;
    let dir = &policy.state_dir;
    let spool = Spool::new(dir);
    let _lock =
        prepare(dir, &spool).with_context(|| format!("cannot use the state directory {}", dir.display()))?;
    // Each waiting job holds a connection.
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    let _ = setrlimit(Resource::Nofile, files);

    tokio::spawn(listener::listen(bind(&control_socket(dir), UnixListener::bind)?, sender.clone()));
    tokio::spawn(prologs::listen(bind(&spool.prolog_socket(), UnixListener::bind)?, sender.clone()));
    tokio::spawn(forward_wakes(bind(&spool.wake_socket(), UnixDatagram::bind)?, sender.clone()));
    let counters = web::metrics::Counters::default();
    tokio::spawn(web::serve(policy.serving.http.clone(), counters.clone(), sender.clone()));
    let election = Election::new(policy.clone());
    let duty = election.duty.clone();
    tokio::spawn(election.run(sender.clone()));
    drop(inside_front);

    let result = Host { policy_path, policy, sender, inbox, counters, early: Default::default() }.run(duty);
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Stopping]);
    front.shutdown_background();
    result
}

/// When a backup controller is added, the memory moves to where both can see it.
fn load_memory(state_dir: &Path, shared_dir: &Path) -> anyhow::Result<MemoryFile> {
    let cure = || format!("cannot use {}; give it to Slurm's user", shared_dir.display());
    fs::create_dir_all(shared_dir).with_context(cure)?;
    let (own, shared) = (state_dir.join("memory.json"), shared_dir.join("memory.json"));
    if own.exists() && !shared.exists() {
        write_atomically(&shared, &fs::read_to_string(&own)?).with_context(cure)?;
        fs::remove_file(own)?;
    }
    Ok(MemoryFile::load(shared_dir)?)
}

/// The policy file as it is now, unless it changes what only a restart can.
pub(super) fn reread(path: &Path, old: &Policy) -> Result<Loaded, String> {
    let mut loaded = Policy::load(path).map_err(|error| error.to_string())?;
    if old.serving.shadow {
        loaded.policy = loaded.policy.into_shadow();
    }
    let new = &loaded.policy;
    let fixed = [
        ("cluster", old.cluster != new.cluster),
        ("state_dir", old.state_dir != new.state_dir),
        ("shared_dir", old.serving.shared_dir != new.serving.shared_dir),
        ("http", old.serving.http != new.serving.http),
        ("cloud.project", old.cloud.project != new.cloud.project),
        ("cloud.endpoint", old.cloud.endpoint != new.cloud.endpoint),
    ];
    match fixed.iter().find(|(_, changed)| *changed) {
        Some((key, _)) => Err(format!(
            "`{key}` cannot change while the service runs; change it back, or restart the service"
        )),
        None => Ok(loaded),
    }
}

/// Returns the lock that keeps a second service out.
fn prepare(dir: &Path, spool: &Spool) -> anyhow::Result<File> {
    fs::create_dir_all(dir)
        .context("create it and give it to Slurm's user, or set `state_dir` in the policy")?;
    let lock = File::create(dir.join("lock")).context("give it to the user that runs the service")?;
    if lock.try_lock().is_err() {
        bail!("another ebbtide service is using it; stop that one first");
    }
    spool.create()?;
    fs::set_permissions(spool.dir(), fs::Permissions::from_mode(0o700))?;
    Ok(lock)
}

/// Anyone who can reach the socket may connect. Its directory, or the peer's id, says who may do what.
fn bind<S>(path: &Path, bind: impl FnOnce(PathBuf) -> std::io::Result<S>) -> anyhow::Result<S> {
    let _ = fs::remove_file(path);
    let socket = bind(path.to_owned())
        .with_context(|| format!("cannot listen on {}; is `state_dir` too long?", path.display()))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
    Ok(socket)
}

fn forward_signals(sender: &Sender) -> anyhow::Result<()> {
    for kind in [SignalKind::hangup(), SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                let _ =
                    sender.send(if kind == SignalKind::hangup() { Message::Reload } else { Message::Stop });
            }
        });
    }
    Ok(())
}

async fn forward_wakes(socket: UnixDatagram, sender: Sender) {
    while socket.recv(&mut [0]).await.is_ok() {
        while socket.try_recv(&mut [0]).is_ok() {}
        let _ = sender.send(Message::Spool);
    }
}

impl Service {
    pub(super) fn start(host: &Host, term: &Term) -> anyhow::Result<Service> {
        let (policy, sender, dir) = (&host.policy, &host.sender, &host.policy.state_dir);
        let client = gce::Client::new(policy.clone())?;
        let mut service = Service {
            policy_path: host.policy_path.clone(),
            engine: Engine::new(policy.clone()),
            sender: sender.clone(),
            cloud_poll: watch::Sender::new(cloud::Poll::new(&client, policy, Vec::new())),
            cloud: client,
            slurm: slurm_worker::Handle::start(policy, sender.clone()),
            journal: Journal::open(dir)?,
            memory: load_memory(dir, &term.shared_dir)?,
            memory_unsaved: false,
            shared_dir: term.shared_dir.clone(),
            spool: Spool::new(dir),
            policy: policy.clone(),
            batch: Default::default(),
            actions: Vec::new(),
            notes: Default::default(),
            prologs: Default::default(),
            shadow: Default::default(),
            counters: host.counters.clone(),
            boots: Default::default(),
            upkeep: Default::default(),
            money: Default::default(),
            notifier: Default::default(),
            slurm_names: Default::default(),
            blocks: Default::default(),
            withdrawals: Default::default(),
            annotated: Default::default(),
            consoles: Default::default(),
            health: Default::default(),
            warned: Default::default(),
        };
        service.recall();
        service.aim_cloud_poll();
        tokio::spawn(cloud::poll(service.cloud_poll.subscribe(), sender.clone()));
        service.log("service", format!("started, with version {} of the policy", policy.digest));
        Ok(service)
    }

    /// A policy that is refused changes nothing.
    pub(super) fn reload(&mut self) -> Result<(), String> {
        let loaded = reread(&self.policy_path, &self.policy);
        let loaded = loaded.and_then(|loaded| self.objection_to(&loaded.policy).map_or(Ok(loaded), Err));
        self.health.policy_error = loaded.as_ref().err().cloned();
        let loaded = loaded.inspect_err(|error| {
            tracing::error!(
                "the edited policy is refused, and version {} stays in force: {error}",
                self.policy.digest
            );
            self.log("policy_refused", format!("version {} stays in force: {error}", self.policy.digest));
        })?;
        loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.policy = Arc::new(loaded.policy);
        self.log("policy", format!("version {} is in force", self.policy.digest));
        self.cloud = self.cloud.with_policy(self.policy.clone());
        self.step(Event::Reload(self.policy.clone()));
        self.slurm.reconfigure(&self.policy);
        self.aim_cloud_poll();
        Ok(())
    }

    fn objection_to(&self, new: &Policy) -> Option<String> {
        let old = &self.policy;
        let fleet = self.engine.fleet();
        let in_use = |name: &str| {
            let mut nodes = fleet.pool(name).into_iter().flat_map(|pool| fleet.nodes_of(pool));
            nodes.any(|node| self.engine.node_status(node).state != crate::engine::NodeState::Off)
        };
        let dropped = old.pools.iter().find(|pool| new.pool(&pool.name).is_none() && in_use(&pool.name))?;
        Some(format!(
            "pool `{}` still has VMs; set its counts to 0, and remove it once they have gone",
            dropped.name
        ))
    }
}
