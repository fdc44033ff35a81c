//! An installation on a controller: writing Slurm's side of it, and checking all of it.

pub mod conf;
pub mod doctor;
mod topology;
mod transition;
