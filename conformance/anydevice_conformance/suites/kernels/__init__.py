"""Whether the device's kernels give the CPU's numbers, by the comparison of `run --verify`."""
