//! The simulator: jobs from a trace or a generator, through models of Slurm and the cloud, with the
//! production engine making every decision. The same inputs and seed give the same bytes.

mod agenda;
mod books;
mod client;
mod cluster;
pub mod faults;
pub mod job;
mod meter;
mod noise;
mod outcome;
pub mod scenario;
mod service;
mod simulation;
#[cfg(test)]
mod tests;
pub mod textbook;
pub mod trace;
pub mod workload;

pub use cluster::{Fate, JobResult, Scheduler, Settings};
pub use outcome::{Outcome, Summary, side_by_side};
pub use simulation::{Setup, SimError, Simulation};
