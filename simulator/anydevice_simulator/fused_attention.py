"""A stand-in for a vendor's attention kernel: it keeps no score matrix in the device's memory."""

from __future__ import annotations

import torch
from torch import Tensor

from . import releases
from .native import ops

aten = torch.ops.aten


class _HostCall:
    """One attention call, on the host."""

    def __init__(
        self, inputs: tuple[Tensor, Tensor, Tensor], bias: Tensor | None, causal: bool, scale: float | None
    ) -> None:
        self.card = inputs[0].device.index
        self.query, self.key, self.value = (ops.on_host(tensor).contiguous() for tensor in inputs)
        self.bias = None if bias is None else ops.on_host(bias)
        self.causal = causal
        self.scale = self.query.shape[-1] ** -0.5 if scale is None else scale

    def suits_cpu_kernel(self, dropout_p: float) -> bool:
        return not dropout_p and self.query.shape[-1] == self.value.shape[-1]

    def weights(self, dropout_p: float, seed: int) -> tuple[Tensor, Tensor]:
        """The attention weights, and what dropout multiplies them by."""
        scores = self.query.float() @ self.key.float().mT * self.scale
        if self.bias is not None:
            scores += self.bias
        if self.causal:
            scores += torch.full(scores.shape[-2:], -torch.inf, device="cpu").triu(1)
        generator = torch.Generator("cpu").manual_seed(seed)
        kept = torch.empty_like(scores).bernoulli_(1 - dropout_p, generator=generator)
        softmax = aten._safe_softmax if releases.MASKED_ROWS_ARE_ZERO() else torch.softmax
        return softmax(scores, -1), kept / (1 - dropout_p) if dropout_p < 1 else kept

    def result(self, tensor: Tensor) -> Tensor:
        """Real kernels lay their results out with length before heads."""
        laid_out = torch.empty_permuted(tensor.shape, (0, 2, 1, 3), dtype=self.query.dtype, device="cpu")
        return ops.on_card(laid_out.copy_(tensor), self.card)


@torch.autocast("cpu", enabled=False)
def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = _HostCall((query, key, value), bias, is_causal, scale)
    seed = ops.draw_seed(call.card) if dropout_p else 0
    if call.suits_cpu_kernel(dropout_p):
        output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            call.query, call.key, call.value, 0.0, is_causal, attn_mask=call.bias, scale=scale
        )
    else:
        weights, dropout = call.weights(dropout_p, seed)
        output, log_sum = (weights * dropout) @ call.value.float(), weights.new_zeros(query.shape[:3])
    state = torch.tensor(seed, device="cpu")
    return call.result(output), ops.on_card(log_sum.contiguous(), call.card), state, torch.zeros_like(state)


@torch.autocast("cpu", enabled=False)
def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    log_sum: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    call = _HostCall((query, key, value), bias, is_causal, scale)
    grad, output, log_sum = map(ops.on_host, (grad, output, log_sum))
    if call.suits_cpu_kernel(dropout_p) and not wanted[3]:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(grad, call.query, call.key, call.value, output, log_sum, 0.0, is_causal),
            attn_mask=call.bias,
            scale=scale,
        )
        return (*map(call.result, grads), None)
    weights, dropout = call.weights(dropout_p, int(seed))
    of_weights = grad.float() @ call.value.float().mT * dropout
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    return (
        call.result(of_scores @ call.key.float() * call.scale),
        call.result(of_scores.mT @ call.query.float() * call.scale),
        call.result((weights * dropout).mT @ grad.float()),
        ops.on_card(of_scores.to(query.dtype), call.card) if wanted[3] else None,
    )
