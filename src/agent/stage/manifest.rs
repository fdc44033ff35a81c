//! What one version of a dataset holds, and how much of it is on disk.
//!
//! It is a SQLite file, so memory does not grow with the number of files. Bytes are written before they
//! are recorded, and nothing is synced: a manifest names the boot in which it was true, and is checked
//! against the disk in any other.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags, OptionalExtension, Row as SqlRow, params};

use super::entry::{Entry, Kind};
use crate::agent::fault::Result;

const FORMAT: u32 = 1;
const PAGE_ROWS: usize = 1024;
const SCHEMA: &str = "
    CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, kind INTEGER NOT NULL, size INTEGER NOT NULL,
        stamp TEXT NOT NULL, crc INTEGER, mode INTEGER NOT NULL, gid INTEGER, modified_ns INTEGER,
        disk_size INTEGER, disk_crc INTEGER, listing INTEGER NOT NULL);
    CREATE TABLE chunks (entry INTEGER, start INTEGER, crc INTEGER NOT NULL, PRIMARY KEY (entry, start));";
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT id, path, kind, size, stamp, crc, mode, gid, modified_ns, disk_size, disk_crc, listing ",
            "FROM entries ",
            $rest
        )
    };
}

pub struct Manifest(Connection);

#[derive(Clone, Debug)]
pub struct Row {
    pub id: i64,
    pub entry: Entry,
    /// Present once a file or link is complete.
    pub stored: Option<Stored>,
    /// The last listing that had it.
    pub listing: i64,
}

/// A file as it is on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    pub size: u64,
    pub crc: u32,
}

impl Manifest {
    /// An empty path makes one that vanishes when it is dropped.
    pub fn create(path: &Path) -> Result<Manifest> {
        let manifest = Manifest::connect(path, OpenFlags::default())?;
        manifest.0.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT"))?;
        Ok(manifest)
    }

    /// `None` if it is missing, damaged or in another format: its files are then fetched again.
    pub fn open(path: &Path) -> Option<Manifest> {
        let manifest = Manifest::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE).ok()?;
        let format: u32 = manifest.0.query_row("PRAGMA user_version", [], |row| row.get(0)).ok()?;
        let health: String = manifest.0.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).ok()?;
        (format == FORMAT && health == "ok").then_some(manifest)
    }

    fn connect(path: &Path, flags: OpenFlags) -> Result<Manifest> {
        let connection = Connection::open_with_flags(path, flags)?;
        // Exclusive locking needs no shared memory; the store's lock already keeps others out.
        connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;
             PRAGMA cache_size = -16384",
        )?;
        Ok(Manifest(connection))
    }

    /// Keeps all that `work` records, or none of it.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let transaction = self.0.unchecked_transaction()?;
        let result = work()?;
        transaction.commit()?;
        Ok(result)
    }

    pub fn note(&self, key: &str) -> Result<Option<String>> {
        Ok(self.0.query_row("SELECT value FROM notes WHERE key = ?", [key], |row| row.get(0)).optional()?)
    }

    pub fn set_note(&self, key: &str, value: &str) -> Result<()> {
        self.run("REPLACE INTO notes VALUES (?, ?)", params![key, value])
    }

    pub fn next_listing(&self) -> Result<i64> {
        Ok(self.0.query_row("SELECT coalesce(max(listing), 0) + 1 FROM entries", [], |row| row.get(0))?)
    }

    pub fn find(&self, path: &Path) -> Result<Option<Row>> {
        let mut statement = self.0.prepare_cached(select!("WHERE path = ?"))?;
        Ok(statement.query_row([path.as_os_str().as_bytes()], read_row).optional()?)
    }

    /// Returns false, and adds nothing, if the path is taken.
    pub fn add(&self, entry: &Entry, listing: i64) -> Result<bool> {
        let Entry { path, kind, size, stamp, crc, mode, group, modified_ns } = entry;
        let sql = "INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, ?)";
        let path = path.as_os_str().as_bytes();
        let values = params![path, *kind as u8, *size as i64, stamp, crc, mode, group, modified_ns, listing];
        Ok(self.0.prepare_cached(sql)?.execute(values)? == 1)
    }

    pub fn keep(&self, id: i64, listing: i64) -> Result<()> {
        self.run("UPDATE entries SET listing = ? WHERE id = ?", params![listing, id])
    }

    pub fn delete(&self, id: i64) -> Result<()> {
        self.drop_chunks(id)?;
        self.run("DELETE FROM entries WHERE id = ?", params![id])
    }

    pub fn set_stored(&self, id: i64, stored: Option<Stored>) -> Result<()> {
        let (size, crc) = stored.map(|stored| (stored.size as i64, stored.crc)).unzip();
        self.run("UPDATE entries SET disk_size = ?, disk_crc = ? WHERE id = ?", params![size, crc, id])
    }

    /// The start and checksum of each finished chunk of an unfinished file, in order.
    pub fn chunks(&self, id: i64) -> Result<Vec<(u64, u32)>> {
        let mut statement =
            self.0.prepare_cached("SELECT start, crc FROM chunks WHERE entry = ? ORDER BY 1")?;
        let rows = statement.query_map([id], |row| Ok((row.get::<_, i64>(0)? as u64, row.get(1)?)))?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    pub fn add_chunk(&self, id: i64, start: u64, crc: u32) -> Result<()> {
        self.run("REPLACE INTO chunks VALUES (?, ?, ?)", params![id, start as i64, crc])
    }

    pub fn drop_chunk(&self, id: i64, start: u64) -> Result<()> {
        self.run("DELETE FROM chunks WHERE entry = ? AND start = ?", params![id, start as i64])
    }

    pub fn drop_chunks(&self, id: i64) -> Result<()> {
        self.run("DELETE FROM chunks WHERE entry = ?", params![id])
    }

    /// The next rows after `id`, in the order in which they were listed.
    pub fn page(&self, after: i64) -> Result<Vec<Row>> {
        let mut statement = self.0.prepare_cached(select!("WHERE id > ? ORDER BY id LIMIT ?"))?;
        let rows = statement.query_map([after, PAGE_ROWS as i64], read_row)?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    /// `visit` may change the rows.
    pub fn each_page(&self, mut visit: impl FnMut(Vec<Row>) -> Result<()>) -> Result<()> {
        let mut after = 0;
        loop {
            let page = self.page(after)?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.id;
            visit(page)?;
        }
    }

    /// Parents come before their children.
    pub fn each_directory(&self, mut visit: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let mut statement = self.0.prepare_cached(select!("WHERE kind = 0 ORDER BY path"))?;
        statement.query_map([], read_row)?.try_for_each(|row| visit(row?.entry))
    }

    pub fn count(&self) -> Result<u64> {
        Ok(self.0.query_row("SELECT count(*) FROM entries", [], |row| row.get::<_, i64>(0))? as u64)
    }

    fn run(&self, sql: &str, values: &[&dyn rusqlite::ToSql]) -> Result<()> {
        self.0.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }
}

fn read_row(row: &SqlRow<'_>) -> rusqlite::Result<Row> {
    let entry = Entry {
        path: PathBuf::from(OsStr::from_bytes(row.get_ref(1)?.as_blob()?)),
        kind: match row.get::<_, u8>(2)? {
            0 => Kind::Directory,
            1 => Kind::File,
            2 => Kind::Gzip,
            _ => Kind::Link,
        },
        size: row.get::<_, i64>(3)? as u64,
        stamp: row.get(4)?,
        crc: row.get(5)?,
        mode: row.get(6)?,
        group: row.get(7)?,
        modified_ns: row.get(8)?,
    };
    let stored = row.get::<_, Option<i64>>(9)?.zip(row.get(10)?);
    let stored = stored.map(|(size, crc)| Stored { size: size as u64, crc });
    Ok(Row { id: row.get(0)?, entry, stored, listing: row.get(11)? })
}
