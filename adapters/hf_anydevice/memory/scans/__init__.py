"""The scans of hybrid models, run a piece of the sequence at a time and recomputed for the backward pass."""
