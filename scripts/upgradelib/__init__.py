"""The parts of `scripts/test-upgrade`."""
