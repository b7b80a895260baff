"""The native kernel: the device's own scaled_dot_product_attention."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import backends
from .._releases import is_older
from ..backends.base import gqa_option, torch_fuses_attention
from ..ops.autocast import autocast_is_on
from ._problem import Band, Options

# A dense mask is quadratic and SDPA skips nothing under it, so it pays only for few queries.
_MOST_QUERIES_UNDER_A_MASK = 256
_LACKS_GROUPED_HEADS = is_older("torch", "2.5")


def what_sdpa_lacks(options: Options) -> str | None:
    if options.softcap > 0:
        return "softcap"
    if options.slopes is not None:
        # As a mask the bias would be rounded to the queries' dtype.
        return "ALiBi"
    if options.sinks is not None:
        return "attention sinks"
    if options.wants_lse:
        return "log-sum-exp"
    return None


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, band: Band, mask: Tensor | None, options: Options
) -> Tensor | None:
    """SDPA's result if it runs this call fused, else None."""
    if options.deterministic and not q.is_cpu:
        return None
    if q.shape[1] > _MOST_QUERIES_UNDER_A_MASK and _needs_dense_mask(band, mask):
        return None
    return sdpa_attention(q, k, v, band, mask, options, only_fused=True)


def sdpa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    band: Band,
    mask: Tensor | None,
    options: Options,
    only_fused: bool = False,
) -> Tensor | None:
    if autocast_is_on(q.device):
        with torch.autocast(q.device.type, enabled=False):
            return sdpa_attention(q, k, v, band, mask, options, only_fused)

    is_causal, blind = band.right >= 0, None
    if _needs_dense_mask(band, mask):
        is_causal = False
        mask, blind = _dense_mask(band, mask, q.shape[1], k.shape[1], q.device)
    elif mask is not None and mask.dtype != torch.bool:
        mask = mask.to(q.dtype)
    query, key, value = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    group = q.shape[2] // k.shape[2]
    enable_gqa = group > 1

    if enable_gqa and not only_fused and _LACKS_GROUPED_HEADS:
        key, value, enable_gqa = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), False
    if only_fused and not fuses(query, key, value, mask, options.dropout_p, is_causal, enable_gqa):
        # Some fused kernels take no grouped heads. Ask with views before paying for the copies.
        if not enable_gqa:
            return None
        wide_key, wide_value = (x[:, :1].expand(-1, q.shape[2], -1, -1) for x in (key, value))
        if not fuses(query, wide_key, wide_value, mask, options.dropout_p, is_causal, False):
            return None
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        enable_gqa = False

    out = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, options.dropout_p, is_causal, scale=options.scale, **gqa_option(enable_gqa)
    )
    if blind is not None:
        out = out.masked_fill(blind, 0)
    return out.transpose(1, 2).contiguous()


def _needs_dense_mask(band: Band, mask: Tensor | None) -> bool:
    """Whether the band is more than `is_causal` can say. That flag aligns top left and takes no mask."""
    if band.left >= 0:
        return True
    return band.right >= 0 and (band.offset + band.right != 0 or mask is not None)


def _dense_mask(
    band: Band, mask: Tensor | None, query_count: int, key_count: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """The mask, and the rows that see nothing. Those are left open: some kernels give NaN for them."""
    visible = torch.ones(query_count, key_count, dtype=torch.bool, device=device)
    if band.left >= 0:
        visible = visible.triu(band.offset - band.left)
    if band.right >= 0:
        visible = visible.tril(band.offset + band.right)
    if mask is not None:
        visible = visible & mask
    elif band.right < 0 or band.offset + band.right >= 0:
        return visible, None
    blind = ~visible.any(-1, keepdim=True)
    return visible | blind, blind


def fuses(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> bool:
    if torch.compiler.is_compiling():
        return False
    if dropout_p == 0:
        return _ask_device(query, key, value, mask, dropout_p, is_causal, enable_gqa)
    # Reentrant checkpointing runs once without gradients and once with: both must drop the same weights.
    with torch.enable_grad():
        query = query.detach().requires_grad_()
        return _ask_device(query, key, value, mask, dropout_p, is_causal, enable_gqa)


def _ask_device(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> bool:
    backend = None if query.is_cpu else backends.for_device(query.device)
    ask = torch_fuses_attention if backend is None else backend.fuses_attention
    try:
        return ask(query, key, value, mask, dropout_p, is_causal, enable_gqa)
    except RuntimeError:  # torch cannot be asked, or has no kernel for the call among those that are allowed
        return False
