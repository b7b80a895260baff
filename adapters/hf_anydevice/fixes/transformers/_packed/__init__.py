"""Loads and saves packed models through transformers. The layers and formats are in `memory.packed`."""
