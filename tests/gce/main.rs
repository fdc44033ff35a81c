//! The Compute Engine client against the emulator, over HTTP on a loopback port.

mod automatic;
mod bulk;
mod faults;
mod flex;
mod harness;
mod maintenance;
mod reading;
mod reservations;
