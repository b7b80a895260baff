"""Padding, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.layouts import fresh, has_channels_last, laid_out_like, on_contiguous
from ...ops.slices import rows_within, slices
from .. import limits
from ..row import Erratum, Known, Mend
from ._common import TORCH, has_strided_input, numbers
from .convolutions import channel_slices, is_channel_slice

_Sizes = Sequence[int]
_LARGE_FRAME = 2**16


def _margins(values: Tensor, pad: _Sizes) -> list[tuple[int, int]]:
    """Before and after each dimension, from the first. torch lists them from the last."""
    listed = list(zip(pad[::2], pad[1::2], strict=False))
    return [(0, 0)] * (values.dim() - len(listed)) + listed[::-1]


def _padded_shape(values: Tensor, pad: _Sizes) -> list[int]:
    return [size + sum(margin) for size, margin in zip(values.shape, _margins(values, pad), strict=True)]


def _has_large_frames(values: Tensor, pad: _Sizes, *_: Any, **__: Any) -> bool:
    if values.dim() < 5 or not any(pad) or len(pad) % 2 or len(pad) > 2 * values.dim():
        return False
    shape = _padded_shape(values, pad)
    outermost = list(map(any, _margins(values, pad))).index(True)
    return min(shape) > 0 and max(shape[-1], math.prod(shape[outermost + 1 :])) >= _LARGE_FRAME


def _pad_by_copying(_: Any, values: Tensor, pad: _Sizes, fill: Any = 0) -> Tensor:
    padded = inner = laid_out_like(values.new_full(_padded_shape(values, pad), fill), values)
    for dim, (before, after) in enumerate(_margins(values, pad)):
        kept = values.shape[dim] + min(before, 0) + min(after, 0)
        if kept <= 0:
            return padded
        values, inner = values.narrow(dim, max(-before, 0), kept), inner.narrow(dim, max(before, 0), kept)
    inner.copy_(values)
    return padded


def _with_batch_folded(operator: Any, *arguments: Any) -> Tensor:
    *tensors, pad = arguments
    return operator(*(tensor.flatten(0, 1) for tensor in tensors), pad).unflatten(0, tensors[0].shape[:2])


def _probe_frames(device: torch.device) -> Any:
    frames = numbers(device, 1, 1, 2, 256, 256)
    return [functional.pad(frames, (0, 0, 0, 0, 1, 0), mode) for mode in ("constant", "replicate")]


def _on_a_plain_copy(operator: Any, images: Tensor, *rest: Any) -> Any:
    result = operator(fresh(images), *rest)
    if isinstance(result, Tensor):
        return laid_out_like(result, images)
    return laid_out_like(result[0], images), *result[1:]


def _probe_grid(device: torch.device) -> Tensor:
    images, grid = numbers(device, 1, 5, 7, 3).permute(0, 3, 1, 2), numbers(device, 1, 3, 11, 2)
    return functional.grid_sample(images, grid, align_corners=False)


def _is_uneven(images: Tensor, size: _Sizes, *_: Any, **__: Any) -> bool:
    return any(want > 0 and have % want for have, want in zip(images.shape[-len(size) :], size, strict=False))


def _nearest_by_lookup(_: Any, values: Tensor, size: _Sizes, *scales: float | None) -> Tensor:
    """The CPU resizes the positions, and the device looks them up."""
    resized = values
    for side, length in enumerate(size):
        places = torch.arange(values.shape[2 + side], dtype=torch.float32, device="cpu")[None, None]
        places = torch.ops.aten._upsample_nearest_exact1d(places, [length], *scales[side : side + 1])
        resized = resized.index_select(2 + side, places.flatten().long().to(values.device))
    return laid_out_like(resized, values)


def _resizes_unevenly(values: Tensor, size: _Sizes, *_: Any, **__: Any) -> bool:
    sides = zip(values.shape[2:], size, strict=False)
    return values.dim() == 2 + len(size) and any(have > 0 and want % have for have, want in sides)


def _probe_nearest(device: torch.device) -> Any:
    line, picture = numbers(device, 1, 1, 20), numbers(device, 1, 1, 20, 20)
    return [functional.interpolate(values, 11, mode="nearest-exact") for values in (line, picture)]


def _is_huge_resize(images: Tensor, size: _Sizes, *_: Any, **__: Any) -> bool:
    return images.shape[:2].numel() * math.prod(size) > limits.INT32 and has_channels_last(images)


def _resize_in_batch_pieces(operator: Any, images: Tensor, size: _Sizes, *scales: Any) -> Tensor:
    resized = images.new_empty((len(images), *size, images.shape[1])).permute(0, 3, 1, 2)
    for batch in slices(len(images), rows_within(limits.INT32, resized[0].numel())):
        for channels in slices(images.shape[1], rows_within(limits.INT32, math.prod(size))):
            resized[batch, channels] = operator(images[batch, channels], size, *scales)
    return resized


ERRATA = [
    Erratum(
        "padding-of-large-frames",
        "mps",
        f"{TORCH}/issues/194922",
        fault="Padding a tensor of five dimensions destroys its data if a frame has 65,536 elements or more, "
        "as in the VAEs of Wan and Qwen-Image.",
        remedy="The data is copied into a filled tensor, or padded in four dimensions.",
        known=Known("<2.15"),
        mends=[
            Mend("constant_pad_nd", _has_large_frames, _pad_by_copying),
            Mend("reflection_pad3d replication_pad3d", _has_large_frames, _with_batch_folded),
            Mend(
                "reflection_pad3d_backward replication_pad3d_backward",
                lambda _, values, pad, **__: _has_large_frames(values, pad),
                _with_batch_folded,
            ),
        ],
        probe=_probe_frames,
    ),
    Erratum(
        "pooling-of-channel-slice",
        "mps",
        f"{TORCH}/issues/174345",
        fault="Average pooling and `batch_norm` misread a slice of a channels-last tensor.",
        remedy="The slice is made contiguous first.",
        known=Known("<2.12"),
        mends=[
            Mend(
                "avg_pool2d _adaptive_avg_pool2d native_batch_norm",
                lambda images, *_, **__: is_channel_slice(images),
                _on_a_plain_copy,
            )
        ],
        probe=lambda device: [functional.avg_pool2d(part, 2) for part in channel_slices(device)],
    ),
    Erratum(
        "channels-last-grid-sample",
        "mps",
        f"{TORCH}/issues/174339",
        fault="`grid_sample` misreads a channels-last input, depending on the calls that came before.",
        remedy="The input is made contiguous first.",
        known=Known("<2.11"),
        mends=[Mend("grid_sampler_2d", has_strided_input, on_contiguous)],
        probe=_probe_grid,
        trusts_reports=True,
    ),
    Erratum(
        "uneven-max-pooling",
        "mps",
        f"{TORCH}/issues/190064",
        fault="Adaptive max pools are wrong where the output's size does not divide the input's.",
        remedy="The CPU computes such calls.",
        known=Known("<2.14"),
        mends=[
            Mend("adaptive_max_pool2d", _is_uneven),
            Mend(
                "adaptive_max_pool2d_backward",
                lambda grad, images, *_, **__: _is_uneven(images, grad.shape[-2:]),
            ),
        ],
        probe=lambda device: functional.adaptive_max_pool2d(
            numbers(device, 1, 4, 7, 10), 4, return_indices=True
        ),
    ),
    Erratum(
        "linear-resize-of-one-point",
        "mps",
        f"{TORCH}/issues/144245",
        fault="Linear `interpolate` with `align_corners=True` turns a single point into NaN.",
        remedy="The point is repeated instead.",
        known=Known("<2.7"),
        mends=[
            Mend(
                "upsample_linear1d",
                lambda line, size, aligns, *_, **__: aligns and line.shape[2:] == (1,) and size[0] > 0,
                lambda _, line, size, *__: line.repeat(1, 1, *size),
            )
        ],
        probe=lambda device: functional.interpolate(
            numbers(device, 1, 2, 1), 3, mode="linear", align_corners=True
        ),
    ),
    Erratum(
        "nearest-exact-picks-neighbour",
        "mps",
        f"{TORCH}/issues/134430",
        fault="`interpolate` in the mode `nearest-exact` picks a neighbour for some sizes, such as from 20 "
        "to 11.",
        remedy="The positions are computed on the CPU, and looked up on the device.",
        known=Known(),
        mends=[
            Mend("_upsample_nearest_exact1d _upsample_nearest_exact2d", _resizes_unevenly, _nearest_by_lookup)
        ],
        probe=_probe_nearest,
    ),
    Erratum(
        "huge-nearest-resize",
        "rocm",
        f"{TORCH}/issues/180310",
        fault="Nearest `interpolate` of a channels-last batch raises if the result has nearly 2³² elements.",
        remedy="The batch is taken in pieces.",
        known=Known(">=2.10,<2.14"),
        mends=[
            Mend("upsample_nearest2d _upsample_nearest_exact2d", _is_huge_resize, _resize_in_batch_pieces)
        ],
    ),
]
