"""Runs code that was written for NVIDIA on this machine's device."""
