"""Fixes for peft."""
