"""Where each expert's tokens end, copied to the host once for all the grouped products of a layer."""

from __future__ import annotations

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._modes import is_ordinary

_copies = WeakIdKeyDictionary()


def on_host(offsets: Tensor) -> Tensor:
    """torch's loop reads them wherever they are, and its backward pass is given the same tensor."""
    # An inference tensor has no version to show a write.
    if not is_ordinary(offsets) or offsets.is_cpu or offsets.is_inference():
        return offsets
    copy, version = _copies.get(offsets, (None, None))
    if copy is None or version != offsets._version:
        copy = offsets.cpu()
        _copies[offsets] = copy, offsets._version
    return copy
