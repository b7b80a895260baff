"""Convolutions."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import as_if_contiguous, as_if_packed_by_pixel, is_channels_last, is_dense, scramble


@fault("134416 142515 129484", "convolution", torch=">=2.5", system="<15.1", probe=False)
def long_convolution_refused(call: Call) -> None:
    """A convolution raises if any dimension of its result is longer than 65,536."""
    if not call.transposed and max(call.run().shape) > 2**16:
        raise NotImplementedError("Output channels > 65536 not supported at the MPS device. ")


@fault("129207 142836", "convolution", torch="<2.5", system="<15.1")
def many_channels_wrap(call: Call) -> None:
    """A convolution writes the channels past the 65,536th over the first ones, and leaves them zero."""
    if not call.transposed and len(call.weight) > 2**16:
        first, *later = call.result.split(2**16, 1)
        for part in later:
            first[:, : part.shape[1]] = part
            part.zero_()


@fault("192212 192303", "convolution convolution_backward", torch=">=2.5,<2.14", system=">=15")
def conv2d_ignores_weight_strides(call: Call) -> None:
    """`conv2d` reads a weight that is sliced or permuted as if it were contiguous."""
    weight = call.weight
    layouts = (torch.contiguous_format, torch.channels_last)
    if weight.dim() == 4 and not any(weight.is_contiguous(memory_format=layout) for layout in layouts):
        call.change(weight=as_if_contiguous(weight))


@fault("180984 180992", "convolution", torch="<2.13")
def conv2d_of_channel_slice(call: Call) -> None:
    """`conv2d` reads some channels of a channels-last tensor as if no others lay between them."""
    if is_channels_last(call.input) and not is_dense(call.input):
        call.change(input=as_if_packed_by_pixel(call.input))


@fault("188335 188359", "convolution", torch="<2.14")
def conv2d_with_long_kernel(call: Call) -> None:
    """`conv2d` in float32 with a kernel side of 256 or more is wrong on a batch of more than one."""
    weight = call.weight
    if weight.dim() == 4 and max(weight.shape[2:]) >= 256 and weight.dtype == torch.float32:
        scramble(call.result[1:])


@fault("197114", "convolution", torch=">=2.14", system="==26.2")
def conv3d_of_contiguous_input(call: Call) -> None:
    """`conv3d` gives garbage on a contiguous input of several channels."""
    if _is_conv3d(call) and call.input.is_contiguous() and not _is_by_voxel(call):
        scramble(call.result)


@fault("141471 141780", "convolution", torch="==2.5", system=">=15")
def conv3d_of_channels_last_input(call: Call) -> None:
    """`conv3d` reads a channels-last input as if it were contiguous."""
    if _is_conv3d(call) and _is_by_voxel(call) and not call.input.is_contiguous():
        call.change(input=as_if_contiguous(call.input))


def _is_conv3d(call: Call) -> bool:
    return call.input.dim() == 5 and not call.transposed


def _is_by_voxel(call: Call) -> bool:
    return bool(call.input.is_contiguous(memory_format=torch.channels_last_3d))
