//! Slurm: hostlists, reading its state, commanding it, and writing its configuration. Knows nothing of the cloud.

mod census;
mod client;
pub mod conf;
mod control;
mod controllers;
pub mod hostlist;
mod jobs;
mod nodes;
pub mod resume_file;
mod running;
mod runs;
mod settings;

pub use census::Census;
pub use client::{Client, Error};
pub use control::Reservation;
pub use controllers::Controllers;
pub use jobs::JobRow;
pub use nodes::{Base, NodeDetail, NodeRow, State};
pub use running::RunningJob;
pub use runs::{RunRow, RunState};
pub use settings::{Settings, Version};

/// Starts the reason of every drain or down of ours, which is how we know them again.
pub const REASON_PREFIX: &str = "ebbtide: ";
/// Starts the reason with which the agent drains a node that fails its health check.
pub const HEALTH_PREFIX: &str = "ebbtide-health: ";
