"""sentence-transformers, built small, against the CPU."""
