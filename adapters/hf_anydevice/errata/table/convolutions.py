"""Convolutions. Every kind reaches the device as `convolution`, and goes back as `convolution_backward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.layouts import fresh, has_channels_last, laid_out_like
from ...ops.slices import slices
from ..row import Erratum, Known, Mend, When
from ._common import ROCM, TORCH, numbers, uses_miopen, without_miopen

_LONGEST = 2**16
_LONG_KERNEL = 256


class _Call(NamedTuple):
    """The operator's arguments. The backward operator has the same, between a gradient and a mask."""

    inputs: Tensor
    weight: Tensor
    bias: Any
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    def along(self, side: int) -> tuple[int, int, int]:
        """The stride, the padding, and how far the kernel reaches. One number may stand for all sides."""
        stride, padding, dilation = (given[side % len(given)] for given in self[3:6])
        return stride, padding, dilation * (self.weight.shape[2 + side] - 1) + 1

    def lengths(self) -> list[int]:
        """Of the output's sides."""
        found = []
        for side, length in enumerate(self.inputs.shape[2 : self.weight.dim()]):
            stride, padding, reach = self.along(side)
            if self.is_transposed:
                found.append((length - 1) * stride - 2 * padding + reach + max(self.output_padding))
            else:
                found.append((length + 2 * padding - reach) // max(1, stride) + 1)
        return found


def _mends(
    trigger: Callable[[_Call], object],
    way_round: Callable[..., Any] | None,
    backward: Callable[..., Any] | None,
) -> list[Mend]:
    return [
        _forward(trigger, way_round),
        Mend("convolution_backward", lambda _, *arguments: trigger(_Call(*arguments[:-1])), backward),
    ]


def _forward(trigger: Callable[[_Call], object], way_round: Callable[..., Any] | None) -> Mend:
    return Mend("convolution", lambda *arguments: trigger(_Call(*arguments)), way_round)


def _on_plain_operands(operator: Any, inputs: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return laid_out_like(operator(fresh(inputs), fresh(weight), *rest), inputs, weight)


def _backward_on_plain_operands(
    operator: Any, grad: Tensor, inputs: Tensor, weight: Tensor, *rest: Any
) -> Any:
    *grads, of_bias = operator(grad.contiguous(), fresh(inputs), fresh(weight), *rest)
    return *(part if part is None else laid_out_like(part, inputs, weight) for part in grads), of_bias


def _in_channel_pieces(operator: Any, *arguments: Any) -> Tensor:
    call = _Call(*arguments)
    pieces = (
        call._replace(weight=call.weight[part], bias=None if call.bias is None else call.bias[part])
        for part in slices(len(call.weight), _LONGEST)
    )
    return torch.cat([operator(*piece) for piece in pieces], 1)


def _in_overlapping_pieces(operator: Any, *arguments: Any) -> Tensor:
    call = _Call(*arguments)
    lengths = call.lengths()
    side = lengths.index(max(lengths))
    stride, padding, reach = call.along(side)
    padded = functional.pad(call.inputs, [0, 0] * (len(lengths) - 1 - side) + [padding, padding])
    call = call._replace(
        padding=[0 if other == side else call.along(other)[1] for other in range(len(lengths))]
    )
    pieces = (
        padded.narrow(2 + side, part.start * stride, (part.stop - part.start - 1) * stride + reach)
        for part in slices(lengths[side], max(1, (_LONGEST - reach) // stride))
    )
    return torch.cat([operator(piece.contiguous(), *call[1:]) for piece in pieces], 2 + side)


def _has_many_channels(call: _Call) -> bool:
    return (call.weight.shape[1] * call.groups if call.is_transposed else len(call.weight)) > _LONGEST


def _is_plain(call: _Call) -> bool:
    return not call.is_transposed and call.groups == 1


def _is_long(call: _Call) -> bool:
    return max(call.lengths(), default=0) > _LONGEST


def _is_contiguous_volume(call: _Call) -> bool:
    return call.inputs.dim() == 5 and not call.is_transposed and not has_channels_last(call.inputs)


def _with_channels_last(operator: Any, inputs: Tensor, *rest: Any) -> Tensor:
    return operator(inputs.contiguous(memory_format=torch.channels_last_3d), *rest).contiguous()


def is_channel_slice(images: Tensor) -> bool:
    if images.dim() != 4 or not has_channels_last(images):
        return False
    return images.storage_offset() > 0 or not images.is_contiguous(memory_format=torch.channels_last)


def channel_slices(device: torch.device) -> list[Tensor]:
    """One with gaps, and one that only has an offset."""
    images = numbers(device, 3, 6, 6, 4).permute(0, 3, 1, 2)
    return [images[:, 2:], images[1:]]


def _probe_channel_slices(device: torch.device) -> Any:
    return [
        functional.conv2d(part, numbers(device, 3, part.shape[1], 1, 1)) for part in channel_slices(device)
    ]


def _has_long_kernel(call: _Call) -> bool:
    return call.weight.dim() in (3, 4) and len(call.inputs) > 1 and max(call.weight.shape[2:]) >= _LONG_KERNEL


def _one_sample_at_a_time(operator: Any, inputs: Tensor, *rest: Any) -> Tensor:
    return torch.cat([operator(sample, *rest) for sample in inputs.split(1)])


def _probe_volume(device: torch.device) -> Any:
    return [
        functional.conv3d(
            numbers(device, 1, width, 8, 8, 8), numbers(device, width, width, 3, 3, 3), padding=1
        )
        for width in (4, 16)
    ]


def _is_half_in_one_dimension(call: _Call) -> bool:
    return call.weight.dim() == 3 and call.weight.dtype == torch.float16 and uses_miopen()


ERRATA = [
    Erratum(
        "many-output-channels",
        "mps",
        f"{TORCH}/issues/129207",
        fault="A convolution with more than 65,536 output channels mixes them up, or is refused.",
        remedy="The channels are taken in pieces.",
        known=Known(system="<15.1"),
        mends=[
            _forward(lambda call: _has_many_channels(call) and _is_plain(call), _in_channel_pieces),
            _forward(lambda call: _has_many_channels(call) and not _is_plain(call), None),
            Mend("convolution_backward", lambda grad, *_: grad.shape[1] > _LONGEST),
        ],
        probe=lambda device: functional.conv1d(numbers(device, 1, 1, 3), numbers(device, _LONGEST + 1, 1, 3)),
        raises=True,
    ),
    Erratum(
        "long-convolution",
        "mps",
        f"{TORCH}/issues/134416",
        fault="A convolution whose output is longer than 65,536, as for a few seconds of sound, is refused.",
        remedy="It is taken in overlapping pieces.",
        known=Known(system="<15.1"),
        mends=[
            *_mends(lambda call: _is_long(call) and not call.is_transposed, _in_overlapping_pieces, None),
            *_mends(lambda call: _is_long(call) and call.is_transposed, None, None),
        ],
        probe=lambda device: functional.conv1d(numbers(device, 1, 1, _LONGEST + 8), numbers(device, 1, 1, 3)),
        raises=True,
    ),
    Erratum(
        "contiguous-conv3d",
        "mps",
        f"{TORCH}/issues/197114",
        fault="`conv3d` of a contiguous input, as in every video VAE, is wrong for most numbers of channels.",
        remedy="The input is laid out with its channels last.",
        known=Known(">=2.14", ">=26.2,<26.3"),
        mends=[
            _forward(
                lambda call: _is_contiguous_volume(call) and call.inputs.shape[1] > 1, _with_channels_last
            ),
            # With one channel, the two layouts are the same.
            _forward(lambda call: _is_contiguous_volume(call) and call.inputs.shape[1] == 1, None),
        ],
        probe=_probe_volume,
    ),
    Erratum(
        "channels-last-conv3d",
        "mps",
        f"{TORCH}/pull/141780",
        fault="`conv3d` misreads a channels-last input, as in LTX-Video.",
        remedy="The input is made contiguous first.",
        known=Known(">=2.5,<2.6", ">=15"),
        mends=[
            _forward(
                lambda call: call.inputs.dim() == 5 and has_channels_last(call.inputs), _on_plain_operands
            )
        ],
        probe=lambda device: functional.conv3d(
            numbers(device, 1, 6, 6, 6, 4).permute(0, 4, 1, 2, 3), numbers(device, 4, 4, 3, 3, 3)
        ),
    ),
    Erratum(
        "strided-convolution-weight",
        "mps",
        f"{TORCH}/issues/192212",
        fault="`conv2d` and its gradients misread a weight that is not contiguous, such as a slice of a 3-D "
        "one.",
        remedy="The weight is made contiguous first.",
        known=Known("<2.14", ">=15"),
        mends=_mends(
            lambda call: call.weight.dim() <= 4 and not call.weight.is_contiguous(),
            _on_plain_operands,
            _backward_on_plain_operands,
        ),
        probe=lambda device: functional.conv2d(
            numbers(device, 2, 16, 8, 8), numbers(device, 3, 16, 3, 3, 3)[:, :, 1]
        ),
    ),
    Erratum(
        "convolution-of-channel-slice",
        "mps",
        f"{TORCH}/issues/180984",
        fault="`conv2d` misreads a slice of a channels-last tensor.",
        remedy="The slice is made contiguous first.",
        known=Known("<2.13"),
        mends=_mends(
            lambda call: is_channel_slice(call.inputs), _on_plain_operands, _backward_on_plain_operands
        ),
        probe=_probe_channel_slices,
    ),
    Erratum(
        "long-convolution-kernel",
        "mps",
        f"{TORCH}/issues/188335",
        fault="A convolution whose kernel has a side of 256 or more is wrong for a batch of several samples.",
        remedy="The samples are taken one at a time.",
        known=Known("<2.14"),
        mends=[_forward(_has_long_kernel, _one_sample_at_a_time)],
        probe=lambda device: functional.conv2d(
            numbers(device, 2, 8, _LONG_KERNEL, 8), numbers(device, 16, 1, _LONG_KERNEL, 1), groups=8
        ),
    ),
    Erratum(
        "half-conv1d-crashes",
        "rocm",
        "https://github.com/Comfy-Org/ComfyUI/issues/15615",
        fault="`conv1d` and `conv_transpose1d` in float16 end the process within MIOpen.",
        remedy="torch's own kernels run instead.",
        known=Known(system="<6.2", chips=("gfx1030",)),
        mends=_mends(_is_half_in_one_dimension, without_miopen, without_miopen),
    ),
    Erratum(
        "convolutions-give-garbage",
        "rocm",
        f"{ROCM}/TheRock/issues/2393",
        fault="On some nightly builds, MIOpen's convolutions give garbage.",
        remedy="torch's own kernels run instead.",
        known=None,
        mends=_mends(lambda _: uses_miopen(), without_miopen, without_miopen),
        probe=lambda device: functional.conv2d(numbers(device, 1, 16, 16, 16), numbers(device, 16, 16, 3, 3)),
        when=When.FIRST_TRIGGER,
        can_probe=uses_miopen,
    ),
]
