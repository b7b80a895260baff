"""Normalization."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..call import Call
from ..catalogue import fault
from ..effects import HALF, abort, as_if_contiguous, beside, host, scramble


@fault("190054 190055", "native_layer_norm native_layer_norm_backward", torch=">=2.8,<2.14")
def layer_norm_misreads_float32_weights(call: Call) -> None:
    """`layer_norm` in half precision takes the bits of float32 weights for its own type. Backward aborts."""
    dtype = call.input.dtype
    for name in ("weight", "bias"):
        given = call.given[name]
        if dtype in HALF and given is not None and given.dtype == torch.float32:
            if call.name.endswith("backward"):
                abort("error: 'mps.multiply' op requires the same element type for all operands and results")
            misread = host(given).flatten().contiguous().view(dtype)[: given.numel()]
            call.change(**{name: beside(given, misread.view(given.shape).clone())})


@fault("176238", "native_layer_norm", torch=">=2.8,<2.12")
def layer_norm_ignores_bias_strides(call: Call) -> None:
    """`layer_norm` reads its bias as if that were contiguous."""
    if call.bias is not None and not call.bias.is_contiguous():
        call.change(bias=as_if_contiguous(call.bias))


@fault("190491 186367 190492", "native_layer_norm", torch=">=2.8,<2.14")
def layer_norm_drops_small_variance(call: Call) -> None:
    """`layer_norm` finds a row's variance in one pass, and takes it as zero if it is below 1e-6."""
    output, _, inverse_deviation = call.result
    if not output.numel():
        return
    rows = host(call.input).reshape(-1, math.prod(call.normalized_shape)).float()
    mean = rows.mean(1, keepdim=True)
    variance = rows.square().mean(1, keepdim=True) - mean.square()
    factor = (variance.masked_fill(variance < 1e-6, 0) + call.eps).rsqrt()
    # Where only the rounding differs, the CPU's result stands.
    wrong = (factor * (rows.var(1, correction=0, keepdim=True) + call.eps).sqrt() - 1).abs()[:, 0] > 1e-3
    if wrong.any():
        normalized = (rows - mean) * factor * _flat(call.weight, 1) + _flat(call.bias, 0)
        output.view(rows.shape)[wrong] = normalized[wrong].to(output.dtype)
        inverse_deviation.view(-1, 1)[wrong] = factor[wrong].to(inverse_deviation.dtype)


def _flat(tensor: Tensor | None, absent: float) -> Tensor | float:
    return absent if tensor is None else host(tensor).flatten()


@fault("183825 183893", "native_layer_norm_backward", torch="<2.13")
def layer_norm_of_frozen_input(call: Call) -> None:
    """If the input of `layer_norm` needs no gradient, those of its weight and bias are garbage."""
    if not call.output_mask[0]:
        scramble(*call.result[1:])


@fault("175189 181411", "native_batch_norm_backward")
def batch_norm_backward_ignores_strides(call: Call) -> None:
    """The backward pass of `batch_norm` reads a channels-last or permuted input as if it were contiguous."""
    if not call.input.is_contiguous():
        call.change(input=as_if_contiguous(call.input))
