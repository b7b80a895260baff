"""Estimates whether upstream's scans fit on the device.

Free memory plays no part, so a run repeats exactly.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...attention._tiled import total_memory
from ...attention.packing.scope import running
from ...attention.routing.running import current

# The entries of a configuration's `layer_types` for layers that have a scan.
_SCANNING = ("linear_attention", "hybrid")
# A layer that needs less than this share of the device's memory is left to upstream without more thought.
_TINY_LAYER = 2**-10


def overflows(stream: Tensor, layer_bytes: int, needs_grad: bool) -> bool:
    """`stream` is an input of the running scan, whose layer needs `layer_bytes`."""
    total, record, need = total_memory(stream.device), current.record, layer_bytes
    if record.models and needs_grad and record.keeps_every_layer:
        # Packed samples run a few at a time, and all of them wait for the one backward pass.
        tokens = stream.shape[:2].numel()
        layer_bytes = layer_bytes * max(running.scope.packed_tokens, tokens) // tokens
        need = layer_bytes * _scanning_layers(getattr(record.models[-1], "config", None))
    return layer_bytes >= total * _TINY_LAYER and need + record.weights_on(stream.device) > total


def _scanning_layers(config: Any) -> int:
    listed = sum(kind in _SCANNING for kind in getattr(config, "layer_types", None) or ())
    return listed or getattr(config, "num_hidden_layers", 1)
