//! Metrics, the status page, shadow mode, teardown and node lists.
