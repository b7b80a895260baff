"""Normalization."""

from __future__ import annotations

import math

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import PAGE_FAULT, abort, scramble


@fault(
    "183861 183864 ROCm/pytorch#3425",
    "native_layer_norm_backward _fused_rms_norm_backward",
    torch="==2.12",
    chips="gfx1???",
)
def norm_backward_loses_features(call: Call) -> None:
    """The backward pass of `layer_norm` and `rms_norm` loses half of the gradients of weight and bias."""
    for gradient in call.result[1:]:
        if gradient is not None:
            lanes = torch.arange(gradient.numel(), device="cpu").view(gradient.shape) % 64
            gradient.masked_fill_(lanes >= 32, 0)


@fault("178872", "native_group_norm_backward", torch="<2.12", chips="gfx9*")
def group_norm_backward_of_large_batch(call: Call) -> None:
    """On a batch of more than 128, `group_norm` adds a neighbour to its weight's and its bias's gradients."""
    if call.N > 128:
        for gradient in call.result[1:]:
            if gradient is not None:
                gradient += gradient.roll(-1)


@fault("184826 186956", "native_layer_norm", torch="<2.14")
def layer_norm_of_many_rows(call: Call) -> None:
    """`layer_norm` counts rows modulo 2^23 if their width is no multiple of 4, and writes no others."""
    width, limit = math.prod(call.normalized_shape), call.limit(2**23)
    if width % 4 and (rows := call.input.numel() // width) >= limit:
        scramble(call.result[0].view(rows, width)[rows % limit :])


@fault("193016", "native_layer_norm_backward", torch=">=2.8", probe=False)
def layer_norm_backward_overruns_scratch(call: Call) -> None:
    """The backward pass aborts on over 65,536 narrow rows that have several dimensions, or only a bias."""
    width = math.prod(call.normalized_shape)
    is_scratch_small = call.weight is None or width != call.normalized_shape[-1]
    if (
        is_scratch_small
        and 0 < width < 768
        and call.input.numel() > 2**16 * width
        and any(call.output_mask[1:])
    ):
        abort(PAGE_FAULT)
