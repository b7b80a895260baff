"""A module for each kind of device, and two for any machine. Its `check(evidence)` yields findings."""
