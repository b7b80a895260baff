"""flash_attn's functions for sequences of different lengths, packed end to end."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._cache_layout import read_block_table
from ._checks import PACKED, PAGED, check_batch, check_qkv, read_lengths, read_options, unstack
from ._packed import attend_packed


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on each sequence of q (Tq, H, D), k (Tk, Hk, D) and v (Tk, Hk, Dv).

    Args:
        cu_seqlens_q, cu_seqlens_k: (B + 1,) bounds of the sequences, from 0 to the number of tokens.
            They may stay on the CPU, which spares a wait for the device.
        max_seqlen_q, max_seqlen_k: At least the longest length.
        return_attn_probs: The log-sum-exp is (H, Tq), the weights (B, H, longest q, longest k).
        block_table: (B, pages a sequence); k and v are then (pages, page size, Hk, D).
    """
    check_qkv(q, k, v, PACKED, PACKED if block_table is None else PAGED)
    key_tokens = len(k) if block_table is None else None
    query_counts = read_lengths("cu_seqlens_q", cu_seqlens_q, len(q), q)
    if cu_seqlens_k is cu_seqlens_q and key_tokens == len(q):
        key_counts = query_counts
    else:
        key_counts = read_lengths("cu_seqlens_k", cu_seqlens_k, key_tokens, q)
    check_batch("cu_seqlens_k", len(key_counts), len(query_counts))
    _check_longest("max_seqlen_q", max_seqlen_q, query_counts)
    _check_longest("max_seqlen_k", max_seqlen_k, key_counts)
    options = read_options(
        q, len(query_counts), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux,
        wants_lse=return_attn_probs, deterministic=deterministic,
    )  # fmt: skip
    layout = None if block_table is None else read_block_table(block_table, k, key_counts, q)
    result = attend_packed(q, k, v, query_counts, key_counts, layout, options)
    return result.with_probs() if return_attn_probs else result.out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv (T, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, 3, PACKED)
    check_qkv(q, k, v, PACKED, PACKED, ("qkv", "qkv", "qkv"))
    counts = read_lengths("cu_seqlens", cu_seqlens, len(q), q)
    _check_longest("max_seqlen", max_seqlen, counts)
    options = read_options(
        q, len(counts), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux=None,
        wants_lse=return_attn_probs, deterministic=deterministic,
    )  # fmt: skip
    result = attend_packed(q, k, v, counts, counts, None, options)
    return result.with_probs() if return_attn_probs else result.out


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for q (Tq, H, D) and kv (Tk, 2, Hk, D)."""
    k, v = unstack("kv", kv, 2, PACKED)
    check_qkv(q, k, v, PACKED, PACKED, ("q", "kv", "kv"))
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _check_longest(name: str, claimed: int | Tensor, counts: list[int]) -> None:
    if claimed is None or int(claimed) < max(counts, default=0):
        raise ValueError(f"{name} is {claimed}, but the longest sequence has {max(counts, default=0)} tokens")
