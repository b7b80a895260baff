"""flash_attn's norms, which also drop out their input and add it to the residual stream."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

from . import refuse
from ._norms import Norm, normalized, widened


def layer_norm_fn(
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,  # the releases differ in the order of the rest
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    out_dtype: torch.dtype | None = None,
    **others: Any,
) -> Any:
    for name, value in others.items():
        if value is not None and value is not False:
            refuse(f"flash_attn's norm with `{name}`")
    stream = widened(x) if rowscale is None else widened(x) * rowscale[..., None]
    stream = dropout(stream, dropout_p) if dropout_p else stream
    stream = stream if residual is None else stream + residual
    weight = widened(weight) + 1 if zero_centered_weight else weight
    out = normalized(stream, weight, bias, eps, is_rms_norm).to(out_dtype or x.dtype)
    kept = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    return (out, stream.to(kept)) if prenorm else out


def dropout_add_layer_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Any,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    **options: Any,
) -> Any:
    options |= {"eps": epsilon, "dropout_p": dropout_p, "rowscale": rowscale, "prenorm": prenorm}
    scaled = x0 if layerscale is None else (x0 * layerscale).to(x0.dtype)
    return layer_norm_fn(scaled, weight, bias, residual, residual_in_fp32=residual_in_fp32, **options)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, None, eps=epsilon, is_rms_norm=True)


class RMSNorm(Norm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        *,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.dropout_p, self.zero_centered_weight = dropout_p, zero_centered_weight
        super().__init__(hidden_size, eps, device, dtype)

    def reset_parameters(self) -> None:
        assert self.weight is not None
        torch.nn.init.constant_(self.weight, float(not self.zero_centered_weight))

    def forward(self, x: Tensor, residual: Tensor | None = None, **options: Any) -> Any:
        options |= {"eps": self.eps, "zero_centered_weight": self.zero_centered_weight, "is_rms_norm": True}
        return layer_norm_fn(
            x, self.weight, None, residual, dropout_p=self.dropout_p * self.training, **options
        )


TRITON: dict[str, object] = {
    "RMSNorm": RMSNorm,
    "layer_norm_fn": layer_norm_fn,
    "rms_norm_fn": functools.partial(layer_norm_fn, is_rms_norm=True),
}
LAYER: dict[str, object] = {"dropout_add_layer_norm": dropout_add_layer_norm, "layer_norm": layer_norm}
RMS: dict[str, object] = {
    "RMSNorm": RMSNorm,
    "dropout_add_rms_norm": functools.partial(dropout_add_layer_norm, is_rms_norm=True),
    "rms_norm": rms_norm,
}
