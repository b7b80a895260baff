"""flash_attn's functions for a batch of equal lengths."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._checks import DENSE, check_batch, check_qkv, read_options, unstack
from ._dispatch import attend


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attend from q (B, Lq, H, D) to k (B, Lk, Hk, D) and v (B, Lk, Hk, Dv), giving (B, Lq, H, Dv).

    Query i stands at key p = i + Lk - Lq. A query that sees no key gives zeros.

    Args:
        dropout_p: Applied whenever it is above 0; pass 0 to evaluate.
        softmax_scale: Multiplies q·k; 1/sqrt(D) by default.
        causal: Hide the keys after p.
        window_size: See only the keys from p - left to p + right; -1 is no limit.
        softcap: If above 0, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: (H,) or (B, H); the score of key j loses slope * |p - j|.
        deterministic: Keep off a GPU's fused kernel, whose backward may add in any order.
        return_attn_probs: Return (out, log-sum-exp (B, H, Lq), weights). The weights are
            (B, H, Lq, Lk) and negative where dropped; without dropout they are empty.
        s_aux: (H,) attention sinks: a logit a head that joins the softmax and has no value.
    """
    check_qkv(q, k, v, DENSE, DENSE)
    batch = q.shape[0]
    check_batch("k", k.shape[0], batch)
    options = read_options(
        q, batch, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux,
        wants_lse=return_attn_probs, deterministic=deterministic,
    )  # fmt: skip
    result = attend(q, k, v, options)
    return result.with_probs() if return_attn_probs else result.out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv (B, L, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, 3, DENSE)
    check_qkv(q, k, v, DENSE, DENSE, ("qkv", "qkv", "qkv"))
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for q (B, Lq, H, D) and kv (B, Lk, 2, Hk, D)."""
    k, v = unstack("kv", kv, 2, DENSE)
    check_qkv(q, k, v, DENSE, DENSE, ("q", "kv", "kv"))
    check_batch("kv", k.shape[0], q.shape[0])
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
