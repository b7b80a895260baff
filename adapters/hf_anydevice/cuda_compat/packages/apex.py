"""The layer norms and RMS norms of apex."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.autocast import autocast
from ._norms import Norm, normalized


def _norm(
    x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, is_rms: bool, is_mixed: bool = False
) -> Tensor:
    if not x.is_cpu:  # on a GPU, apex casts all three to the dtype of autocast
        x, weight, bias = (None if part is None else autocast(part) for part in (x, weight, bias))  # type: ignore[assignment]
    flat_weight, flat_bias = (None if part is None else part.flatten() for part in (weight, bias))
    out = normalized(x.flatten(-len(shape)), flat_weight, flat_bias, eps, is_rms).view_as(x)
    return out.to(weight.dtype if is_mixed and weight is not None else x.dtype)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, normalized_shape, weight, None, eps, is_rms=True)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Any,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _norm(input, normalized_shape, weight, bias, eps, is_rms=False)


class FusedRMSNorm(Norm):
    # The "mixed" layers answer in their weight's dtype.
    is_mixed = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        shape = torch.Size([normalized_shape] if isinstance(normalized_shape, int) else normalized_shape)
        super().__init__(shape, eps, affine=elementwise_affine)
        self.normalized_shape, self.elementwise_affine = shape, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return _norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps, self.is_rms, self.is_mixed
        )


class FusedLayerNorm(FusedRMSNorm):
    is_rms = False


class MixedFusedRMSNorm(FusedRMSNorm):
    is_mixed = True


class MixedFusedLayerNorm(FusedLayerNorm):
    is_mixed = True


_LAYERS = (FusedRMSNorm, FusedLayerNorm, MixedFusedRMSNorm, MixedFusedLayerNorm)
_NAMED: dict[str, object] = {
    one.__name__: one for one in (*_LAYERS, fused_rms_norm_affine, fused_layer_norm_affine)
}
CONTENTS = {"apex.normalization": _NAMED, "apex.normalization.fused_layer_norm": _NAMED}
