"""trl has no tests in its releases, so each trainer takes two steps, against the CPU."""
