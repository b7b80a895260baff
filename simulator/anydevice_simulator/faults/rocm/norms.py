"""Normalization."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault


@fault(
    "183861 183864 ROCm/pytorch#3425",
    "native_layer_norm_backward _fused_rms_norm_backward",
    torch="==2.12",
    chips="gfx1???",
)
def norm_backward_loses_features(call: Call) -> None:
    """The backward pass of `layer_norm` and `rms_norm` loses half of the weight's and the bias's gradients."""
    for gradient in call.result[1:]:
        if gradient is not None:
            lanes = torch.arange(gradient.numel(), device="cpu").view(gradient.shape) % 64
            gradient.masked_fill_(lanes >= 32, 0)
