"""What the fused norms of every package compute."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool, group: int | None = None
) -> Tensor:
    """Over the last dimension, or groups of it. In float32, as the kernels do: the caller rounds once."""
    grouped = widened(x).unflatten(-1, (-1, group or x.shape[-1]))
    if not is_rms:
        grouped = grouped - grouped.mean(-1, keepdim=True)
    out = (grouped * torch.rsqrt(grouped.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Norm(nn.Module):
    """The parameters, under the names that checkpoints have for them."""

    is_rms = True
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self, shape: Any, eps: float, device: Any = None, dtype: Any = None, affine: bool = True
    ) -> None:
        super().__init__()
        self.eps = eps
        for name, exists in (("weight", affine), ("bias", affine and not self.is_rms)):
            parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if exists else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)
