"""torch's scaled_dot_product_attention, run by the tiled kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ._autocast import autocast
from ._checks import DENSE, check_batch, check_device, check_qkv, check_tensor
from ._problem import Band, Options
from ._tiled import device_tile_bytes, tiled_attention

_NAMES = ("query", "key", "value")
_LONG = 1024


def is_long(query_count: int, key_count: int, matrices: int, device: torch.device) -> bool:
    """Whether the score matrices are best not built: one is large, or together they outgrow a tile."""
    scores = query_count * key_count
    return scores >= _LONG**2 or scores * matrices * torch.float32.itemsize > device_tile_bytes(device)


def tiled_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA for (B, H, L, D) inputs in linear memory.

    Like SDPA it aligns `is_causal` top left, follows autocast, and gives zeros for a fully masked row.
    Given both a mask and `is_causal`, it applies both. The result is a transposed (B, L, H, Dv) tensor.
    """
    for name, tensor in zip(_NAMES, (query, key, value), strict=True):
        check_tensor(name, tensor, ("batch", "heads", "length", "head_dim"))
    q, k, v = (autocast(tensor).transpose(1, 2) for tensor in (query, key, value))
    check_qkv(q, k, v, DENSE, DENSE, _NAMES)
    batch, query_count, heads, head_dim = q.shape
    if k.shape[0] == 1:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    check_batch("key", k.shape[0], batch)
    if not enable_gqa and k.shape[2] != heads and k.shape[2] != 1:
        raise ValueError(f"key has {k.shape[2]} heads and query has {heads}, which needs enable_gqa=True")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")
    if attn_mask is not None:
        attn_mask = _read_mask(attn_mask, (batch, heads, query_count, k.shape[1]), q)

    scale = head_dim**-0.5 if scale is None else float(scale)
    options = Options(scale, dropout_p=float(dropout_p))
    band = Band(offset=0, left=-1, right=0 if is_causal else -1)
    return tiled_attention(q, k, v, band, attn_mask, options).out.transpose(1, 2)


def _read_mask(mask: Tensor, scores_shape: tuple[int, ...], q: Tensor) -> Tensor:
    check_device("attn_mask", mask, q)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask must be boolean or float, not {mask.dtype}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("attn_mask requires a gradient, which the tiled kernel does not compute")
    sizes = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.ndim > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to {scores_shape}")
    return mask[(None,) * (4 - mask.ndim)]
