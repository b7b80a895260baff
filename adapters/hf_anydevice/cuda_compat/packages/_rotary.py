"""The rotary position embeddings of `flash_attn.layers.rotary`."""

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
    """`qkv` is (batch, tokens, 3, heads, size), or has the heads of q, k and v in one dimension."""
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
    """Models derive from it and read its tables, so the private names are flash_attn's too.

    Unlike there, `inv_freq` is not a buffer: `from_pretrained` in transformers 5 would fill it with garbage.
    """

    # False in a layer that was pickled with release 0.2.0rc1, which may hold such garbage.
    _reads_inv_freq = False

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
        self.inv_freq, self._reads_inv_freq = self._compute_inv_freq(device), True
        if self.inv_freq.is_meta:
            self.inv_freq = self._compute_inv_freq("cpu")
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        vars(self).pop(name, None)  # a subclass may register an `inv_freq` of its own
        super().register_buffer(name, tensor, persistent)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if "inv_freq" in vars(self):  # `to` and `half` convert it as they would a buffer
            self.inv_freq = self.inv_freq.to(fn(self.inv_freq))
        return super()._apply(fn, recurse)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        fits = (
            old is not None and (old.device, old.dtype) == (device, dtype) and self._seq_len_cached >= seqlen
        )
        if fits and not (self.training and old.is_inference()):
            return
        # A model may have rescaled it. Like flash_attn, we distrust one that was rounded to half precision.
        is_exact = self._reads_inv_freq and self.inv_freq.dtype == torch.float32
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * (self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device))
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
        if self.inv_freq.device != qkv.device:  # as after loading with a device map; subclasses read it
            self.inv_freq = self.inv_freq.to(qkv.device)
        self._update_cos_sin_cache(furthest, device=qkv.device, dtype=qkv.dtype)
        of_queries = self._cos_cached, self._sin_cached
        of_keys = of_queries if self._cos_k_cached is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_queries, *of_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        queries = apply_rotary_emb(qkv, *of_queries, self.interleaved, False, seqlen_offset)
        # flash_attn writes in place without telling autograd, so it also accepts the views of `unbind`.
        qkv.data.copy_(queries.detach())
        return queries, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
