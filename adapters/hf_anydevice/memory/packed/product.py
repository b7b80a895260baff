"""The operator `hf_anydevice::packed_product`, through which every product with a packed matrix goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._modes import is_exporting, is_traced, is_transformed
from ...kernels import ladder
from ...ops.autocast import autocast
from ...ops.guard import hide_from_compiler
from .bands import Band
from .formats import Format

# An operator takes no objects, so it is given the name of a layout: each band's format, roles and kind.
_layouts: dict[str, list[tuple[Format, tuple[str, ...], str]]] = {}


def layout_of(bands: Sequence[tuple[Format, dict[str, torch.dtype]]]) -> str:
    """Matrices that are alike get the same name, and so share their trials and their compiled graphs."""
    name = repr(list(bands))
    _layouts[name] = [(form, tuple(types), repr((form, types))) for form, types in bands]
    ladder.chosen.clear()  # a model that is loaded now heeds the switch and the kernels that there are now
    return name


class Operand(NamedTuple):
    """A matrix, or a stack with one for each expert, as the operator takes it."""

    # Those of all its bands, in the layout's order.
    parts: list[Tensor]
    layout: str
    # How many values to expand at a time.
    budget: int

    def bands(self, with_kernels: bool) -> list[Band]:
        bands, first = [], 0
        for form, roles, kind in _layouts[self.layout]:
            parts = dict(zip(roles, self.parts[first:], strict=False))
            bands.append(Band(form, parts, self.budget, kind if with_kernels else None))
            first += len(roles)
        return bands


def linear(
    matrix: Operand, inputs: Tensor, bias: Tensor | None = None, experts: Tensor | None = None
) -> Tensor:
    """With `experts`, each row of the inputs has a matrix and a bias of its own from the stacks.

    `experts` is best on the device if `are_few`, and otherwise sorted and on the host.
    """
    columns = _layouts[matrix.layout][0][0].columns
    *leading, features = inputs.shape
    if features != columns:
        raise RuntimeError(f"this layer takes {columns} features, and its input has {features}")
    flat = autocast(inputs).reshape(-1, columns)
    if bias is not None and bias.dtype != flat.dtype:
        bias = bias.to(flat.dtype)
    result = _apply(matrix, flat, bias, experts, True)
    return result.view(*leading, result.shape[1])


def _apply(
    matrix: Operand, inputs: Tensor, bias: Tensor | None, experts: Tensor | None, is_transposed: bool
) -> Tensor:
    is_recorded = is_traced()
    # A transform has no rule for the operator, and an exported program must load without this package.
    is_leaving = is_recorded and (
        torch.jit.is_tracing() or (torch.compiler.is_compiling() and is_exporting())
    )
    if is_leaving or is_transformed() or forward_ad._current_level >= 0:
        return _multiply(matrix.bands(with_kernels=False), inputs, bias, experts, is_transposed)
    needs_gradient = torch.is_grad_enabled() and (
        inputs.requires_grad or (bias is not None and bias.requires_grad)
    )
    if is_recorded or needs_gradient or type(inputs) is not Tensor:
        return torch.ops.hf_anydevice.packed_product(inputs, bias, experts, is_transposed, *matrix)
    # Decoding is bound by Python, to which the dispatcher would add.
    return _with_kernels(matrix, inputs, bias, experts, is_transposed)


def _operator(
    inputs: Tensor, bias: Tensor | None, experts: Tensor | None, is_transposed: bool, *matrix: Any
) -> Tensor:
    return _with_kernels(Operand(*matrix), inputs, bias, experts, is_transposed)


def _with_kernels(
    matrix: Operand, inputs: Tensor, bias: Tensor | None, experts: Tensor | None, is_transposed: bool
) -> Tensor:
    return _multiply(matrix.bands(with_kernels=True), inputs, bias, experts, is_transposed)


def _multiply(
    bands: list[Band], inputs: Tensor, bias: Tensor | None, experts: Tensor | None, is_transposed: bool
) -> Tensor:
    """`inputs @ matrix.T + bias`, or if not `is_transposed`, `inputs @ matrix`."""
    if len(bands) == 1 and is_transposed:
        return bands[0].product(inputs, bias, experts)
    heights = [band.form.rows for band in bands]
    if is_transposed:
        biases = [None] * len(bands) if bias is None else bias.split(heights, -1)
        each = zip(bands, biases, strict=True)
        return torch.cat([band.product(inputs, its_bias, experts) for band, its_bias in each], 1)
    shares = zip(bands, inputs.split(heights, 1), strict=True)
    first, *others = (band.by_matmul(share, experts, is_transposed=False) for band, share in shares)
    return sum(others, first)


def _shape(
    inputs: Tensor, bias: Any, experts: Any, is_transposed: bool, parts: Any, layout: str, _: int
) -> Tensor:
    forms = [form for form, *_ in _layouts[layout]]
    width = sum(form.rows for form in forms) if is_transposed else forms[0].columns
    return inputs.new_empty(inputs.shape[0], width)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    """The parts are not saved as tensors are, since a hook that offloads those would copy the whole model."""
    _, bias, ctx.experts, ctx.is_transposed, *matrix = inputs
    ctx.matrix, ctx.bias_shape = Operand(*matrix), None if bias is None else bias.shape


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """The matrix is expanded again, so nothing expanded is kept for the backward pass."""
    of_inputs = of_bias = None
    if ctx.needs_input_grad[0]:
        of_inputs = _apply(ctx.matrix, gradient, None, ctx.experts, not ctx.is_transposed)
    if ctx.bias_shape is not None and ctx.needs_input_grad[1]:
        if ctx.experts is None:
            of_bias = gradient.sum(0)
        else:
            of_bias = gradient.new_zeros(ctx.bias_shape).index_put(
                (ctx.experts.to(gradient.device),), gradient, True
            )
    return of_inputs, of_bias, None, None, [None] * len(ctx.matrix.parts), None, None


_NAME = "hf_anydevice::packed_product"
torch.library.define(
    _NAME,
    "(Tensor inputs, Tensor? bias, Tensor? experts, bool is_transposed, Tensor[] parts, str layout,"
    " int budget) -> Tensor",
)
torch.library.impl(_NAME, "default", _operator)
torch.library.register_fake(_NAME, _shape)
torch.library.register_autograd(_NAME, _gradients, setup_context=_remember)
hide_from_compiler(_operator)
hide_from_compiler(_with_kernels)
