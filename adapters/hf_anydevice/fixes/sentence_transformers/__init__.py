"""Fixes for sentence-transformers."""

SOURCE = "https://github.com/huggingface/sentence-transformers/blob/main/sentence_transformers"
