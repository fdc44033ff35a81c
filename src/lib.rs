//! The library behind the ebbtide programs. `docs/architecture.md` is the code map.
//!
//! Only the programs and their tests use it; the supported interface is the command line.

pub mod agent;
pub mod cli;
pub mod cloud;
mod control;
pub mod emulator;
mod engine;
#[cfg(test)]
mod fuzz;
pub mod gce;
pub mod hooks;
mod import;
mod install;
pub mod machines;
mod names;
mod net;
mod notify;
pub mod policy;
mod report;
mod retry;
mod sandbox;
mod service;
pub mod sim;
pub mod slurm;
mod store;
pub mod time;
pub mod world;
