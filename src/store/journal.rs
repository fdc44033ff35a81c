//! The SQLite journal: requests in flight, written before they are sent, and the history of decisions and VMs.
//!
//! Slurm and the cloud hold the truth, so the service can do without it; only history is lost.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rusqlite::{Connection, ErrorCode, OpenFlags, params};
use serde::{Deserialize, Serialize};

use crate::machines::Capacity;
use crate::report::Boot;
use crate::slurm::hostlist;
use crate::time::Time;

const VERSION: u32 = 1;
pub const MAX_EVENTS_PER_QUERY: u32 = 100_000;

const SCHEMA: &str = "
    CREATE TABLE intents (serial INTEGER PRIMARY KEY, intent TEXT NOT NULL);
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, at INTEGER NOT NULL, kind TEXT NOT NULL, pool TEXT,
        nodes TEXT NOT NULL, jobs TEXT NOT NULL, reason TEXT NOT NULL, attempt TEXT);
    CREATE TABLE boots (vm INTEGER PRIMARY KEY, at INTEGER NOT NULL, boot TEXT NOT NULL);
    CREATE INDEX boots_by_time ON boots (at);
    CREATE INDEX events_by_time ON events (at);
    CREATE TABLE event_nodes (node TEXT, event INTEGER, PRIMARY KEY (node, event)) WITHOUT ROWID;
    CREATE TABLE event_jobs (job INTEGER, event INTEGER, PRIMARY KEY (job, event)) WITHOUT ROWID;";

/// A request to the cloud whose end has not been seen. Its `requestId` is derived from the serial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub serial: u64,
    pub nodes: Vec<String>,
    pub zone: String,
    pub capacity: Capacity,
    pub sent_at: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub at: Time,
    pub kind: String,
    pub pool: Option<String>,
    pub nodes: Vec<String>,
    pub jobs: Vec<u32>,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<AttemptEntry>,
}

/// What an `attempt` event adds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptEntry {
    /// Shared by a request's start and its end. Absent if no request was sent.
    pub serial: Option<u64>,
    pub capacity: Capacity,
    pub zone: String,
    pub outcome: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Query {
    pub node: Option<String>,
    pub job: Option<u32>,
    pub pool: Option<String>,
    pub kind: Option<String>,
    pub since: Option<Time>,
    /// The newest so many.
    pub limit: u32,
}

/// What one turn of the service adds, in one transaction.
#[derive(Debug, Default)]
pub struct Batch {
    pub entries: Vec<Entry>,
    pub opened: Vec<Intent>,
    pub closed: Vec<u64>,
    /// Each replaces the record of the same VM.
    pub boots: Vec<Boot>,
}

pub struct Journal(Connection);

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("journal.db")
}

fn version_of(connection: &Connection, path: &Path) -> anyhow::Result<u32> {
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version > VERSION {
        bail!(
            "{} is from a newer release of ebbtide (format {version}); install that release again",
            path.display()
        );
    }
    Ok(version)
}

impl Journal {
    /// Opens or creates it. A damaged one is set aside, never overwritten.
    pub fn open(state_dir: &Path) -> anyhow::Result<Journal> {
        let path = path(state_dir);
        let damaged = |error: &anyhow::Error| {
            let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
            matches!(code, Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
        };
        let opened = match Journal::open_at(&path) {
            Err(error) if damaged(&error) => {
                let aside = state_dir.join(format!("journal.damaged-{}.db", Time::now().secs()));
                tracing::error!(%error, "the journal is damaged; it is kept as {}", aside.display());
                let _ = fs::rename(path.with_extension("db-wal"), aside.with_extension("db-wal"));
                fs::rename(&path, aside)?;
                Journal::open_at(&path)
            }
            result => result,
        };
        opened.with_context(|| format!("cannot open {}", path.display()))
    }

    fn open_at(path: &Path) -> anyhow::Result<Journal> {
        let connection = Connection::open(path)?;
        let version = version_of(&connection, path)?;
        // A commit survives the death of the process at once. After a power cut, the cloud is asked anyway.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
        if version == 0 {
            connection.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;"))?;
        }
        let journal = Journal(connection);
        journal.intents()?;
        Ok(journal)
    }

    pub fn open_read_only(state_dir: &Path) -> anyhow::Result<Journal> {
        let path = path(state_dir);
        let connection = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        version_of(&connection, &path)?;
        Ok(Journal(connection))
    }

    pub fn write(&mut self, batch: &Batch) -> anyhow::Result<()> {
        if batch.entries.is_empty()
            && batch.opened.is_empty()
            && batch.closed.is_empty()
            && batch.boots.is_empty()
        {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        for intent in &batch.opened {
            let mut insert = transaction.prepare_cached("INSERT OR REPLACE INTO intents VALUES (?, ?)")?;
            insert.execute(params![intent.serial as i64, serde_json::to_string(intent)?])?;
        }
        for serial in &batch.closed {
            transaction.prepare_cached("DELETE FROM intents WHERE serial = ?")?.execute([*serial as i64])?;
        }
        for boot in &batch.boots {
            let mut insert = transaction.prepare_cached("INSERT OR REPLACE INTO boots VALUES (?, ?, ?)")?;
            insert.execute(params![boot.vm as i64, boot.wanted_at.millis(), serde_json::to_string(boot)?])?;
        }
        for entry in &batch.entries {
            let attempt = entry.attempt.as_ref().map(serde_json::to_string).transpose()?;
            let (nodes, jobs) = (hostlist::compress(&entry.nodes), serde_json::to_string(&entry.jobs)?);
            let mut insert =
                transaction.prepare_cached("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?;
            let id = insert.insert(params![
                entry.at.millis(),
                entry.kind,
                entry.pool,
                nodes,
                jobs,
                entry.reason,
                attempt
            ])?;
            let mut link = transaction.prepare_cached("INSERT OR IGNORE INTO event_nodes VALUES (?, ?)")?;
            entry.nodes.iter().try_for_each(|node| link.execute(params![node, id]).map(drop))?;
            let mut link = transaction.prepare_cached("INSERT OR IGNORE INTO event_jobs VALUES (?, ?)")?;
            entry.jobs.iter().try_for_each(|job| link.execute(params![job, id]).map(drop))?;
        }
        Ok(transaction.commit()?)
    }

    pub fn intents(&self) -> anyhow::Result<Vec<Intent>> {
        let mut select = self.0.prepare("SELECT intent FROM intents ORDER BY serial")?;
        let texts = select.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
        Ok(texts.iter().filter_map(|text| serde_json::from_str(text).ok()).collect())
    }

    pub fn boot(&self, vm: u64) -> anyhow::Result<Option<Boot>> {
        Ok(self.select_boots("vm = ?", [vm as i64])?.pop())
    }

    /// The VMs asked for in a period, oldest first.
    pub fn boots(&self, since: Time, until: Time) -> anyhow::Result<Vec<Boot>> {
        self.select_boots("at BETWEEN ? AND ? ORDER BY at", [since.millis(), until.millis()])
    }

    /// Newest first.
    pub fn latest_boots(&self, count: usize) -> anyhow::Result<Vec<Boot>> {
        self.select_boots("TRUE ORDER BY at DESC LIMIT ?", [count as i64])
    }

    fn select_boots(&self, condition: &str, values: impl rusqlite::Params) -> anyhow::Result<Vec<Boot>> {
        let mut select = self.0.prepare_cached(&format!("SELECT boot FROM boots WHERE {condition}"))?;
        select
            .query_map(values, |row| row.get::<_, String>(0))?
            .map(|text| Ok(serde_json::from_str(&text?)?))
            .collect()
    }

    /// Matching events, oldest first.
    pub fn events(&self, query: &Query) -> anyhow::Result<Vec<Entry>> {
        // The narrowest index leads, so that a year of history costs no more than a day's.
        let (source, order) = match query {
            Query { job: Some(_), .. } => {
                ("event_jobs AS link JOIN events ON id = link.event AND link.job = ?2", "link.event")
            }
            Query { node: Some(_), .. } => {
                ("event_nodes AS link JOIN events ON id = link.event AND link.node = ?1", "link.event")
            }
            _ => ("events", "id"),
        };
        let mut select = self.0.prepare_cached(&format!(
            "SELECT at, kind, pool, nodes, jobs, reason, attempt FROM {source}
             WHERE (?1 IS NULL OR EXISTS (SELECT 1 FROM event_nodes WHERE node = ?1 AND event = id))
               AND (?3 IS NULL OR pool = ?3) AND (?4 IS NULL OR kind = ?4) AND (?5 IS NULL OR at >= ?5)
             ORDER BY {order} DESC LIMIT ?6"
        ))?;
        let (since, limit) = (query.since.map(Time::millis), query.limit.min(MAX_EVENTS_PER_QUERY));
        let mut rows = select.query(params![query.node, query.job, query.pool, query.kind, since, limit])?;
        let mut entries = Vec::new();
        while let Some(row) = rows.next()? {
            entries.push(Entry {
                at: Time::from_millis(row.get(0)?),
                kind: row.get(1)?,
                pool: row.get(2)?,
                nodes: hostlist::expand(&row.get::<_, String>(3)?)?,
                jobs: serde_json::from_str(&row.get::<_, String>(4)?)?,
                reason: row.get(5)?,
                attempt: row
                    .get::<_, Option<String>>(6)?
                    .map(|text| serde_json::from_str(&text))
                    .transpose()?,
            });
        }
        entries.reverse();
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(at: i64, node: &str, job: u32) -> Entry {
        let (kind, reason) = ("failed".into(), "it's \"gone\"; DROP TABLE events".into());
        Entry {
            at: Time::from_secs(at),
            kind,
            pool: None,
            nodes: vec![node.into()],
            jobs: vec![job],
            reason,
            attempt: None,
        }
    }

    #[test]
    fn events_are_found_by_node_job_and_time_after_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let entries = vec![entry(1, "c-a-1", 7), entry(2, "c-a-10", 7), entry(3, "c-a-1", 8)];
        Journal::open(dir.path())
            .unwrap()
            .write(&Batch { entries: entries.clone(), ..Batch::default() })
            .unwrap();
        let journal = Journal::open(dir.path()).unwrap();
        let times = |query: Query| -> Vec<i64> {
            journal.events(&query).unwrap().iter().map(|e| e.at.secs()).collect()
        };
        let all = Query { limit: 9, ..Query::default() };
        assert_eq!(journal.events(&all).unwrap(), entries);
        assert_eq!(times(Query { node: Some("c-a-1".into()), ..all.clone() }), [1, 3]);
        assert_eq!(times(Query { node: Some("c-a-1".into()), job: Some(7), ..all.clone() }), [1]);
        assert_eq!(times(Query { since: Some(Time::from_secs(2)), ..all.clone() }), [2, 3]);
        assert_eq!(times(Query { limit: 1, ..all }), [3]);
    }

    #[test]
    fn a_damaged_journal_is_kept_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(path(dir.path()), "not a database, but long enough to be taken for one").unwrap();
        Journal::open(dir.path()).unwrap().0.pragma_update(None, "user_version", VERSION + 1).unwrap();
        let names: Vec<_> =
            fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert!(names.iter().any(|name| name.to_string_lossy().contains("damaged")), "{names:?}");
        assert!(format!("{:#}", Journal::open(dir.path()).err().unwrap()).contains("newer release"));
    }
}
