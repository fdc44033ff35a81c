//! sim

pub mod trace;
pub mod workload;
