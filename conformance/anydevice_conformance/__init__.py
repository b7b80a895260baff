"""Runs the same tests on the CPU, on a stock device and on a patched one. Nothing here is public API."""
