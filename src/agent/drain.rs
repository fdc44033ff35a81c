//! The node's word to Slurm. A reason that the agent did not give is never overwritten or lifted.

use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;

use super::fault::{Cause, Result};
use super::node::Node;
use super::process;
use crate::slurm::Author;

pub(super) const SLURM_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REASON_CHARS: usize = 200;
/// Any other drain of the agent's may take its place.
pub const DATASET_MISSING: &str = "a dataset is missing";

impl Node {
    /// Leaves the node alone if it has another reason already.
    pub(super) fn drain(&self, name: &str, author: Author, reason: &str) -> Result<()> {
        if self.reason(name)?.is_none_or(|given| Author::Agent.words_in(&given).is_some()) {
            // Quotes and `|` would spoil the output of Slurm's own commands.
            let plain = |c: char| if c.is_ascii_graphic() && !"\"|".contains(c) { c } else { ' ' };
            let reason: String = reason.chars().take(MAX_REASON_CHARS).map(plain).collect();
            let (node, reason) = (format!("nodename={name}"), format!("reason={}", author.sign(&reason)));
            self.slurm("scontrol", &["update", &node, "state=drain", &reason])?;
        }
        Ok(())
    }

    /// Lifts the drain if it is the author's, and its reason begins with `cause`.
    pub(super) fn undrain(&self, name: &str, author: Author, cause: &str) -> Result<()> {
        if self
            .reason(name)?
            .is_some_and(|given| author.words_in(&given).is_some_and(|words| words.starts_with(cause)))
        {
            self.slurm("scontrol", &["update", &format!("nodename={name}"), "state=undrain"])?;
        }
        Ok(())
    }

    /// Why the node is closed, if it is. Slurm 24.11 keeps the reason of a drain that was lifted.
    fn reason(&self, name: &str) -> Result<Option<String>> {
        let shown = self.slurm("scontrol", &["show", "node", name])?;
        let field = |key| shown.lines().find_map(|line| line.trim_start().strip_prefix(key));
        let state = field("State=").and_then(|line| line.split(' ').next()).unwrap_or_default();
        let closed = state.split('+').any(|flag| ["DRAIN", "DOWN", "FAIL"].contains(&flag));
        Ok(field("Reason=").filter(|_| closed).map(str::to_owned))
    }

    pub(super) fn slurm(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.slurm_within(SLURM_TIMEOUT, program, arguments)
    }

    pub(super) fn slurm_within(&self, limit: Duration, program: &str, arguments: &[&str]) -> Result<String> {
        let path = self.environment.slurm_bin_dir.clone().unwrap_or_default().join(program);
        let mut command = Command::new(&path);
        command.args(arguments);
        let why = match process::run(command, limit) {
            Ok(finished) if finished.status.success() => return Ok(finished.output),
            Ok(finished) => finished.complaint(),
            Err(error) if error.kind() == ErrorKind::TimedOut => error.to_string(),
            Err(error) => format!("{error}; set EBBTIDE_SLURM_BIN_DIR"),
        };
        Err(Cause::Other.because(format!("{} failed: {why}", path.display())))
    }
}
