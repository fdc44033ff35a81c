"""The parts of `scripts/test-vms`, which runs ebbtide on QEMU guests."""
