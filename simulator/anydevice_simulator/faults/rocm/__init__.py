"""Faults of torch, and of the libraries beneath it, on AMD GPUs."""
