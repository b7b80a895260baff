"""How many tokens each expert gets, and where they end."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._modes import is_ordinary
from ...patching import Original

_copies = WeakIdKeyDictionary()


def on_host(offsets: Tensor) -> Tensor:
    """Copied once for all the grouped products of a layer, forward and backward.

    The tensor is the layer's own, which no code of the user's is handed.
    """
    # An inference tensor has no version to show a write.
    if not is_ordinary(offsets) or offsets.is_cpu or offsets.is_inference():
        return offsets
    copy, version = _copies.get(offsets, (None, None))
    if copy is None or version != offsets._version:
        copy = offsets.cpu()
        _copies[offsets] = copy, offsets._version
    return copy


def count_ids(histc: Original, ids: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """`torch.histc` for the experts' ids, which are whole numbers."""
    if (min, max) != (0, bins - 1) or bins < 2 or ids.ndim != 1:
        return histc(ids, bins, min, max)
    return (ids == torch.arange(bins, dtype=ids.dtype, device=ids.device)[:, None]).sum(1, dtype=ids.dtype)
