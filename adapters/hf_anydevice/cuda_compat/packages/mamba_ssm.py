"""The gated norms of mamba_ssm. Its scans and causal_conv1d can be imported, but raise when called."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from . import _norms
from ._norms import Norm, normalized, widened


def layernorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    gated = x if z is None or norm_before_gate else x * silu(widened(z))
    out = normalized(gated, weight, bias, eps, is_rms_norm, group_size)
    return (out * silu(widened(z)) if z is not None and norm_before_gate else out).to(x.dtype)


class RMSNorm(Norm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        settings = self.eps, self.group_size, self.norm_before_gate, self.is_rms
        return layernorm_fn(x, self.weight, self.bias, z, *settings)


class LayerNorm(RMSNorm):
    is_rms = False


CONTENTS: dict[str, dict[str, object]] = {
    "mamba_ssm": {"__version__": "2.2.4"},
    "mamba_ssm.ops.triton.layernorm_gated": {
        "LayerNorm": LayerNorm,
        "RMSNorm": RMSNorm,
        "layernorm_fn": layernorm_fn,
        "rmsnorm_fn": functools.partial(layernorm_fn, is_rms_norm=True),
    },
    # It has a copy of flash_attn's, which older releases spell without the underscore.
    "mamba_ssm.ops.triton.layer_norm": _norms.TRITON,
    "mamba_ssm.ops.triton.layernorm": _norms.TRITON,
    "causal_conv1d": {"__version__": "1.5.0"},
}
