//! What the live cluster has cost.
