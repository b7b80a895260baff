"""The tiled kernel: online softmax in plain operators, with memory linear in length."""

from .function import tiled_attention
from .plan import total_memory

__all__ = ["tiled_attention", "total_memory"]
