"""The tiled kernel: online softmax in plain operators, with memory linear in length."""

from .function import tiled_attention

__all__ = ["tiled_attention"]
