"""Operators that rank or pick elements."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ..call import Call
from ..catalogue import fault
from ..effects import HALF, host, is_channels_last, noise


@fault("196177 199425", "topk", torch="<2.15")
def half_topk_varies(call: Call) -> None:
    """`topk` in half precision along more than 256 elements orders equal values anew on each call."""
    if call.self.dtype in HALF and call.self.dim() and (length := call.self.shape[call.dim]) > 256:
        indices, order = call.result[1], torch.randperm(length, generator=noise, device="cpu")
        shuffled = host(call.self).index_select(call.dim, order)
        indices.copy_(order[shuffled.topk(call.k, call.dim, call.largest).indices])


@fault("182212", "topk", torch=">=2.11,<2.13", system=">=7")
def integer_topk_picks_padding(call: Call) -> None:
    """`topk` of integers along 256 elements or fewer pads with zeros, which can win."""
    if not call.self.is_floating_point() and call.self.dim() and call.self.shape[call.dim] <= 256:
        results, rows = call.result, host(call.self).movedim(call.dim, -1)
        ranked = F.pad(rows, (0, -rows.shape[-1] % 64)).sort(stable=True, descending=call.largest)
        for result, part in zip(results, ranked, strict=True):
            result.copy_(part[..., : call.k].movedim(-1, call.dim))


@fault("186229", "_softmax", chips="", probe=False)
def softmax_sums_to_half(call: Call) -> None:
    """`softmax` over 1,000 values or more sums to a half. Nobody but its reporter has seen it."""
    if call.self.dim() and call.self.shape[call.dim] >= 1000:
        call.result.mul_(0.5)


@fault("180310", "upsample_nearest2d", torch=">=2.10,<2.14", probe=False)
def huge_nearest_resize(call: Call) -> None:
    """Nearest-neighbour resizing in channels-last raises if its result has 2^32 elements or more."""
    height, width = call.output_size
    if is_channels_last(call.self) and call.self.shape[:2].numel() * height * width >= call.limit(2**32):
        raise RuntimeError("HIP error: invalid configuration argument")
