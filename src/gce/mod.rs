//! gce
