//! The emulator, from outside: over HTTP, against Google's API description, and with Google's client.

mod capacity;
mod faults;
mod guests;
mod harness;
mod instances;
mod outside;
