//! sim/workload
