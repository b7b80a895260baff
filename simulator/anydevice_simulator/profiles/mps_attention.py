"""Attention on Apple MPS: all math at first, then fused for inference, and at last for training too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _SDPBackend

from .. import fused_attention, native, releases, routing
from ..sdpa import Call
from ..settings import Settings

aten = torch.ops.aten
INFERENCE_HEAD_DIMS = {32, 64, 72, 80, 96, 128, 256}
# Alive at once in the fused backward: the weights, their gradient, and the gradient of the scores.
_MATRICES_IN_BACKWARD = 3


def install(settings: Settings) -> None:
    if releases.MPS_FUSES_INFERENCE():
        native.register({"_scaled_dot_product_attention_math_for_mps": _forward_only}, "MPS")
    if releases.MPS_FUSES_TRAINING():
        kernels: dict[str, Any] = {
            "_fused_sdp_choice": lambda *arguments, **options: _choose(Call(*arguments, **options)).value,
            "_scaled_dot_product_efficient_attention": _forward,
            "_scaled_dot_product_efficient_attention_backward": _backward,
        }
        native.register(kernels, "MPS")
    is_faulty = settings.may_spoil("attention")

    def attend(*arguments: Any, **options: Any) -> Tensor:
        call = Call(*arguments, **options).checked()
        if releases.MPS_FUSES_TRAINING():
            return _by_choice(call)
        return _by_need_of_gradients(call, is_faulty)

    routing.route_formulas("MPS", {"scaled_dot_product_attention": attend})


def _by_need_of_gradients(call: Call, is_faulty: bool) -> Tensor:
    if call.needs_grad or not releases.MPS_FUSES_INFERENCE():
        return call.by_math()
    if call.dropout_p > 0:
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    if _is_tiled(call):
        return call.fused(_call_forward_only)
    # Metal's operator takes the other calls too. Only a fault can tell that from the math kernel.
    if is_faulty and call.is_batch:
        return call.fused(_call_forward_only)
    return call.by_math()


def _is_tiled(call: Call) -> bool:
    return call.is_plain_batch and call.query.shape[-1] in INFERENCE_HEAD_DIMS


def _call_forward_only(*arguments: Any, scale: float | None) -> Any:
    query, key, value, bias, _, _, is_causal = arguments
    return aten._scaled_dot_product_attention_math_for_mps(
        query, key, value, bias if bias is None else bias.detach(), 0.0, is_causal, scale=scale
    )


def _forward_only(
    *arguments: Any, scale: float | None = None, enable_gqa: bool = False
) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)._replace(enable_gqa=enable_gqa)
    # Its general path builds the scores.
    shape = (*call.query.shape[:-1], call.key.shape[-2])
    scores = None if _is_tiled(call) else call.query.new_empty(shape, dtype=torch.float32)
    output = _forward(*call[:4], False, 0.0, call.is_causal, scale=scale)[0]
    del scores
    return output, output.new_empty(()).expand(*output.shape[:3], call.key.shape[2])


def _choose(call: Call) -> _SDPBackend:
    """There is one fused kernel, which either switch turns on."""
    switches = torch.backends.cuda
    query, key, value = call[:3]
    if (
        (switches.mem_efficient_sdp_enabled() or switches.flash_sdp_enabled())
        and not call.dropout_p
        and query.is_floating_point()
        and min(query.dim(), key.dim(), value.dim()) >= 3
        and key.shape[-3] == value.shape[-3]
        and (call.enable_gqa or key.shape[-3] in (1, query.shape[-3]))
    ):
        return _SDPBackend.EFFICIENT_ATTENTION
    if switches.math_sdp_enabled():
        return _SDPBackend.MATH
    raise RuntimeError("No available kernel.  Aborting execution.")


def _by_choice(call: Call) -> Tensor:
    if _choose(call) == _SDPBackend.MATH or not all(tensor.numel() for tensor in call[:3]):
        return call.by_math()
    # Metal's kernel takes any number of batch dimensions, and broadcasts them. Its stand-in takes one.
    batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in call[:3]))

    def with_one_batch(tensor: Tensor) -> Tensor:
        last = (1, 1, 1, *tensor.shape)[-3:]
        return tensor.expand(*batch, *last).reshape(-1, *last)

    query, key, value = map(with_one_batch, call[:3])
    mask = None if call.attn_mask is None else with_one_batch(call.attn_mask)
    output = Call(query, key, value, mask, *call[4:]).fused(aten._scaled_dot_product_efficient_attention)
    return output.view(*batch, *output.shape[1:])


def _forward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    output, *for_backward = fused_attention.forward(*arguments, **options)
    return output.contiguous(), *for_backward


def _backward(grad: Tensor, query: Tensor, key: Tensor, *rest: Any, **options: Any) -> tuple[Any, ...]:
    """Metal has no kernel for it: torch computes it from whole score matrices."""
    shape = (*query.shape[:3], key.shape[2])
    matrices = [query.new_empty(shape, dtype=torch.float32) for _ in range(_MATRICES_IN_BACKWARD)]
    grads = fused_attention.backward(grad, query, key, *rest, **options)
    del matrices
    return tuple(part if part is None else part.contiguous() for part in grads)
