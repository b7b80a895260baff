"""Linear layers, for which Apple's GPUs have a kernel apart from the matrix product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.layouts import fresh
from ..row import Erratum, Known, Mend
from ._common import HALVES, TORCH, numbers
from .products import layer_by_products

_LONGEST_BATCH = 2**16


def _flattened(operator: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None and bias.dim() > 1:
        return _flattened(operator, inputs, weight).add_(bias)
    return operator(inputs.flatten(0, -2), weight, bias).view(*inputs.shape[:-1], *weight.shape[:-1])


def _backward_flattened(
    operator: Any, inputs: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]
) -> Any:
    of_inputs, *others = operator(inputs.flatten(0, -2), grad.flatten(0, -2), weight, wanted)
    return None if of_inputs is None else of_inputs.view(inputs.shape), *others


def _is_batched_half(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return bias is None and inputs.dim() > 2 and inputs.dtype in HALVES


def _probe_half(device: torch.device) -> Tensor:
    shapes = (1, 3, 28, 315), (315, 315)
    return functional.linear(*(numbers(device, *shape, dtype=torch.float16) for shape in shapes))


def _probe_half_backward(device: torch.device) -> Tensor:
    grad, weight = (numbers(device, *shape, dtype=torch.float16) for shape in ((1, 3, 28, 315), (315, 315)))
    if grad.is_cpu:  # which has no such kernel
        return grad @ weight
    return torch.ops.aten.linear_backward(grad, grad, weight, [True, False, False])[0]


def _may_drop_bias(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """The first report has single rows. pytorch/pytorch#192934 shows it for other batches too."""
    return bias is not None and (inputs.dim() > 2 or inputs.shape[-2:-1] == (1,))


def _has_long_batch(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return bias is not None and inputs.dim() > 2 and inputs.shape[-3] > _LONGEST_BATCH


def _has_overflowing_strides(inputs: Tensor, *_: Any) -> bool:
    """A side of length 1 keeps its stride through `contiguous()`, so torch hands it to the kernel."""
    if inputs.dim() < 3 or inputs.shape[-2] != 1:
        return False
    outer, inner = inputs.stride()[-3:-1]
    return inner > outer and inner * outer >= 2**31


def _on_fresh_inputs(operator: Any, inputs: Tensor, *rest: Any) -> Tensor:
    return operator(fresh(inputs), *rest)


def _layer(device: torch.device, *shape: int, width: int) -> Tensor:
    return functional.linear(
        numbers(device, *shape), numbers(device, width, shape[-1]), numbers(device, width)
    )


ERRATA = [
    Erratum(
        "linear-of-long-transposed-input",
        "mps",
        f"{TORCH}/issues/113586",
        fault="A linear layer ends the process on a long input of shape (L, 1, D) that was made by "
        "transposing.",
        remedy="The input is copied first.",
        known=Known("<2.14"),  # from there on torch flattens the input itself
        mends=[Mend("linear", _has_overflowing_strides, _on_fresh_inputs)],
    ),
    Erratum(
        "linear-of-expanded-input",
        "mps",
        f"{TORCH}/issues/167154",
        fault="A linear layer ends the process on an expanded input.",
        remedy="The input is copied first.",
        known=Known(">=2.8,<2.9"),
        mends=[Mend("linear", lambda inputs, *_: 0 in inputs.stride(), _on_fresh_inputs)],
    ),
    Erratum(
        "strided-linear-weight",
        "mps",
        f"{TORCH}/issues/162730",
        fault="A linear layer misreads a weight that is not contiguous.",
        remedy="A matrix product is taken instead.",
        known=Known(">=2.8,<2.9"),
        mends=[
            Mend(
                "linear",
                lambda _, weight, *__: weight.dim() == 2 and not weight.is_contiguous(),
                layer_by_products,
            )
        ],
        probe=lambda device: functional.linear(numbers(device, 2, 3, 8), numbers(device, 8, 6).T),
    ),
    Erratum(
        "linear-drops-bias",
        "mps",
        f"{TORCH}/issues/188438",
        fault="A linear layer drops its bias for some batches, such as the single rows of decoding.",
        remedy="The bias is added afterwards.",
        known=Known("<2.14", ">=26,<27", ("M1",)),
        mends=[
            Mend(
                "linear",
                _may_drop_bias,
                lambda operator, inputs, weight, bias: operator(inputs, weight).add_(bias),
            )
        ],
        probe=lambda device: _layer(device, 80, 1, 2, width=192),
    ),
    Erratum(
        "linear-batch-wraps",
        "mps",
        f"{TORCH}/issues/189495",
        fault="A linear layer with a bias mixes up the samples of a batch of more than 65,536.",
        remedy="The input is flattened to a matrix.",
        known=Known("<2.14"),
        mends=[Mend("linear", _has_long_batch, _flattened, _LONGEST_BATCH)],
        probe=lambda device: _layer(device, _LONGEST_BATCH + 1, 2, 32, width=32)[::_LONGEST_BATCH],
    ),
    Erratum(
        "half-linear-varies",
        "mps",
        f"{TORCH}/issues/180776",
        fault="A half-precision linear layer without bias gives other results from call to call, for some "
        "shapes of three or more dimensions.",
        remedy="The input is flattened to a matrix.",
        known=Known("<2.13", chips=("M5",)),
        mends=[Mend("linear", _is_batched_half, _flattened)],
        probe=_probe_half,
        trusts_reports=True,
    ),
    Erratum(
        "half-linear-gradient-varies",
        "mps",
        f"{TORCH}/issues/181936",
        fault="The gradient of a half-precision linear layer's input differs from call to call, for some "
        "shapes.",
        remedy="The gradient is flattened to a matrix.",
        known=Known("<2.13", chips=("M5",)),
        mends=[
            Mend(
                "linear_backward",
                lambda inputs, _, weight, __: weight.dim() == 2 and _is_batched_half(inputs, weight),
                _backward_flattened,
            )
        ],
        probe=_probe_half_backward,
        trusts_reports=True,
    ),
]
