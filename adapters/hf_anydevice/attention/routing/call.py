"""Reads the arguments of a call of attention."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.autocast import autocast_dtype
from .masks import DescribedMask

# Any other subclass of Tensor may bring its own attention.
_KNOWN_TYPES = (Tensor, torch.nn.Parameter, DescribedMask)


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
        query, key, value = self[:3]
        return torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)

    def in_four_dimensions(self) -> Call | None:
        """All that stands before the heads becomes the batch. None if the tensors do not broadcast."""
        query, key, value, mask = self[:4]
        ranks = [part.ndim for part in self[:3]]
        if min(ranks) < 2 + self.enable_gqa or (mask is not None and not 2 <= mask.ndim <= max(ranks)):
            return None
        try:
            batch = torch.broadcast_shapes(*(part.shape[:-3] for part in self[:3]))
            mask = None if mask is None else _folded(mask, batch, may_share=True)
        except RuntimeError:
            return None
        query, key, value = (_folded(part, batch, may_share=False) for part in self[:3])
        return self._replace(query=query, key=key, value=value, attn_mask=mask)

    def suits_own_kernels(self) -> bool:
        """Also false for a wrong call, so that it ends in torch's own error."""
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


def _folded(tensor: Tensor, batch: torch.Size, may_share: bool) -> Tensor:
    last = (1, *tensor.shape)[-3:]
    if may_share and tensor.ndim <= len(batch) + 3 and tensor.shape[:-3].numel() == 1:
        return tensor.reshape(1, *last)
    return tensor.expand(*batch, *last).reshape(batch.numel(), *last)


def read_sdpa(arguments: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
    """Gives None for wrong arguments and for unusual tensors, which are left to torch."""
    if len(arguments) > 6 or options.keys() & Call._fields[8:]:
        return None
    try:
        call = Call(*arguments, **options)
    except TypeError:
        return None
    tensors: tuple[Any, ...] = call[:3] if call.attn_mask is None else call[:4]
    for tensor in tensors:
        if type(tensor) not in _KNOWN_TYPES or tensor.is_nested or tensor.device != call.query.device:
            return None
    return call


def kind_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable | None:
    """All that a call of SDPA says but for its tensors' values. None if an argument is unusual."""
    facts: list[Hashable] = [torch.is_grad_enabled(), *options]
    try:
        device_type = arguments[0].device.type
        facts.append(torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type))
        for value in (*arguments, *options.values()):
            if type(value) is Tensor:
                facts += value.shape, value.stride(), value.dtype, value.device, value.requires_grad
            elif value is None or type(value) in (bool, int, float):
                facts.append(value)
            else:
                return None
    except (AttributeError, IndexError, RuntimeError):  # no query, a nested one, or a device without autocast
        return None
    return tuple(facts)


def read_layer(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Call:
    """Reads a call of transformers' attention interface, which is causal only where it has no mask."""
    is_causal = options.get("is_causal")
    is_causal = getattr(layer, "is_causal", True) if is_causal is None else is_causal
    return Call(
        query, key, value, None if mask is None else mask[..., : key.shape[2]].to(query.device),
        float(options.get("dropout", 0)), bool(is_causal) and mask is None and query.shape[2] > 1,
        options.get("scaling"), True, float(options.get("softcap") or 0), options.get("s_aux"),
    )  # fmt: skip
