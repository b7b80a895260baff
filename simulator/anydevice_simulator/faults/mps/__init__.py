"""Faults of torch on Apple GPUs."""
