"""The common model tests of transformers, with small testers, and checks of what its sdist leaves out."""
