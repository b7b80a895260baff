"""xformers' attention, with its common masks, and its SwiGLU layer."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...attention import flash_attn_varlen_func
from . import refuse


class AttentionBias:
    def to(self, device: Any) -> Any:
        return self


class LowerTriangularMask(AttentionBias):
    """A causal mask in which the first query sees only the first key, however many keys there are."""

    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> Any:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """A causal mask in which the last query sees all the keys."""


@dataclasses.dataclass
class BlockDiagonalMask(AttentionBias):
    _queries: list[int]
    _keys: list[int]
    # The batch size of each tensor that was joined, so that `split` can give them back.
    _batch_sizes: list[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        queries, keys = (
            list(map(int, side)) for side in (q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen)
        )
        if len(queries) != len(keys):
            raise ValueError(f"q_seqlen has {len(queries)} sequences, but kv_seqlen has {len(keys)}")
        return cls(queries, keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        lengths = [tensor.shape[1] for tensor in tensors for _ in range(len(tensor))]
        joined = torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]
        return cls(lengths, lengths, [len(tensor) for tensor in tensors]), joined

    def split(self, tensor: Tensor) -> list[Tensor]:
        sizes, lengths = self._batch_sizes or [1] * len(self._queries), iter(self._queries)
        pieces = tensor[0].split([sum(itertools.islice(lengths, size)) for size in sizes])
        return [piece.unflatten(0, (size, -1)) for piece, size in zip(pieces, sizes, strict=True)]

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self._queries, self._keys, self._batch_sizes)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Inputs are (batch, tokens, size), with optional dimensions for groups and heads before the size."""
    q, k, v = (
        part.expand(*part.shape[:2], *query.shape[2:-1], -1).reshape(*part.shape[:2], -1, part.shape[-1])
        for part in (query, key, value)
    )
    attend = _attend_in_blocks if isinstance(attn_bias, BlockDiagonalMask) else _attend
    out = attend(q, k, v, attn_bias, p, scale)
    return out.reshape(*query.shape[:-1], -1).to(output_dtype or out.dtype).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, p: float, scale: float | None) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    mask = bias._bias if isinstance(bias, LowerTriangularMaskWithTensorBias) else bias
    if isinstance(mask, Tensor):
        mask = mask.unsqueeze(1) if mask.ndim == 3 else mask.flatten(1, -3) if mask.ndim == 5 else mask
    elif isinstance(mask, AttentionBias | None):
        mask = None
    else:
        refuse(f"xformers' attention with a {type(bias).__name__}")
    shift = keys - queries if isinstance(bias, LowerTriangularFromBottomRightMask) else 0
    is_causal = isinstance(bias, AttentionBias)
    if is_causal and (shift or mask is not None):
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(shift)
        mask, is_causal = seen if mask is None else mask.masked_fill(~seen, -torch.inf), False
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    out = nn.functional.scaled_dot_product_attention(q, k, v, mask, p, is_causal, scale=scale)
    return out.transpose(1, 2)


def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, blocks: Any, p: float, scale: float | None) -> Tensor:
    if len(q) != 1:
        raise ValueError(f"a block-diagonal mask takes one row of joined sequences, not a batch of {len(q)}")
    is_causal = isinstance(blocks, BlockDiagonalCausalMask)
    # flash attention aligns a causal mask at the other corner, and has one size for all heads.
    if (is_causal and blocks._queries != blocks._keys) or v.shape[-1] != q.shape[-1]:
        pieces = zip(
            q.split(blocks._queries, 1), k.split(blocks._keys, 1), v.split(blocks._keys, 1), strict=True
        )
        bias = LowerTriangularMask() if is_causal else None
        return torch.cat([_attend(*piece, bias, p, scale) for piece in pieces], 1)
    starts_q, starts_k = (
        torch.tensor([0, *itertools.accumulate(side)], dtype=torch.int32, device=q.device)
        for side in (blocks._queries, blocks._keys)
    )
    longest = max(blocks._queries), max(blocks._keys)
    return flash_attn_varlen_func(q[0], k[0], v[0], starts_q, starts_k, *longest, p, scale, is_causal)


def swiglu(
    x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, w3: Tensor, b3: Any, *, op: Any = None
) -> Tensor:
    linear = nn.functional.linear
    return linear(nn.functional.silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)


class SwiGLU(nn.Module):
    """The layers have xformers' names, which checkpoints use."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features, self.out_features = hidden_features or in_features, out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, values = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(nn.functional.silu(gate) * values)


_MASKS: dict[str, object] = {
    name: value
    for name, value in list(vars().items())
    if isinstance(value, type) and issubclass(value, AttentionBias)
}
_ATTENTION = _MASKS | {
    "memory_efficient_attention": memory_efficient_attention,
    "memory_efficient_attention_forward": memory_efficient_attention,
}
_SWIGLU: dict[str, object] = {"SwiGLU": SwiGLU, "swiglu": swiglu}
CONTENTS: dict[str, dict[str, object]] = {
    "xformers": {"__version__": "0.0.28"},
    "xformers.ops": _ATTENTION | _SWIGLU | {"unbind": torch.unbind},
    "xformers.ops.fmha": _ATTENTION,
    "xformers.ops.fmha.attn_bias": _MASKS,
    "xformers.ops.swiglu_op": _SWIGLU,
}
