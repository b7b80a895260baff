"""The two passes joined to autograd and to torch.compile."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._modes import is_traced, is_transformed, without_autograd
from .. import _dropout
from .._problem import Band, Options, Result
from . import derivatives
from .backward import allocate_gradients, backward
from .forward import allocate_outputs, forward, log_sum_exp, signed_weights
from .padding import padded
from .slab import Inputs

_TENSOR_COUNT = Inputs._fields.index("offset")
_INPUTS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? mask, Tensor? query_codes, "
    "Tensor? key_codes, SymInt offset, SymInt left, SymInt right, float scale, float softcap, float dropout_p"
)


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, band: Band, mask: Tensor | None, options: Options
) -> Result:
    query_codes = key_codes = None
    if options.dropout_p > 0:
        query_codes, key_codes = _dropout.draw_codes(q, k.shape[1], options.dropout_p)
    inputs = Inputs(
        q, k, v, options.sinks, options.slopes, mask, query_codes, key_codes, band.offset, band.left,
        band.right, options.scale, options.softcap, options.dropout_p,
    )  # fmt: skip
    # The two passes can neither be transformed nor follow a mask's tangent.
    if not (is_traced() or options.wants_lse) and (is_transformed() or _is_dual(mask)):
        return Result(derivatives.written_out(inputs))
    if is_traced():
        out, shift, total = torch.ops.hf_anydevice.tiled_forward(*inputs)
    else:
        out, shift, total = _TiledAttention.apply(*padded(inputs))
        if out.shape[:2] != q.shape[:2]:
            out, shift, total = (part[: len(q), : q.shape[1]].contiguous() for part in (out, shift, total))
    if not options.wants_lse:
        return Result(out)
    with torch.no_grad():
        weights = None
        if options.wants_weights:
            weights = torch.ops.hf_anydevice.tiled_weights(shift, total, *inputs)
        return Result(out, log_sum_exp(shift, total), weights)


def _is_dual(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_COUNT])
    ctx.numbers = inputs[_TENSOR_COUNT:]
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, grad_out: Tensor, run: Any) -> tuple[Tensor | None, ...]:
    *grad_qkv, grad_sinks = run(grad_out, *ctx.saved_tensors, *ctx.numbers)
    gradients = (*grad_qkv, grad_sinks if ctx.needs_input_grad[3] else None)
    return (*gradients, *[None] * (len(Inputs._fields) - len(gradients)))


def _forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return forward(Inputs(*inputs))


def _backward(
    grad_out: Tensor, out: Tensor, shift: Tensor, total: Tensor, *inputs: Any
) -> tuple[Tensor, ...]:
    return backward(Inputs(*inputs), grad_out, out, shift, total)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        ctx.save_for_forward(*output, *inputs[:_TENSOR_COUNT])
        return output

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad_out, _backward if derivatives.is_last(grad_out) else _differentiable)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, None, None]:
        out, _, _, *tensors = ctx.saved_tensors
        return derivatives.tangent(Inputs(*tensors, *ctx.numbers), out, tangents), None, None


def _differentiable(grad_out: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    return derivatives.gradients(Inputs(*saved[3:]), grad_out)


def _define_operator(name: str, schema: str, kernel: Any, shapes: Any) -> None:
    qualified = f"hf_anydevice::{name}"
    torch.library.define(qualified, schema)
    torch.library.impl(qualified, "default", kernel)
    torch.library.register_fake(qualified, shapes)


# The compiler sees each pass as one operator. Traced, the loops would unroll into a graph that grows
# with the square of the length.
_define_operator(
    "tiled_forward",
    f"({_INPUTS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _forward,
    lambda *inputs: allocate_outputs(Inputs(*inputs)),
)
_define_operator(
    "tiled_backward",
    f"(Tensor grad_out, Tensor out, Tensor shift, Tensor total, {_INPUTS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda grad_out, out, shift, total, *inputs: allocate_gradients(Inputs(*inputs), shift),
)
_define_operator(
    "tiled_weights",
    f"(Tensor shift, Tensor total, {_INPUTS_SCHEMA}) -> Tensor",
    lambda shift, total, *inputs: signed_weights(Inputs(*inputs), shift, total),
    lambda shift, total, q, k, *_: q.new_empty((*q.shape[:3], k.shape[1])).transpose(1, 2),
)
without_autograd("tiled_backward", "tiled_weights")
torch.library.register_autograd(
    "hf_anydevice::tiled_forward",
    lambda ctx, grad_out, *_: _gradients(ctx, grad_out, torch.ops.hf_anydevice.tiled_backward),
    setup_context=_save,
)
