"""Finds kernels that return wrong numbers, by repeating a script's own calls on the CPU."""
