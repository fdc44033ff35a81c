//! The node side, through the real program. Every server that it calls is one that the test started.

mod boot;
mod disks;
mod harness;
mod health;
mod outside;
mod program;
mod staging;
mod startup;
mod storage;
