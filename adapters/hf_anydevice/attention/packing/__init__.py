"""Samples that share a row of the batch: `_marks` finds them, and `_forward` keeps them apart."""
