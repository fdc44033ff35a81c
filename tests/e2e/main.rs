//! End-to-end tests: the real programs, a real Slurm and real HTTP, each test in a sandbox of its own.

mod capacity;
mod configuration;
mod crashes;
mod faults;
mod flex;
mod harness;
mod jobs;
mod nodes;
mod sandbox;
