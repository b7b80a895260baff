"""Fixes for diffusers."""

SOURCE = "https://github.com/huggingface/diffusers/blob/main/src/diffusers"
