"""The kernels of torchvulkan and pytorch_ocl. These faults were found by running the plug-ins."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..row import Erratum, Known, Mend
from ._common import HALVES, always, given, numbers
from ._factors import sides, summed_in_pieces
from .reductions import probe_softmax

_VULKAN = "https://github.com/zainsharief/torchvulkan"
_OPENCL = "https://github.com/artyom-beilis/pytorch_dlprim/blob/master/src"
# Mesa's software driver ends a shader's loops after 65,535 rounds in all. These lengths use them up.
_MOST_TERMS, _MOST_CANDIDATES = 58_255, 2**15


def _adds_to_flags(first: Any, other: Any, *_: Any, **__: Any) -> bool:
    is_flags = isinstance(first, Tensor) and first.dtype == torch.bool
    return is_flags and torch.result_type(first, other) != torch.bool


def _promoted(operator: Any, first: Tensor, other: Any, *rest: Any, **options: Any) -> Tensor:
    return operator(first.to(torch.result_type(first, other)), other, *rest, **options)


def _probe_flags(device: torch.device) -> Any:
    flags, counts = given(device, [False, True], torch.bool), given(device, [3, 5], torch.int64)
    return flags + counts, flags + 1, flags + 0.5


def _clamps_to_fraction(values: Tensor, *bounds: Any, **_: Any) -> bool:
    return not values.is_floating_point() and float in map(type, bounds)


def _with_whole_bounds(operator: Any, values: Tensor, *bounds: Any) -> Tensor:
    """The plug-in's `hardtanh` calls `clamp`, but here torch keeps integers, and cuts the bounds to fit."""
    limits = torch.iinfo(values.dtype)
    return operator(values, *(int(min(max(bound, limits.min), limits.max)) for bound in bounds))


def _probe_clamp(device: torch.device) -> Any:
    counts = given(device, range(8), torch.int64)
    return counts.clamp(1.5, 5.5), counts.clamp_min(1.5), counts.clamp_max(5.5)


def _probe_long_sum(device: torch.device) -> Tensor:
    return numbers(device, 2, 70_000) @ numbers(device, 70_000, 2)


def _has_many_candidates(values: Tensor, dim: int | None = None, *_: Any, **__: Any) -> bool:
    return (values.numel() if dim is None else max(values.shape, default=0)) > _MOST_CANDIDATES


def _probe_argmax(device: torch.device) -> Any:
    rising = torch.arange(150_000, dtype=torch.float32)[None]
    return rising.to(device).argmax(-1), rising.neg().to(device).argmin(-1)


def _has_empty_part(tensors: Sequence[Tensor], *_: Any, **__: Any) -> bool:
    return torch.Size([0]) in map(Tensor.size, tensors)


def _without_empty_parts(operator: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [tensor.to(dtype) for tensor in tensors if tensor.shape != (0,)]
    return operator(parts, dim) if parts else tensors[0].new_empty(0, dtype=dtype)


def _is_whole(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not operand.is_floating_point()


def _has_whole_operand(left: Any, right: Any, **_: Any) -> bool:
    return _is_whole(left) or _is_whole(right)


def _mixes_whole_and_fraction(left: Any, right: Any, **_: Any) -> bool:
    return _has_whole_operand(left, right) and torch.result_type(left, right).is_floating_point


def _in_floats(operator: Any, *operands: Any, **options: Any) -> Tensor:
    dtype = torch.result_type(*operands)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return operator(*(part.to(dtype) if _is_whole(part) else part for part in operands), **options)


def _probe_arithmetic(device: torch.device) -> Any:
    counts = given(device, [1, 3], torch.int64)
    return counts * 0.5, counts + 0.5, counts / 2


def _casts_half(tensor: Any, dtype: torch.dtype | None = None, **_: Any) -> bool:
    has_dtype = isinstance(tensor, Tensor) and dtype not in (None, tensor.dtype)
    return has_dtype and (dtype in HALVES or tensor.dtype in HALVES)


def _cast_on_cpu(operator: Any, tensor: Tensor, *, dtype: torch.dtype, **options: Any) -> Tensor:
    return operator(tensor.cpu().to(dtype), **options | {"device": options.get("device") or tensor.device})


def _probe_waiting_copy(device: torch.device) -> bool:
    """Without waiting, the values may not have arrived yet. It is enough that the copy does not raise."""
    return numbers(device, 2).to("cpu", non_blocking=True).is_cpu


def _probe_loss(device: torch.device) -> Tensor:
    return functional.nll_loss(numbers(device, 3, 4), given(device, [1, -100, 2], torch.int64))


ERRATA = [
    Erratum(
        "flags-plus-number",
        "vulkan",
        _VULKAN,
        fault="A boolean tensor plus a number loses the booleans.",
        remedy="They are converted first.",
        known=Known(),
        mends=[Mend("add.Tensor add.Scalar", _adds_to_flags, _promoted)],
        probe=_probe_flags,
    ),
    Erratum(
        "clamp-to-a-fraction",
        "vulkan",
        _VULKAN,
        fault="Integers that are clamped to a fraction stay integers.",
        remedy="They are converted first.",
        known=Known(),
        mends=[
            Mend(
                "clamp clamp_min clamp_max",
                _clamps_to_fraction,
                lambda operator, values, *bounds: operator(values.to(torch.get_default_dtype()), *bounds),
            ),
            Mend(
                "hardtanh",
                lambda values, *bounds, **_: (
                    values.dtype != torch.bool and _clamps_to_fraction(values, *bounds)
                ),
                _with_whole_bounds,
            ),
        ],
        probe=_probe_clamp,
    ),
    Erratum(
        "products-lose-late-terms",
        "vulkan",
        _VULKAN,
        fault="A matrix product leaves out what follows its first 58,255 terms.",
        remedy="The sum is taken in pieces, in float32.",
        known=Known(chips=("llvmpipe",)),
        mends=[
            Mend(
                "mm addmm bmm baddbmm",
                lambda *operands, **_: sides(*operands)[1] > _MOST_TERMS,
                summed_in_pieces,
                _MOST_TERMS,
            )
        ],
        probe=_probe_long_sum,
    ),
    Erratum(
        "argmax-misses-late-values",
        "vulkan",
        _VULKAN,
        fault="`argmax` and `argmin` miss the values after about the first 65,000, as in a large vocabulary.",
        remedy="The CPU computes such calls.",
        known=Known(chips=("llvmpipe",)),
        mends=[Mend("argmax argmin", _has_many_candidates)],
        probe=_probe_argmax,
    ),
    Erratum(
        "loss-counts-ignored-labels",
        "ocl",
        f"{_OPENCL}/loss_ops.cpp",
        fault="Mean losses count the labels that they should ignore, and class weights raise.",
        remedy="The CPU computes such calls.",
        known=Known(),
        mends=[Mend("nll_loss_forward nll_loss_backward", always)],
        probe=_probe_loss,
    ),
    Erratum(
        "softmax-without-barrier",
        "ocl",
        f"{_OPENCL}/loss_ops.cpp",
        fault="`softmax` is wrong on drivers that do not forgive a missing barrier, such as PoCL.",
        remedy="The CPU computes such calls.",
        known=None,
        mends=[Mend("_softmax _log_softmax", always)],
        probe=probe_softmax,
    ),
    Erratum(
        "cat-of-empty-tensor",
        "ocl",
        f"{_OPENCL}/pointwise_ops.cpp",
        fault="`cat` raises for an empty tensor of one dimension, which is how `generate` starts its cache.",
        remedy="The empty tensor is left out.",
        known=Known(),
        mends=[Mend("cat", _has_empty_part, _without_empty_parts)],
        probe=lambda device: torch.cat([given(device, []), numbers(device, 1, 2, 3)], 1),
        raises=True,
    ),
    Erratum(
        "arithmetic-stays-whole",
        "ocl",
        f"{_OPENCL}/pointwise_ops.cpp",
        fault="An integer tensor times 0.5 is zero, and dividing one raises.",
        remedy="The integers are converted first.",
        known=Known(),
        mends=[
            Mend("add.Tensor sub.Tensor mul.Tensor", _mixes_whole_and_fraction, _in_floats),
            Mend("div.Tensor", _has_whole_operand, _in_floats),
        ],
        probe=_probe_arithmetic,
        raises=True,
    ),
    Erratum(
        "half-casts-give-garbage",
        "ocl",
        f"{_OPENCL}/tensor_ops.cpp",
        fault="A cast to or from half precision gives garbage.",
        remedy="The cast is made on the CPU.",
        known=Known(),
        mends=[Mend("_to_copy", _casts_half, _cast_on_cpu)],
        probe=lambda device: [numbers(device, 8).to(half).float() for half in HALVES],
        raises=True,
    ),
    Erratum(
        "non-blocking-download-raises",
        "ocl",
        f"{_OPENCL}/tensor_ops.cpp",
        fault="A non-blocking copy to the CPU raises, for want of pinned memory.",
        remedy="The copy blocks.",
        known=Known(),
        mends=[
            Mend(
                "_to_copy",
                lambda _, non_blocking=False, **__: non_blocking,
                lambda operator, tensor, **options: operator(tensor, **options | {"non_blocking": False}),
            )
        ],
        probe=_probe_waiting_copy,
        raises=True,
    ),
    Erratum(
        "linear-breaks-checkpointing",
        "ocl",
        f"{_OPENCL}/vision_ops.cpp",
        fault="A linear layer reads its saved tensors twice, so that non-reentrant checkpointing raises.",
        remedy="torch's own formula runs instead.",
        known=Known(),
        mends=[
            Mend(
                "linear",
                lambda *_: torch.is_grad_enabled(),
                lambda operator, *operands: operator.decompose(*operands),
                above_autograd=True,
            )
        ],
    ),
]
