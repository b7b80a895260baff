"""Other ways to serve a call of torch's attention. Each gives None for a call that torch should keep."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...attention._autocast import autocast, without_autocast
from ...attention._native import fuses
from ...attention._sdpa import is_long, tiled_sdpa
from ...patching import Original

# Up to here Metal takes its kernels for decoding.
_FEW_QUERIES = 8


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(part.requires_grad for part in self[:3])

    def autocast(self) -> Call:
        return Call(*(autocast(part) if isinstance(part, Tensor) else part for part in self))  # type: ignore[arg-type]


def read(arguments: tuple[Any, ...], options: dict[str, Any], device_type: str) -> Call | None:
    """None for another device, a wrong call, or tensors that are traced or bring their own attention."""
    query = arguments[0] if arguments else options.get("query")
    if type(query) is not Tensor or query.device.type != device_type or query.is_nested:
        return None
    try:
        call = Call(*arguments, **options)
    except TypeError:
        return None
    if all(part is None or (type(part) is Tensor and part.device == query.device) for part in call[:4]):
        return call
    return None


def tiled_if_long(_: Original, call: Call) -> Tensor | None:
    query, key = call[:2]
    if query.ndim != 4 or key.ndim != 4 or torch.compiler.is_compiling():
        return None
    if not is_long(query.shape[2], key.shape[2], query.shape[0] * query.shape[1], query.device):
        return None
    # Function transforms cannot see through the tiled kernel, and a trace would keep its loops.
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return None
    call = call.autocast()
    if not _suits_tiled(call) or fuses(*call[:6], call.enable_gqa):
        return None
    return tiled_sdpa(*call).contiguous()


def _suits_tiled(call: Call) -> bool:
    query, key, value, mask = call[:4]
    batch, heads, _, head_dim = query.shape
    if value.shape[:-1] != key.shape[:-1] or key.shape[0] not in (1, batch) or key.shape[3] != head_dim:
        return False
    if not (query.is_floating_point() and query.dtype == key.dtype == value.dtype and value.numel()):
        return False
    if heads % key.shape[1] if call.enable_gqa else key.shape[1] not in (1, heads):
        return False
    # A learned bias needs a gradient as large as the scores themselves.
    return mask is None or not (mask.requires_grad or mask.ndim > 4)


def around_forward_kernel(original: Original, call: Call) -> Tensor | None:
    needs_grad = call.needs_grad()
    if call.dropout_p > 0 and not needs_grad:
        return _unfused(call.autocast())
    query, mask = call.query, call.attn_mask
    if mask is None or query.ndim < 2 or torch.compiler.is_compiling():
        return None
    if torch._C._are_functorch_transforms_active():
        return None
    kernel = query.device, autocast(query[:0]).dtype, query.shape[-1], query.shape[-2] <= _FEW_QUERIES
    if not _gives_nan_for_masked_rows(original, *kernel, needs_grad):
        return None
    is_boolean = mask.dtype == torch.bool
    blind = ~(mask if is_boolean else autocast(mask) != -math.inf).any(-1, keepdim=True)
    opened = call._replace(attn_mask=mask.masked_fill(blind, True if is_boolean else 0))
    return original(**opened._asdict()).masked_fill(blind, 0)


def _unfused(call: Call) -> Tensor:
    """What torch runs when a gradient is needed, so that both draw the same random numbers."""
    query, key, value, mask = call[:4]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -math.inf)
    with without_autocast(query.device):
        return torch._scaled_dot_product_attention_math(
            query,
            key,
            value,
            mask,
            call.dropout_p,
            call.is_causal,
            scale=call.scale,
            enable_gqa=call.enable_gqa,
        )[0]


@functools.cache
def _gives_nan_for_masked_rows(
    attend: Original,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    has_few_queries: bool,
    needs_grad: bool,
) -> bool:
    length = 2 if has_few_queries else 4 * _FEW_QUERIES
    ones = torch.ones(1, 1, length, head_dim, dtype=dtype, device=device, requires_grad=needs_grad)
    nothing = torch.zeros(1, 1, length, length, dtype=torch.bool, device=device)
    # Checkpointing counts the tensors that each pass saves, and only its first pass would come here.
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved):
        return bool(attend(ones, ones, ones, nothing).isnan().any())
