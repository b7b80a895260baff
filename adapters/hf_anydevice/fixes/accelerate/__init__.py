"""Fixes to accelerate."""
