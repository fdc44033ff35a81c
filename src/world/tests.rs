//! The world, driven as the simulator drives it.
