"""Quantized checkpoints: where they are loaded, and how those without a kernel stay small."""
