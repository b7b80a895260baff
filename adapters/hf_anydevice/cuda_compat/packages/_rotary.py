"""The rest of `flash_attn.layers.rotary`, over the one function that turns."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...attention._rotary import apply_rotary_emb, rotate


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """For (B, L, 3, H, D), or the heads of all three side by side."""
    places: tuple[Any, Any] = (0, 1)
    if qkv.ndim == 4:
        if num_heads_q is None:
            raise ValueError("qkv has its heads side by side, so num_heads_q must say how many are queries")
        places = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    tables = (cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    for place, table in zip(places, tables, strict=True):
        apply_rotary_emb(qkv[:, :, place], *table, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables have a row for each token, and may have a batch dimension."""
    rows = torch.arange(cos.shape[:-1].numel(), device=x.device).view(-1, cos.shape[-2])
    turned = rotate(x.reshape(-1, *x.shape[-3:]), cos.flatten(0, -2), sin.flatten(0, -2), rows, interleaved)
    return turned.view(x.shape).to(torch.promote_types(x.dtype, cos.dtype))


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    return apply_rotary_emb(
        x, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens
    )


class RotaryEmbedding(torch.nn.Module):
    """Models derive from it and read its tables, so the private names are flash_attn's too."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32, self.scale, self._seq_len_cached = pos_idx_in_fp32, None, 0
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype) and len(old) >= seqlen
        if fits and not (self.training and old.is_inference()):
            return
        # Not from the buffer, which `.half()` rounds and transformers 5 leaves unset.
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * self._compute_inv_freq(device)
        waves = torch.stack((angles.cos(), angles.sin()))
        if self.scale_base is not None:  # xPos
            rates = (torch.arange(0, self.dim, 2, device=device) / self.dim + 0.4) / 1.4
            decay = rates ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (waves / decay).to(dtype)
            waves = waves * decay
        self._seq_len_cached, (self._cos_cached, self._sin_cached) = seqlen, waves.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        furthest = max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(furthest, device=qkv.device, dtype=qkv.dtype)
        of_queries = self._cos_cached, self._sin_cached
        of_keys = of_queries if self._cos_k_cached is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_queries, *of_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        queries = apply_rotary_emb(qkv, *of_queries, self.interleaved, False, seqlen_offset)
        return queries, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
