"""Fixes that leave results as they were, and ask less of the device. The evidence is in docs/speed.md."""

SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers"
