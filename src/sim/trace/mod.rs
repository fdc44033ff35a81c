//! sim/trace
