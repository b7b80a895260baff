"""Fixes to torch."""
