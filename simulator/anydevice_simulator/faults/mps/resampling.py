"""Pooling and resizing."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..catalogue import fault
from ..effects import as_if_contiguous, as_if_packed_by_pixel, from_start, host, is_channels_last, is_dense


@fault("174345 175235 180992", "avg_pool2d _adaptive_avg_pool2d", torch="<2.13")
def pooling_of_channel_slice(call: Call) -> None:
    """Average pooling reads a channels-last tensor without regard to its storage offset and its gaps."""
    if is_channels_last(call.self) and (call.self.storage_offset() or not is_dense(call.self)):
        call.change(self=as_if_packed_by_pixel(from_start(call.self)))


@fault("190064 189659", "adaptive_max_pool2d", torch="<2.14")
def uneven_adaptive_max_pool(call: Call) -> None:
    """`adaptive_max_pool2d` uses one window and stride throughout, which is wrong unless the sizes divide."""
    sides = list(zip(call.self.shape[-2:], call.output_size, strict=True))
    if all(want and have % want == 0 for have, want in sides) or not all(map(min, sides)):
        return
    if any(have < want for have, want in sides) and any(have > want for have, want in sides):
        raise RuntimeError(
            "Adaptive pool MPS: Input height and width must both be greater than, or equal to, "
            "or lesser than output height and width"
        )
    strides = [max(pair) // min(pair) for pair in sides]
    window = [max(pair) - (min(pair) - 1) * stride for pair, stride in zip(sides, strides, strict=True)]
    call.answer(tuple(torch.ops.aten.max_pool2d_with_indices(call.self, window, strides)))


@fault("174339 171619", "grid_sampler_2d", torch="<2.11")
def grid_sample_of_channels_last(call: Call) -> None:
    """`grid_sample` reads a channels-last input as if it were contiguous."""
    if is_channels_last(call.input):
        call.change(input=as_if_contiguous(call.input))


@fault("144245", "upsample_linear1d", torch="<2.7")
def linear_resize_of_one_point(call: Call) -> None:
    """Linear resizing from a length of one, with `align_corners`, gives NaN."""
    if call.align_corners and call.self.shape[-1] == 1:
        call.result.fill_(torch.nan)


@fault("134430", "_upsample_nearest_exact1d _upsample_nearest_exact2d")
def nearest_exact_picks_neighbour(call: Call) -> None:
    """`nearest-exact` can pick the other neighbour of a point that lies midway, as from 20 to 11."""
    if all(value is None for name, value in call.given.items() if name.startswith("scales")):
        picked, result = host(call.self), call.result
        for dim in range(2, result.dim()):
            picked = picked.index_select(dim, _nearest(picked.shape[dim], result.shape[dim]))
        result.copy_(picked)


def _nearest(have: int, want: int) -> Tensor:
    """Apple's kernel divides by the inverse of torch's scale, which rounds another way."""
    scale = torch.tensor(want / have, dtype=torch.float32, device="cpu").item()
    return ((torch.arange(want, dtype=torch.float64, device="cpu") + 0.5) / scale).long()
