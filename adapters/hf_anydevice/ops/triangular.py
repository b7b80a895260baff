"""Solves many small triangular systems by matrix products, at which a device is quick."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._modes import unobserved
from ..patching import Original
from .autocast import without_autocast
from .eager import is_plain

_LARGEST_SYSTEM = 128


class Solver:
    """For many small lower systems with ones on the diagonal. Each is inverted only once."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._system: Tensor | None = None
        self._inverse: Tensor | None = None

    def __call__(self, solve: Original, system: Tensor, sides: Tensor, **options: Any) -> Tensor:
        is_batch = system.ndim > 2 and system.shape[:-1] == sides.shape[:-1] and system.dtype == sides.dtype
        is_ours = is_batch and options == {"upper": False, "unitriangular": True}
        if not (
            is_ours and 1 < system.shape[-1] <= _LARGEST_SYSTEM and is_plain(self._device_type, system, sides)
        ):
            return solve(system, sides, **options)
        with without_autocast(system.device):
            if self._inverse is None or system is not self._system:
                self._system, self._inverse = system, _Inverse.apply(system.flatten(0, -3))
            return torch.bmm(self._inverse, sides.flatten(0, -3)).view(sides.shape)


class _Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, system: Tensor) -> Tensor:
        """Inverts ever larger blocks: [[A, 0], [C, B]] has the inverse [[A', 0], [-B' C A', B']]."""
        identity, first, *corners = _patterns(system.shape[-1], system.dtype, system.device)
        lower = system.tril(-1)
        inverse = torch.addcmul(identity, lower, first, value=-1)
        for corner in corners:
            inverse = torch.baddbmm(inverse, torch.bmm(inverse, lower * corner), inverse, alpha=-1)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        transposed = ctx.saved_tensors[0].mT
        return torch.bmm(torch.bmm(transposed, grad), transposed).tril(-1).neg_()


@functools.cache
def _patterns(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """The diagonal; then for each size of block, the entries that join two neighbouring blocks."""
    with unobserved(), torch.inference_mode(False):
        places = torch.arange(size, device="cpu")
        apart = places[:, None] ^ places
        patterns = [apart == 0, *(apart >> level == 1 for level in range((size - 1).bit_length()))]
        return torch.stack(patterns).to(dtype).to(device).unbind()
