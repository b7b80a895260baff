"""Rotary embeddings with one roll, in place of two slices, a negation and a join. The values are the same."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from ..._modes import unobserved
from ...patching import Original
from ._eager import is_plain

_PARAMETERS = ("q", "k", "cos", "sin")


def wrapper_for(function: Any, device_type: str) -> Original | None:
    code = function.__code__
    if code.co_varnames[:4] != _PARAMETERS or set(code.co_names) != {"unsqueeze", "rotate_half"}:
        return None

    def turn(original: Original, q: Any, k: Any, cos: Any, sin: Any, **options: Any) -> Any:
        fits = is_plain(device_type, q, k, cos, sin) and q.shape[-1] == sin.shape[-1] and q.shape[-1] % 2 == 0
        if (
            fits
            and "unsqueeze_dim" in options
            and _turns_halves(function, function.__globals__["rotate_half"])
        ):
            return _turned(q, k, cos, sin, options["unsqueeze_dim"])
        return original(q, k, cos, sin, **options)

    return turn


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_at: int) -> tuple[Tensor, Tensor]:
    size = q.shape[-1]
    cos, sin = cos.unsqueeze(heads_at), sin.unsqueeze(heads_at) * _signs(size, sin.dtype, sin.device)
    return q * cos + _swapped(q) * sin, k * cos + _swapped(k) * sin


def _swapped(x: Tensor) -> Tensor:
    if is_legacy_batchedtensor(x):  # `is_grads_batched` would roll its gradients one by one
        return torch.cat(x.chunk(2, -1)[::-1], -1)
    return _Swap.apply(x) if x.requires_grad and torch.is_grad_enabled() else x.roll(x.shape[-1] // 2, -1)


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _swapped(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _swapped(grad)


@functools.cache
def _signs(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        signs = torch.ones(size, dtype=dtype, device=device)
        signs[: size // 2].neg_()
        return signs


@functools.cache
def _turns_halves(function: Any, rotate_half: object) -> bool:
    """Some models' `rotate_half` interleaves, and a user may have replaced it."""
    with unobserved():
        q, k, cos, sin = torch.arange(96, dtype=torch.float32, device="cpu").sin().view(4, 1, 3, 8)
        expected = function(q[None], k[None], cos, sin, unsqueeze_dim=1)
        return all(map(torch.equal, expected, _turned(q[None], k[None], cos, sin, 1)))
