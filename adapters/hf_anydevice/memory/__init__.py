"""Ways to need less memory: weights that stay packed, and a loss that is computed in chunks."""
