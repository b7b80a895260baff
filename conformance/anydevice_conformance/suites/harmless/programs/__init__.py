"""Legal uses of torch and transformers. Each takes a `Trial`, and returns what its user would look at."""
