//! The simulator: jobs from a trace or a generator, through models of Slurm and the cloud, with the
//! production engine making every decision. The same inputs and seed give the same bytes.

pub mod actual;
mod agenda;
mod assumptions;
mod books;
mod client;
mod cluster;
mod demand;
pub mod faults;
pub mod job;
mod meter;
mod noise;
mod outcome;
pub mod pages;
pub mod plan;
pub mod scenario;
mod service;
mod simulation;
pub mod sweep;
#[cfg(test)]
mod tests;
pub mod textbook;
pub mod trace;
pub mod workload;

pub use cluster::{Fate, JobResult, Scheduler, Settings};
pub use outcome::{Outcome, Summary, side_by_side};
pub use simulation::{Setup, SimError, Simulation};
