"""What a call of attention asks for."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._modes import is_ordinary
from ...ops.autocast import autocast_dtype
from .masks import DescribedMask


class Call(NamedTuple):
    """The arguments of torch's attention, in (B, H, L, D), and the two that transformers adds."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    softcap: float = 0.0
    sinks: Tensor | None = None

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(part.requires_grad for part in self[:3])

    def suits_own_kernels(self) -> bool:
        """False too for a wrong call, which must end in torch's own error."""
        query, key, value, mask = self[:4]
        if not (query.ndim == key.ndim == 4 and value.shape[:-1] == key.shape[:-1] and value.numel()):
            return False
        if not query.is_floating_point() or len({autocast_dtype(part) for part in self[:3]}) > 1:
            return False
        batch, heads, length, head_dim = query.shape
        if key.shape[0] not in (1, batch) or key.shape[3] != head_dim or not 0 <= self.dropout_p <= 1:
            return False
        if heads % key.shape[1] if self.enable_gqa else key.shape[1] not in (1, heads):
            return False
        if mask is None:
            return True
        sizes = zip(reversed(mask.shape), (key.shape[2], length, heads, batch), strict=False)
        broadcasts = 2 <= mask.ndim <= 4 and all(size in (1, wanted) for size, wanted in sizes)
        is_mask = mask.dtype == torch.bool or mask.is_floating_point()
        # A learned bias needs a gradient as large as the scores themselves.
        return broadcasts and is_mask and not (self.is_causal or mask.requires_grad)


def read_sdpa(arguments: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
    """None for wrong arguments, and where a mode or a subclass comes first. A mode then calls again."""
    if torch._C._is_torch_function_mode_enabled() or len(arguments) > 6 or options.keys() & Call._fields[8:]:
        return None
    try:
        call = Call(*arguments, **options)
    except TypeError:
        return None
    tensors = call[:3] if call.attn_mask is None or type(call.attn_mask) is DescribedMask else call[:4]
    return call if all(is_ordinary(part) and part.device == call.query.device for part in tensors) else None  # type: ignore[union-attr]


def read_layer(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Call:
    """From transformers' attention interface. Its sdpa is causal only where it is given no mask."""
    is_causal = options.get("is_causal")
    is_causal = getattr(layer, "is_causal", True) if is_causal is None else is_causal
    return Call(
        query, key, value, None if mask is None else mask[..., : key.shape[2]].to(query.device),
        float(options.get("dropout", 0)), bool(is_causal) and mask is None and query.shape[2] > 1,
        options.get("scaling"), True, float(options.get("softcap") or 0), options.get("s_aux"),
    )  # fmt: skip
