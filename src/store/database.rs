//! The journal as a file: opening it, setting a damaged one aside, restoring a removed one, copying it and pruning it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, params};

use super::FileId;
use super::journal::{CANNOT_OPEN, ERA_BITS, Journal};
use crate::slurm::hostlist;
use crate::time::Time;

const VERSION: u32 = 1;
/// Rows of each kind that one round of pruning removes. It takes a few milliseconds.
const PRUNED_AT_ONCE: i64 = 500;
/// A copy of a long history is expensive to try.
const RESTORE_PAUSE: Duration = Duration::from_secs(30);

/// The database, its log and the log's index.
pub(super) type Files = [Option<FileId>; 3];

pub(super) fn files(path: &Path) -> Files {
    ["db", "db-wal", "db-shm"].map(|extension| FileId::at(&path.with_extension(extension)))
}

pub(super) fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("journal.db")
}

fn code_of(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref::<rusqlite::Error>()?.sqlite_error_code()
}

pub(super) fn is_damage(error: &anyhow::Error) -> bool {
    matches!(code_of(error), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
}

/// A full or failing disk, which may be mended while the service runs.
pub(super) fn is_disk_trouble(error: &anyhow::Error) -> bool {
    matches!(code_of(error), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}

/// Opens it, and changes nothing.
pub(super) fn connect(path: &Path, flags: OpenFlags) -> anyhow::Result<(Connection, u32)> {
    check(Connection::open_with_flags(path, flags)?, path)
}

/// Opens it for reading on a disk with no room for the log's index, which is built in memory instead.
///
/// It takes no lock, so only the one writer may use it, and only until that can write.
pub(super) fn open_in_place(path: &Path) -> anyhow::Result<Connection> {
    let connection =
        Connection::open_with_flags_and_vfs(path, OpenFlags::SQLITE_OPEN_READ_ONLY, c"unix-none")?;
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(check(connection, path)?.0)
}

fn check(connection: Connection, path: &Path) -> anyhow::Result<(Connection, u32)> {
    // Closing it would otherwise write to a file that has turned out damaged, or is a newer release's.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version > VERSION {
        bail!(
            "{} is from a newer release of ebbtide (format {version}); install that release again",
            path.display()
        );
    }
    Ok((connection, version))
}

/// Opens it for writing, or creates it.
pub(super) fn open(path: &Path) -> anyhow::Result<Connection> {
    let (mut connection, version) = connect(path, OpenFlags::default())?;
    // Even a reader holds the write lock for a moment, and a transaction that has begun by reading cannot wait for it.
    connection.set_transaction_behavior(TransactionBehavior::Immediate);
    // A commit survives the death of the process at once. After a power cut, the cloud is asked anyway.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
    if version == 0 {
        let schema = [super::journal::SCHEMA, super::records::SCHEMA].concat();
        connection
            .execute_batch(&format!("BEGIN IMMEDIATE; {schema} PRAGMA user_version = {VERSION}; COMMIT;"))?;
    }
    if !connection.table_exists(None, "event_hooks")? {
        connection.execute_batch(&format!("BEGIN IMMEDIATE; {} COMMIT;", super::journal::ADD_HOOKS))?;
    }
    connection.execute_batch(super::jobs::ADD_PARENTS)?;
    connection.query_row("SELECT count(*) FROM intents", [], |_| Ok(()))?;
    Ok(connection)
}

/// Renames the file and its log, which must be closed. Returns the new name.
pub(super) fn set_aside(path: &Path, why: &str) -> anyhow::Result<PathBuf> {
    let aside = path.with_file_name(format!("journal.{why}-{}.db", Time::now().millis()));
    let _ = fs::rename(path.with_extension("db-wal"), aside.with_extension("db-wal"));
    let _ = fs::remove_file(path.with_extension("db-shm"));
    fs::rename(path, &aside).with_context(|| format!("cannot set the {why} journal aside"))?;
    Ok(aside)
}

impl Journal {
    /// Copies it as it is at one instant, without holding up the service. `target` must not exist.
    pub fn copy_to(&self, target: &Path) -> anyhow::Result<()> {
        self.copy_beside(target)?.persist_noclobber(target)?;
        Ok(())
    }

    fn copy_beside(&self, target: &Path) -> anyhow::Result<tempfile::NamedTempFile> {
        let file = tempfile::NamedTempFile::new_in(super::directory_of(target))?;
        let name = std::path::absolute(file.path())?;
        let name = name.to_str().context("the path is not valid UTF-8")?;
        self.read(|connection| Ok(connection.execute("VACUUM INTO ?", [name])?))?;
        file.as_file().sync_all()?;
        Ok(file)
    }

    /// If its files have been removed or replaced, copies it back from the connection, which can still read them.
    /// Returns whether it did.
    pub fn restore(&mut self) -> bool {
        let rests = self.detached.as_ref().is_some_and(|(_, at)| at.elapsed() < RESTORE_PAUSE);
        if self.connection.is_none() || rests {
            return false;
        }
        let found = files(&self.path);
        let copied = (found != self.files).then(|| self.copy_back(found[0]));
        let error = copied.as_ref().and_then(|copied| copied.as_ref().err());
        let describe =
            |error| format!("journal.db was removed or replaced, and cannot be copied back: {error:#}");
        self.detached = error.map(|error| (describe(error), Instant::now()));
        copied.is_some_and(|copied| copied.is_ok())
    }

    fn copy_back(&mut self, found: Option<FileId>) -> anyhow::Result<()> {
        let copy = self.copy_beside(&self.path)?;
        copy.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        if found.is_some() && found != self.files[0] {
            let aside = set_aside(&self.path, "replaced")?;
            tracing::warn!("the file that replaced the journal is kept as {}", aside.display());
        }
        (self.connection, self.damage) = (None, Default::default());
        // SQLite would apply the old log to the new file.
        for extension in ["db-wal", "db-shm"] {
            let _ = fs::remove_file(self.path.with_extension(extension));
        }
        copy.persist(&self.path)?;
        self.connect()
    }

    /// Removes some of what ended before `before`. Returns whether there may be more.
    pub fn prune(&mut self, before: Time) -> anyhow::Result<bool> {
        if self.connection.is_none() {
            bail!(CANNOT_OPEN);
        }
        self.read(|connection| {
            let transaction = connection.unchecked_transaction()?;
            let oldest = params![before.millis(), PRUNED_AT_ONCE];
            let events: Vec<(i64, String, String)> = transaction
                .prepare_cached(
                    "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE at < ? LIMIT ?)
                     RETURNING id, nodes, jobs",
                )?
                .query_map(oldest, |row| row.try_into())?
                .collect::<Result<_, _>>()?;
            for (id, nodes, jobs) in &events {
                transaction.prepare_cached("DELETE FROM event_hooks WHERE event = ?")?.execute([id])?;
                let mut unlink = transaction
                    .prepare_cached("DELETE FROM event_nodes WHERE era = ? AND node = ? AND event = ?")?;
                for node in hostlist::expand(nodes).unwrap_or_default() {
                    unlink.execute(params![id >> ERA_BITS, node, id])?;
                }
                let mut unlink =
                    transaction.prepare_cached("DELETE FROM event_jobs WHERE job = ? AND event = ?")?;
                for job in serde_json::from_str::<Vec<u32>>(jobs).unwrap_or_default() {
                    unlink.execute(params![job, id])?;
                }
            }
            let mut most = events.len();
            for (table, time) in [("boots", "at"), ("records", "end")] {
                let rows = format!("SELECT rowid FROM {table} WHERE {time} < ? LIMIT ?");
                most = most.max(
                    transaction.execute(&format!("DELETE FROM {table} WHERE rowid IN ({rows})"), oldest)?,
                );
            }
            transaction.commit()?;
            Ok(most as i64 == PRUNED_AT_ONCE)
        })
    }
}
