"""The parts of `scripts/chaos`. docs/chaos.md has a map."""
