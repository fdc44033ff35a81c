//! The state directory's lock, spool and sockets, which are made again if they vanish or are replaced.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use tokio::net::{UnixDatagram, UnixListener};
use tokio::task::{JoinHandle, block_in_place};

use super::{Message, Sender, listener, prologs};
use crate::store::spool::Spool;
use crate::store::{FileId, control_socket};

const CHECK_EVERY: Duration = Duration::from_secs(2);

/// What one check has found.
pub(super) enum Finding {
    Intact,
    /// The lock or a socket had gone, and is back.
    Restored,
    Unusable(anyhow::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("another ebbtide service is using it; stop that one first")]
struct Taken;

/// Keeps a second service out of a state directory.
pub(super) struct Lock {
    dir: PathBuf,
    /// The directory itself, whose lock outlasts an emptying, and the file that earlier releases lock.
    held: [Option<File>; 2],
}

impl Lock {
    pub fn take(dir: &Path) -> anyhow::Result<Lock> {
        let mut lock = Lock { dir: dir.to_owned(), held: [None, None] };
        lock.renew()?;
        Ok(lock)
    }

    /// Returns whether anything had to be locked anew.
    fn renew(&mut self) -> anyhow::Result<bool> {
        let mut renew = || {
            fs::create_dir_all(&self.dir)
                .context("create it and give it to Slurm's user, or set `state_dir` in the policy")?;
            let mut renewed = false;
            for (held, path) in self.held.iter_mut().zip([self.dir.clone(), self.dir.join("lock")]) {
                if held.as_ref().is_some_and(|file| FileId::of_open(file) == FileId::at(&path)) {
                    continue;
                }
                let file = if path == self.dir { File::open(&path) } else { File::create(&path) };
                let file = file.context("give it to the user that runs the service")?;
                file.try_lock().map_err(|_| Taken)?;
                (*held, renewed) = (Some(file), true);
            }
            anyhow::Ok(renewed)
        };
        renew().with_context(|| format!("cannot use the state directory {}", self.dir.display()))
    }
}

pub(super) struct StateDir {
    lock: Lock,
    service: Sender,
    /// The control, prolog and wake sockets, each with the task that listens on it.
    sockets: [Option<(Option<FileId>, JoinHandle<()>)>; 3],
}

impl StateDir {
    pub fn open(lock: Lock, service: Sender) -> anyhow::Result<StateDir> {
        let mut dir = StateDir { lock, service, sockets: Default::default() };
        dir.restore()?;
        Ok(dir)
    }

    /// A few calls of `stat` also notice a mount and a change on a network file system, which inotify misses.
    pub async fn watch(mut self) {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let finding = match block_in_place(|| self.restore()) {
                Ok(false) => Finding::Intact,
                Ok(true) => Finding::Restored,
                Err(error) if error.is::<Taken>() => {
                    tracing::error!("stopping, as two services must not act at once: {error:#}");
                    return drop(self.service.send(Message::Stop));
                }
                Err(error) => Finding::Unusable(error),
            };
            let _ = self.service.send(Message::StateDir(finding));
        }
    }

    /// Returns whether anything was missing.
    fn restore(&mut self) -> anyhow::Result<bool> {
        let mut restored = self.lock.renew()?;
        let spool = Spool::new(&self.lock.dir);
        type Listen = fn(&Path, Sender) -> io::Result<JoinHandle<()>>;
        let wanted: [(PathBuf, Listen); 3] = [
            (control_socket(&self.lock.dir), |path, service| {
                Ok(tokio::spawn(listener::listen(UnixListener::bind(path)?, service)))
            }),
            (spool.prolog_socket(), |path, service| {
                Ok(tokio::spawn(prologs::listen(UnixListener::bind(path)?, service)))
            }),
            (spool.wake_socket(), |path, service| {
                Ok(tokio::spawn(forward_wakes(UnixDatagram::bind(path)?, service)))
            }),
        ];
        for (socket, (path, listen)) in self.sockets.iter_mut().zip(wanted) {
            if socket.as_ref().is_some_and(|(id, _)| id.is_some() && *id == FileId::at(&path)) {
                continue;
            }
            spool
                .create()
                .and_then(|()| fs::set_permissions(spool.dir(), fs::Permissions::from_mode(0o700)))
                .with_context(|| format!("cannot make {}", spool.dir().display()))?;
            let _ = fs::remove_file(&path);
            let task = listen(&path, self.service.clone())
                .with_context(|| format!("cannot listen on {}; is `state_dir` too long?", path.display()))?;
            socket.replace((FileId::at(&path), task)).inspect(|(_, old)| old.abort());
            // Anyone who can reach the socket may connect. Its directory, or the peer's id, says who may do what.
            fs::set_permissions(&path, fs::Permissions::from_mode(0o666))?;
            restored = true;
        }
        Ok(restored)
    }
}

async fn forward_wakes(socket: UnixDatagram, sender: Sender) {
    while socket.recv(&mut [0]).await.is_ok() {
        while socket.try_recv(&mut [0]).is_ok() {}
        let _ = sender.send(Message::Spool);
    }
}
