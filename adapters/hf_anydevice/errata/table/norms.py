"""Layer, group and batch normalization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.layouts import laid_out_like, on_contiguous
from ...ops.slices import slices
from .. import limits
from ..row import Erratum, Known, Mend, When
from ._common import HALVES, ROCM, TORCH, given, numbers, uses_miopen, without_miopen

_aten = torch.ops.aten
_Shape = Sequence[int]
_MOST_NARROW_ROWS = 2**16
_LARGEST_GROUP_BATCH = 128


def _fits(inputs: Tensor, shape: _Shape, weight: Any = None, bias: Any = None, *_: Any) -> bool:
    """False for a call that torch must refuse, or that has nothing to compute."""
    shapes = {inputs.shape[-len(shape) :], getattr(weight, "shape", None), getattr(bias, "shape", None)}
    return inputs.is_floating_point() and inputs.numel() > 0 and shapes <= {tuple(shape), None}


def _in_two_passes(_: Any, inputs: Tensor, shape: _Shape, weight: Any, bias: Any, eps: float) -> Any:
    dims = list(range(-len(shape), 0))
    wide = inputs.float().contiguous()
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    scale = centred.square().mean(dims, keepdim=True).add_(eps).rsqrt_()
    result = centred.mul_(scale)
    result = result if weight is None else result.mul_(weight)
    result = result if bias is None else result.add_(bias)
    kept = torch.float32 if _is_mixed(inputs, shape, weight, bias) else inputs.dtype
    return result.to(inputs.dtype), mean.to(kept), scale.to(kept)


def _is_mixed(inputs: Tensor, shape: _Shape, weight: Any, bias: Any, *_: Any) -> bool:
    parameter = bias if weight is None else weight
    return inputs.dtype in HALVES and parameter is not None and parameter.dtype == torch.float32


def _in_float32(operator: Any, *arguments: Any) -> Any:
    """The first result has the first argument's dtype, in both passes."""
    first, *others = operator(*(part.float() if isinstance(part, Tensor) else part for part in arguments))
    return first if first is None else first.to(arguments[0].dtype), *others


def _probe_mixed(device: torch.device) -> Tensor:
    inputs = numbers(device, 4, 32, dtype=torch.float16)
    return functional.layer_norm(inputs, [32], numbers(device, 32), numbers(device, 32, seed=1))


def _gradients(device: torch.device, rows: int, wanted: list[bool]) -> Any:
    inputs, grad = (numbers(device, rows, 128, seed=seed) for seed in range(2))
    parameters = numbers(device, 128), numbers(device, 128, seed=1)
    _, mean, scale = _aten.native_layer_norm(inputs, [128], *parameters, 1e-5)
    return _aten.native_layer_norm_backward(grad, inputs, [128], mean, scale, *parameters, wanted)


def _with_input_gradient(operator: Any, *arguments: Any) -> Any:
    *rest, wanted = arguments
    return None, *operator(*rest, [True, *wanted[1:]])[1:]


def _sum_of_rows(terms: Tensor, parameter: Tensor) -> Tensor:
    wide = torch.promote_types(terms.dtype, torch.float32)
    return terms.reshape(-1, *parameter.shape).sum(0, dtype=wide).to(parameter.dtype)


def _parameters_by_sums(operator: Any, grad: Tensor, inputs: Tensor, *rest: Any) -> Any:
    _, mean, scale, weight, bias, wanted = rest
    return (
        operator(grad, inputs, *rest[:-1], [True, False, False])[0] if wanted[0] else None,
        _sum_of_rows((inputs - mean).mul_(scale).mul_(grad), weight) if wanted[1] else None,
        _sum_of_rows(grad, bias) if wanted[2] else None,
    )


def _rms_weight_by_sums(operator: Any, grad: Tensor, inputs: Tensor, *rest: Any) -> Any:
    shape, scale, weight, wanted = rest
    scale = scale.view(*inputs.shape[: -len(shape)], *[1] * len(shape))
    of_inputs = operator(grad, inputs, *rest[:-1], [True, False])[0] if wanted[0] else None
    return of_inputs, _sum_of_rows((inputs * scale).mul_(grad), weight)


def _wants_parameters(*arguments: Any) -> bool:
    return any(arguments[-1][1:])


def _overruns_scratch(grad: Tensor, inputs: Tensor, shape: _Shape, *rest: Any) -> bool:
    has_many_rows = inputs.numel() > _MOST_NARROW_ROWS * math.prod(shape)
    return has_many_rows and _wants_parameters(*rest) and (len(shape) > 1 or rest[2] is None)


def _has_too_many_rows(inputs: Tensor, shape: _Shape, *_: Any) -> bool:
    width = math.prod(shape)
    return width % 4 > 0 and inputs.numel() >= limits.NORMALIZED_ROWS * width and _fits(inputs, shape)


def _in_row_pieces(operator: Any, inputs: Tensor, shape: _Shape, *rest: Any) -> Any:
    rows = inputs.reshape(-1, *shape)
    pieces = [operator(part, shape, *rest) for part in rows.split(limits.NORMALIZED_ROWS // 2)]
    joined = map(torch.cat, zip(*pieces, strict=True))
    return tuple(part.view(*inputs.shape[: -len(shape)], *part.shape[1:]) for part in joined)


def _group_gradients_in_pieces(operator: Any, *arguments: Any) -> Any:
    *by_sample, weight, batch = arguments[:6]
    pieces = [
        operator(*(tensor[part] for tensor in by_sample), weight, part.stop - part.start, *arguments[6:])
        for part in slices(batch, _LARGEST_GROUP_BATCH)
    ]
    of_inputs, *others = zip(*pieces, strict=True)
    summed = (None if parts[0] is None else torch.stack(parts).sum(0) for parts in others)
    return None if of_inputs[0] is None else torch.cat(of_inputs), *summed


def _probe_groups(device: torch.device) -> Any:
    sizes = 2 * _LARGEST_GROUP_BATCH, 64, 2, 4
    inputs, grad = (numbers(device, *sizes[:3], seed=seed) for seed in range(2))
    weight = numbers(device, 64)
    _, mean, scale = _aten.native_group_norm(inputs, weight, weight, *sizes, 1e-5)
    return _aten.native_group_norm_backward(grad, inputs, mean, scale, weight, *sizes, [True] * 3)


def _batch_gradients_on_contiguous(operator: Any, grad: Tensor, inputs: Tensor, *rest: Any) -> Any:
    of_inputs, *others = on_contiguous(operator, grad, inputs, *rest)
    return of_inputs if of_inputs is None else laid_out_like(of_inputs, inputs), *others


def _probe_batch_gradients(device: torch.device) -> Any:
    inputs, grad = (numbers(device, 4, 5, 6, 3, seed=seed).permute(0, 3, 1, 2) for seed in range(2))
    weight = numbers(device, 3)
    _, mean, spread = _aten.native_batch_norm(
        inputs.contiguous(), weight, weight, None, None, True, 0.1, 1e-5
    )
    return _aten.native_batch_norm_backward(
        grad, inputs, weight, None, None, mean, spread, True, 1e-5, [True] * 3
    )


def _probe_batch_training(device: torch.device) -> Tensor:
    weight, mean, variance = numbers(device, 8), given(device, [0] * 8), given(device, [1] * 8)
    return functional.batch_norm(numbers(device, 4, 8, 8, 8), mean, variance, weight, weight, training=True)


ERRATA = [
    Erratum(
        "mixed-layer-norm",
        "mps",
        f"{TORCH}/issues/190054",
        fault="`layer_norm` of a half-precision input misreads float32 weights, and its gradient ends the "
        "process.",
        remedy="It runs in float32.",
        known=Known("<2.14"),
        mends=[
            Mend("native_layer_norm", _is_mixed, _in_float32),
            Mend(
                "native_layer_norm_backward",
                lambda _, inputs, shape, mean, scale, *rest: _is_mixed(inputs, shape, *rest),
                _in_float32,
            ),
        ],
        probe=_probe_mixed,
    ),
    Erratum(
        "small-variance",
        "mps",
        f"{TORCH}/issues/190491",
        fault="`layer_norm` takes a variance below 1e-6 for zero, and so scales nearly constant rows far too "
        "much.",
        remedy="Every layer norm is computed in two passes, which takes longer.",
        known=Known("<2.14"),
        mends=[Mend("native_layer_norm", _fits, _in_two_passes)],
        probe=lambda device: functional.layer_norm(
            given(device, [[-9e-4, -9e-4, 9e-4, 9e-4]]), [4], eps=1e-12
        ),
    ),
    Erratum(
        "strided-layer-norm-bias",
        "mps",
        f"{TORCH}/pull/176238",
        fault="`layer_norm` misreads a bias that is not contiguous.",
        remedy="The bias is made contiguous first.",
        known=Known("<2.12"),
        mends=[
            Mend(
                "native_layer_norm",
                lambda _, shape, weight, bias, eps: bias is not None and not bias.is_contiguous(),
                on_contiguous,
            )
        ],
        probe=lambda device: functional.layer_norm(
            numbers(device, 4, 8), [8], numbers(device, 8), numbers(device, 16)[::2]
        ),
    ),
    Erratum(
        "layer-norm-of-frozen-input",
        "mps",
        f"{TORCH}/issues/183825",
        fault="`layer_norm` gives its weights garbage gradients if its input needs none, as after a frozen "
        "layer.",
        remedy="The input's gradient is computed too, and dropped.",
        known=Known("<2.13"),
        mends=[
            Mend("native_layer_norm_backward", lambda *arguments: not arguments[-1][0], _with_input_gradient)
        ],
        probe=lambda device: _gradients(device, 8, [False, True, True])[1:],
    ),
    Erratum(
        "strided-batch-norm-gradient",
        "mps",
        f"{TORCH}/issues/175189",
        fault="`batch_norm` of a channels-last or permuted input has wrong gradients, or raises for them.",
        remedy="The backward pass gets contiguous tensors.",
        known=Known(),
        mends=[
            Mend(
                "native_batch_norm_backward",
                lambda grad, inputs, *_: not (inputs.is_contiguous() and grad.is_contiguous()),
                _batch_gradients_on_contiguous,
            )
        ],
        probe=_probe_batch_gradients,
        raises=True,
    ),
    Erratum(
        "norm-gradient-loses-features",
        "rocm",
        f"{TORCH}/issues/183861",
        fault="`layer_norm` and `rms_norm` lose half of their weights' gradients on Radeon cards.",
        remedy="Those gradients are summed apart.",
        known=Known(">=2.12,<2.13", chips=("gfx1",)),
        mends=[
            Mend("native_layer_norm_backward", _wants_parameters, _parameters_by_sums),
            Mend("_fused_rms_norm_backward", _wants_parameters, _rms_weight_by_sums),
        ],
        probe=lambda device: [_gradients(device, rows, [True] * 3) for rows in (32, 512)],
    ),
    Erratum(
        "norm-gradient-overruns-scratch",
        "rocm",
        f"{TORCH}/issues/193016",
        fault="The gradient of `layer_norm` over more than 65,536 rows ends the process, if it normalizes "
        "several dimensions or has a bias but no weight.",
        remedy="The parameters' gradients are summed apart.",
        known=Known(">=2.8"),
        mends=[Mend("native_layer_norm_backward", _overruns_scratch, _parameters_by_sums)],
    ),
    Erratum(
        "layer-norm-of-many-rows",
        "rocm",
        f"{TORCH}/issues/184826",
        fault="`layer_norm` leaves the rows after the first 2²³ unwritten, if their width is no multiple of "
        "4.",
        remedy="The rows are taken in pieces.",
        known=Known("<2.14"),
        mends=[Mend("native_layer_norm", _has_too_many_rows, _in_row_pieces)],
    ),
    Erratum(
        "group-norm-of-large-batch",
        "rocm",
        f"{TORCH}/pull/178872",
        fault="`group_norm` gives its weights wrong gradients for a batch of more than 128.",
        remedy="The batch is taken in pieces.",
        known=Known("<2.12", chips=("gfx9",)),
        mends=[
            Mend(
                "native_group_norm_backward",
                lambda *arguments: arguments[5] > _LARGEST_GROUP_BATCH and _wants_parameters(*arguments),
                _group_gradients_in_pieces,
            )
        ],
        probe=_probe_groups,
    ),
    Erratum(
        "batch-norm-does-not-compile",
        "rocm",
        f"{ROCM}/rocm-libraries/issues/2169",
        fault="`batch_norm` in training, and `instance_norm`, raise because MIOpen cannot compile their "
        "kernel.",
        remedy="torch's own kernel runs instead.",
        known=Known(chips=("gfx1151", "gfx1200")),
        mends=[
            Mend(
                "batch_norm",
                lambda *arguments: arguments[5] and arguments[8],
                lambda operator, *arguments: without_miopen(operator, *arguments[:8], False),
                above_autograd=True,
            )
        ],
        probe=_probe_batch_training,
        when=When.FIRST_TRIGGER,
        raises=True,
        can_probe=uses_miopen,
    ),
]
