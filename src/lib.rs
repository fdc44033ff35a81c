//! The library behind the ebbtide programs. `docs/architecture.md` is the code map.
//!
//! Only the programs and their tests use it; the supported interface is the command line.

pub mod agent;
pub mod cloud;
pub mod emulator;
pub mod engine;
pub mod gce;
pub mod machines;
pub mod policy;
mod retry;
pub mod sim;
pub mod time;
pub mod world;
