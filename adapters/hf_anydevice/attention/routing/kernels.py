"""The ways to run a call that we take. All but `own` return (B, H, L, Dv), as torch does."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, inf

from ..._modes import unobserved
from ...backends.base import gqa_option
from ...ops.autocast import autocast, autocast_dtype, without_autocast
from ...patching import Original
from .._dispatch import attend, attend_under_mask
from .._packed import attend_packed
from .._problem import Options
from .call import Call
from .masks import DescribedMask, as_tensor

# Up to here Metal takes its kernels for decoding.
_FEW_QUERIES = 8
_HALVES = (torch.float16, torch.bfloat16)


def own(call: Call, only_tiled: bool = False) -> Tensor:
    """The kernels of `hf_anydevice.attention`, giving (B, L, H, Dv) as transformers wants it."""
    q, k, v = (autocast(part).transpose(1, 2).expand(len(call.query), -1, -1, -1) for part in call[:3])
    scale, mask = q.shape[3] ** -0.5 if call.scale is None else call.scale, call.attn_mask
    options = Options(
        scale, softcap=call.softcap, dropout_p=call.dropout_p, sinks=call.sinks, deterministic=only_tiled
    )
    if isinstance(mask, DescribedMask) and not mask.pattern.was_read:
        options = options._replace(left=mask.pattern.left, right=mask.pattern.right)
        real_keys, lengths = mask.pattern.real_keys, mask.pattern.lengths
        if lengths is None:
            return attend(q, k, v, options, None if real_keys is None else real_keys.to(q.device)).out
        q, k, v = (part.flatten(0, 1) for part in (q, k, v))
        return attend_packed(q, k, v, lengths, lengths, None, options).out.unflatten(0, (len(call.query), -1))
    if mask is not None:
        return attend_under_mask(q, k, v, autocast(as_tensor(mask)), options)
    if call.is_causal:  # torch aligns it top left, and these kernels bottom right
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        options = options._replace(right=q.shape[1] - k.shape[1])
    return attend(q, k, v, options).out


def fastest(call: Call, only_tiled: bool = False) -> Tensor:
    """The math kernel keeps neither its result nor its queries and keys, so a caller may write to them."""
    if call.needs_grad():
        call = call._replace(query=call.query.clone(), key=call.key.clone())
    return own(call, only_tiled).transpose(1, 2).clone(memory_format=torch.contiguous_format)


tiled = functools.partial(fastest, only_tiled=True)


def math(call: Call) -> Tensor:
    """What torch runs when a gradient is needed, so that both draw the same random numbers."""
    query, key, value = map(autocast, call[:3])
    mask = None if call.attn_mask is None else autocast(as_tensor(call.attn_mask))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -inf)
    with without_autocast(query.device):
        return torch._scaled_dot_product_attention_math(
            query, key, value, mask, *call[4:6], scale=call.scale, **gqa_option(call.enable_gqa)
        )[0]


def with_hidden_rows_opened(stock: Original, call: Call) -> Tensor:
    mask = as_tensor(call.attn_mask)
    is_boolean = mask.dtype == torch.bool
    blind = ~(mask if is_boolean else autocast(mask) != -inf).any(-1, keepdim=True)
    opened = mask.masked_fill(blind, True if is_boolean else 0)
    out = stock(*call[:3], opened, *call[4:6], scale=call.scale, **gqa_option(call.enable_gqa))
    return out.masked_fill(blind, 0)


def gives_nan_for_hidden_rows(stock: Original, call: Call) -> bool:
    query = call.query
    if query.ndim < 2 or not query.is_floating_point():
        return False
    length = 2 if query.shape[-2] <= _FEW_QUERIES else 4 * _FEW_QUERIES
    return _gives_nan(stock, query.device, autocast_dtype(query), length, query.shape[-1], call.needs_grad())


@functools.cache
def _gives_nan(
    stock: Original, device: torch.device, dtype: torch.dtype, length: int, head_dim: int, needs_grad: bool
) -> bool:
    # Checkpointing counts the tensors that each pass saves, and only its first pass would come here.
    with unobserved(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        ones = torch.ones(1, 1, length, head_dim, dtype=dtype, device=device, requires_grad=needs_grad)
        nothing = torch.zeros(1, 1, length, length, dtype=torch.bool, device=device)
        return bool(stock(ones, ones, ones, nothing).isnan().any())


def sees_later_keys(stock: Original, call: Call) -> bool:
    """Before torch 2.13, Metal masks four half-precision queries alike (pytorch/pytorch#195910)."""
    query = call.query
    if query.ndim < 2 or call.needs_grad() or (dtype := autocast_dtype(query)) not in _HALVES:
        return False
    length = _FEW_QUERIES if query.shape[-2] <= _FEW_QUERIES else 8 * _FEW_QUERIES
    return _sees_later_keys(stock, query.device, dtype, length, query.shape[-1])


@functools.cache
def _sees_later_keys(
    stock: Original, device: torch.device, dtype: torch.dtype, length: int, head_dim: int
) -> bool:
    with unobserved():
        values = torch.ones(1, 4, length, head_dim, dtype=dtype, device="cpu")
        values[:, :, 0] = 0
        values = values.to(device)
        return bool(stock(values, values, values, None, 0.0, True)[:, :, 0].any())
