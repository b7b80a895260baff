"""Fixes to transformers."""
