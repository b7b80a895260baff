"""Code that comes with a model (`trust_remote_code`): how it is loaded, and what it may import."""
