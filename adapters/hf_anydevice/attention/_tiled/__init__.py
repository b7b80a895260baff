"""The tiled kernel: online softmax in plain operators, with memory linear in length."""

from .function import tiled_attention
from .plan import device_tile_bytes

__all__ = ["device_tile_bytes", "tiled_attention"]
