"""diffusers, built small, against the CPU. Its own tests come from a checkout."""
