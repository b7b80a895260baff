"""Argument checks. Each error names the argument as the caller knows it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ._problem import Options

DENSE = ("batch", "length", "heads", "head_dim")
PACKED = ("tokens", "heads", "head_dim")
PAGED = ("pages", "page_size", "heads", "head_dim")

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_tensor(name: str, tensor: object, layout: Sequence[str]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim != len(layout):
        raise ValueError(f"{name} must have shape ({', '.join(layout)}), not {tuple(tensor.shape)}")


def check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but the queries are on {q.device}")


def check_like_queries(name: str, tensor: Tensor, q: Tensor) -> None:
    check_device(name, tensor, q)
    if tensor.dtype != q.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but the queries are {q.dtype}")


def check_qkv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_layout: Sequence[str],
    kv_layout: Sequence[str],
    names: tuple[str, str, str] = ("q", "k", "v"),
) -> None:
    q_name, k_name, v_name = names
    check_tensor(q_name, q, q_layout)
    check_tensor(k_name, k, kv_layout)
    check_tensor(v_name, v, kv_layout)
    if q.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{q_name} must be float16, bfloat16, float32 or float64, not {q.dtype}")
    check_like_queries(k_name, k, q)
    check_like_queries(v_name, v, q)
    *_, heads, head_dim = q.shape
    *key_shape, key_dim = k.shape
    *value_shape, _ = v.shape
    if heads == 0 or head_dim == 0:
        raise ValueError(f"{q_name} has {heads} heads of {head_dim} dimensions; neither may be 0")
    if key_dim != head_dim:
        raise ValueError(f"{k_name} has head_dim {key_dim}, but {q_name} has {head_dim}")
    if value_shape != key_shape:
        raise ValueError(
            f"{v_name} must match {k_name} in all but head_dim: {tuple(v.shape)} against {tuple(k.shape)}"
        )
    if key_shape[-1] == 0 or heads % key_shape[-1]:
        raise ValueError(f"{k_name} has {key_shape[-1]} heads, which must divide the {heads} of {q_name}")


def check_batch(name: str, size: int, batch: int) -> None:
    if size != batch:
        raise ValueError(f"{name} holds {size} sequences, but the queries hold {batch}")


def unstack(name: str, stacked: Tensor, count: int, layout: Sequence[str]) -> tuple[Tensor, ...]:
    """The parts of `qkv` or `kv`."""
    check_tensor(name, stacked, (*layout[:-2], str(count), *layout[-2:]))
    if stacked.shape[-3] != count:
        raise ValueError(f"{name} must stack {count} tensors before the heads, not {stacked.shape[-3]}")
    return stacked.unbind(-3)


def read_integers(name: str, tensor: Tensor, layout: Sequence[str], q: Tensor) -> Tensor:
    """Lengths or indices, on the host. Reading them from a device waits for it."""
    check_tensor(name, tensor, layout)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if not tensor.is_cpu:
        check_device(name, tensor, q)
    return tensor.cpu().long()


def read_lengths(name: str, cu_seqlens: Tensor, tokens: int | None, q: Tensor) -> list[int]:
    """The length of each sequence. `tokens` is what they must add up to, where that is known."""
    bounds = read_integers(name, cu_seqlens, ("sequences + 1",), q).tolist()
    if not bounds or bounds[0] != 0:
        raise ValueError(f"{name} must start with 0, not {bounds[:1]}")
    for start, stop in pairwise(bounds):
        if stop < start:
            raise ValueError(f"{name} must never decrease, but goes from {start} to {stop}")
    if tokens is not None and bounds[-1] != tokens:
        raise ValueError(f"{name} ends at {bounds[-1]}, but there are {tokens} tokens")
    return [stop - start for start, stop in pairwise(bounds)]


def check_sinks(name: str, sinks: Tensor, q: Tensor) -> None:
    check_tensor(name, sinks, ("heads",))
    check_device(name, sinks, q)
    if sinks.shape[0] != q.shape[-2]:
        raise ValueError(f"{name} has {sinks.shape[0]} logits, but there are {q.shape[-2]} query heads")
    if not sinks.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, not {sinks.dtype}")


def read_number(name: str, given: Any, below: float = math.inf, least: float = 0.0) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {given!r}") from None
    if not least <= number < below:
        raise ValueError(f"{name} must be at least {least:g} and below {below:g}, not {given}")
    return number


def read_options(
    q: Tensor,
    batch: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    wants_lse: bool,
    deterministic: bool = False,
) -> Options:
    dropout_p = read_number("dropout_p", dropout_p, below=1)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = window_size
    if not (isinstance(left, int) and isinstance(right, int)):
        raise TypeError(f"window_size must hold two ints, -1 for no limit, not {window_size!r}")
    if s_aux is not None:
        check_sinks("s_aux", s_aux, q)
    return Options(
        q.shape[-1] ** -0.5
        if softmax_scale is None
        else read_number("softmax_scale", softmax_scale, least=-math.inf),
        left,
        0 if causal else right,
        read_number("softcap", softcap),
        dropout_p,
        None if alibi_slopes is None else _read_slopes(alibi_slopes, batch, q),
        s_aux,
        wants_lse,
        wants_lse and dropout_p > 0,
        deterministic,
    )


def _read_slopes(slopes: Tensor, batch: int, q: Tensor) -> Tensor:
    heads = q.shape[-2]
    if not isinstance(slopes, Tensor) or not slopes.is_floating_point():
        raise TypeError("alibi_slopes must be a float tensor")
    if slopes.shape != (heads,) and slopes.shape != (batch, heads):
        raise ValueError(
            f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), not {tuple(slopes.shape)}"
        )
    check_device("alibi_slopes", slopes, q)
    return slopes.detach().reshape(-1, heads)
