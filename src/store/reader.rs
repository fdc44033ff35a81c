//! Reading the journal away from the thread that writes it, in a way that can be cancelled.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, ensure};
use rusqlite::{InterruptHandle, OpenFlags};

use super::database;
use super::journal::{Journal, Query};

const MAX_ANSWER_BYTES: usize = 128 << 20;

/// For one question. Its clones share the cancellation.
#[derive(Clone, Default)]
pub struct Reader {
    path: PathBuf,
    /// Tells the writer of damage that a query finds.
    damage: Arc<OnceLock<String>>,
    cancelled: Arc<AtomicBool>,
    interrupt: Arc<Mutex<Option<InterruptHandle>>>,
}

impl Journal {
    pub fn reader(&self) -> Reader {
        Reader { path: self.path.clone(), damage: self.damage.clone(), ..Reader::default() }
    }
}

impl Reader {
    pub fn new(state_dir: &std::path::Path) -> Reader {
        Reader { path: database::path(state_dir), ..Reader::default() }
    }

    pub fn open(&self) -> anyhow::Result<Journal> {
        let (connection, _) = database::connect(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)
            .with_context(|| format!("cannot open {}", self.path.display()))?;
        *self.interrupt.lock().expect("nothing panics under this lock") =
            Some(connection.get_interrupt_handle());
        let mut journal = Journal::new(self.path.clone(), Some(connection));
        journal.damage = self.damage.clone();
        Ok(journal)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
        if let Some(query) = &*self.interrupt.lock().expect("nothing panics under this lock") {
            query.interrupt();
        }
    }

    /// Matching events as a JSON array, oldest first. A standby that has never acted has no journal, and no events.
    pub fn events_as_json(&self, query: &Query) -> anyhow::Result<String> {
        let (mut texts, mut bytes) = (Vec::new(), 0);
        if self.path.exists() {
            self.open()?.for_each_event(query, |entry| {
                ensure!(!self.cancelled.load(Ordering::Relaxed), "the query was cancelled");
                let text = serde_json::to_string(&entry)?;
                bytes += text.len();
                ensure!(
                    bytes <= MAX_ANSWER_BYTES,
                    "the answer is over the limit of {} MiB; ask for fewer events",
                    MAX_ANSWER_BYTES >> 20
                );
                texts.push(text);
                Ok(())
            })?;
        }
        texts.reverse();
        Ok(format!("[{}]", texts.join(",")))
    }
}
