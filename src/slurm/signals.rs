//! Warning, signalling and requeueing a job that is running.

use super::REASON_PREFIX;
use super::client::{Client, Error, one_line};

const MAX_WARNING: usize = 400;

impl Client {
    /// Writes to the job's comment, and to its output or terminal.
    pub async fn warn_job(&self, id: u32, text: &str) -> Result<(), Error> {
        let message = format!("{REASON_PREFIX}{}", one_line(text, MAX_WARNING));
        let shown = self.run("scontrol", &["notify", &id.to_string(), &message]).await;
        self.annotate(&[id], text).await.and(shown.map(drop))
    }

    /// Reaches the batch script, its children and every step.
    pub async fn signal_job(&self, id: u32, signal: &str) -> Result<(), Error> {
        self.run("scancel", &[&format!("--signal={signal}"), "--full", &id.to_string()]).await.map(drop)
    }

    /// Also works on a batch job that has just ended.
    pub async fn requeue_job(&self, id: u32) -> Result<(), Error> {
        self.run("scontrol", &["requeue", &id.to_string()]).await.map(drop)
    }
}
