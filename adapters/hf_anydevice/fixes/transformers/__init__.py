"""Fixes to transformers."""

SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers"
