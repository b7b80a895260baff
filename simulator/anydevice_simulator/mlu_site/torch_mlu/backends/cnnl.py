"""Switches of the convolution library."""

enabled = True
benchmark = False
deterministic = False
allow_tf32 = True
