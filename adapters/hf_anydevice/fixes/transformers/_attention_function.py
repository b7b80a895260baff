"""Our kernels behind transformers' attention interface."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...attention._autocast import autocast
from ...attention._dispatch import attend, attend_under_mask
from ...attention._native import fuses
from ...attention._packed import attend_packed
from ...attention._problem import Options
from ...attention._sdpa import is_long
from ...attention._tiled import device_tile_bytes
from ._patterns import Pattern, as_tensor

# What only the model's own attention can add.
_FOREIGN = ("head_mask", "position_bias")


def anydevice_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """From (B, H, L, D) to (B, L, H, Dv). Masks are read as transformers' sdpa reads them."""
    if any(others.get(name) is not None for name in _FOREIGN) or _is_learned(attention_mask):
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        if softcap or s_aux is not None or others.get("head_mask") is not None:
            raise ValueError(
                f"{type(module).__name__} has a head mask, or a learned bias beside a softcap or sinks, "
                'which the tiled kernel does not take. Load the model with attn_implementation="eager".'
            )
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, **others}
        return sdpa_attention_forward(module, query, key, value, as_tensor(attention_mask), **options)

    q, k, v = (autocast(part).transpose(1, 2) for part in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    settings = Options(scale, softcap=float(softcap or 0), dropout_p=float(dropout), sinks=s_aux)
    if isinstance(attention_mask, Pattern) and not torch.compiler.is_compiling():
        return _attend_in_pattern(q, k, v, attention_mask, settings), None
    mask = as_tensor(attention_mask)
    if mask is not None:
        return attend_under_mask(q, k, v, mask[..., : k.shape[1]].to(q.device), settings), None
    if q.shape[1] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        # Without a mask, keys beyond the queries are the unwritten slots of a static cache.
        k, v, settings = k[:, : q.shape[1]], v[:, : q.shape[1]], settings._replace(right=0)
    return attend(q, k, v, settings).out, None


def _is_learned(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.requires_grad


def _attend_in_pattern(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, settings: Options) -> Tensor:
    settings = settings._replace(left=pattern.band[0], right=pattern.band[1])
    if pattern.lengths is None:
        return attend(
            q, k, v, settings, None if pattern.real_keys is None else pattern.real_keys.to(q.device)
        ).out
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    out = attend_packed(q, k, v, pattern.lengths, pattern.lengths, None, settings).out
    return out.unflatten(0, (pattern.batch, pattern.length))


def suits_fused_kernel(pattern: Pattern, query: Tensor, dropout: float) -> bool:
    """Whether the device's own kernel would take the dense mask, and the mask is small enough to build."""
    if torch.compiler.is_compiling():
        return True  # a compiled layer gets the mask that it would have got without us
    if pattern.lengths is not None:
        return False
    if pattern.batch * pattern.length**2 * query.dtype.itemsize > device_tile_bytes(query.device):
        return False
    query = autocast(query)
    mask = torch.ones(1, 1, 1, pattern.length, dtype=torch.bool, device=query.device)
    return fuses(query, query, query, mask, dropout, False, False)


def is_worth_tiling(module: Any, query: Tensor, key: Tensor, options: dict[str, Any]) -> bool:
    """For eager attention, whose weights someone may be waiting for."""
    if torch.compiler.is_compiling() or options.get("output_attentions") or module.config.output_attentions:
        return False
    return is_long(query.shape[2], key.shape[2], query.shape[0] * query.shape[1], query.device)
