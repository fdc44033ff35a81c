//! What runs on a node: Local SSD, staging, health checks, phase times and notices. `docs/nodes.md` is its manual.
//!
//! It opens no port and knows nothing of the engine. The controller needs only [`report`].

mod address;
mod boot;
mod console;
mod drain;
mod fault;
mod files;
mod health;
mod http;
mod jobs;
mod journal;
mod logind;
mod metadata;
mod node;
mod platform;
mod process;
mod quota;
pub mod report;
mod shutdown;
mod skipped_prolog;
mod ssd;
pub mod stage;
mod steps;
mod watch;

pub use fault::{Cause, Fault};
pub(crate) use metadata::DEFAULT_HOST as DEFAULT_METADATA_HOST;
pub(crate) use node::{Environment, Node};
pub(crate) use platform::CONFIG_FILE;
