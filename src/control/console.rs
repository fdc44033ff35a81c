//! The answer to `console`.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Request, Status, ask};
use crate::store::consoles::Saved;
use crate::time::Time;

/// In one request.
pub const MAX_NODES: usize = 64;
pub const NOT_TRUSTED: &str = "only root and Slurm's user may read a console";
const STATUS_LINES: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Live,
    Saved,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NodeConsole {
    pub node: String,
    /// Whether the name is a node's.
    pub known: bool,
    /// `None` if there is no console to show.
    pub source: Option<Source>,
    pub zone: Option<String>,
    pub read_at: Option<Time>,
    pub text: Option<String>,
    /// When the console of the node's last failed VM was saved, whichever is shown.
    pub saved_at: Option<Time>,
    /// Why a console that was wanted could not be read.
    pub error: Option<String>,
}

/// Stands for the text of an open breaker's console, wherever any user can see it.
pub fn withheld(node: &str) -> String {
    format!("({NOT_TRUSTED}: `sudo ebbtide console --saved {node}`)")
}

/// Gives each open breaker the last lines of its console, if our user may read them.
pub fn reveal(state_dir: &Path, status: &mut Status) {
    let consoles = status.pools.iter_mut().filter_map(|pool| pool.breaker.as_mut()?.console.as_mut());
    for console in consoles.filter(|console| console.text == withheld(&console.node)) {
        let request = Request::Console { nodes: vec![console.node.clone()], saved: true };
        if let Some(mut saved) =
            ask::<Vec<NodeConsole>>(state_dir, &request).ok().and_then(|mut all| all.pop())
        {
            saved.keep_last(STATUS_LINES);
            console.text = saved.text.unwrap_or("(no longer saved)".into());
        }
    }
}

impl NodeConsole {
    pub fn keep_last(&mut self, count: usize) {
        if let Some(text) = &mut self.text {
            let lines: Vec<&str> = text.lines().collect();
            *text = lines[lines.len().saturating_sub(count)..].join("\n");
        }
    }

    pub fn from_store(node: String, stored: io::Result<Option<Saved>>) -> NodeConsole {
        match stored {
            Ok(Some(Saved { zone, read_at, text, .. })) => NodeConsole {
                node,
                known: true,
                source: Some(Source::Saved),
                zone: Some(zone),
                read_at: Some(read_at),
                text: Some(text),
                saved_at: Some(read_at),
                error: None,
            },
            Ok(None) => NodeConsole { node, ..NodeConsole::default() },
            Err(error) => {
                let error = Some(format!("its saved console cannot be read: {error}"));
                NodeConsole { node, error, ..NodeConsole::default() }
            }
        }
    }
}
