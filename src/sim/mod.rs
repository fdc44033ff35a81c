//! The simulator: jobs in, from a trace or a generator, and the queue disciplines that order them.

pub mod job;
pub mod textbook;
pub mod trace;
pub mod workload;
