//! The simulator: jobs from a trace or a generator, through models of Slurm and the cloud, with the
//! production engine making every decision. The same inputs and seed give the same bytes.

pub(crate) mod actual;
mod agenda;
mod assumptions;
mod books;
mod client;
mod cluster;
mod demand;
pub(crate) mod faults;
pub mod job;
mod meter;
mod noise;
mod outcome;
pub(crate) mod pages;
pub(crate) mod plan;
pub(crate) mod scenario;
mod service;
mod simulation;
mod summary;
pub(crate) mod sweep;
#[cfg(test)]
mod tests;
pub mod textbook;
pub mod trace;
pub mod workload;

pub(crate) use cluster::{Fate, Scheduler};
pub(crate) use outcome::Outcome;
pub(crate) use simulation::{Setup, SimError, Simulation};
pub(crate) use summary::{Summary, side_by_side};
