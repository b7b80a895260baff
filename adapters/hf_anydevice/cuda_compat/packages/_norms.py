"""The fused norms of flash_attn, which mamba_ssm's and apex's also build on."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from . import refuse


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool, group: int | None = None
) -> Tensor:
    """Normalizes the last dimension, or each group of it, in float32 as the kernels do."""
    grouped = widened(x).unflatten(-1, (-1, group or x.shape[-1]))
    if not is_rms:
        grouped = grouped - grouped.mean(-1, keepdim=True)
    out = (grouped * torch.rsqrt(grouped.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Norm(nn.Module):
    """Holds a norm's parameters under the names that checkpoints use."""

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
    """flash_attn's norm, which first drops out its input and adds it to the residual stream."""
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
