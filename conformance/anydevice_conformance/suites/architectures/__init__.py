"""Every model type that builds small, forward and backward, against the CPU."""
