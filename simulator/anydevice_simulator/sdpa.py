"""`scaled_dot_product_attention` as a card runs it: fused where the profile's rules allow, else math."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _SDPBackend

from . import fused_attention, native, routing

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)


class Call(NamedTuple):
    """The operator's arguments."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self[:3])

    @property
    def is_plain_batch(self) -> bool:
        """What every fused kernel asks for."""
        return self.is_batch and all(tensor.stride(-1) == 1 for tensor in self[:3])

    @property
    def is_batch(self) -> bool:
        """Four dimensions, none empty, none broadcast."""
        query, key, value = self[:3]
        return (
            all(tensor.dim() == 4 and tensor.numel() for tensor in (query, key, value))
            and key.shape[:3] == value.shape[:3]
            and query.shape[0] == key.shape[0]
            and (self.has_equal_heads or (self.enable_gqa and query.shape[1] % key.shape[1] == 0))
        )

    @property
    def has_equal_heads(self) -> bool:
        return self.query.shape[1] == self.key.shape[1]

    @property
    def suits_flash(self) -> bool:
        return (
            self.attn_mask is None
            and self.query.dtype in HALF
            and self.query.shape[3] == self.value.shape[3] <= 256
            and (not self.is_causal or self.query.shape[2] == self.key.shape[2])
        )

    def checked(self) -> Call:
        query, key, value, mask = self[:4]
        if key.dtype != query.dtype or value.dtype != query.dtype:
            raise RuntimeError(
                f"Expected query, key, and value to have the same dtype, but got query.dtype: {query.dtype} "
                f"key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
            )
        if any(tensor is not None and tensor.device != query.device for tensor in (key, value, mask)):
            raise RuntimeError("Expected query, key, value and attn_mask to be on the same device.")
        if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError("Expected attn_mask dtype to be bool or float or to match query dtype.")
        return self

    def _bias(self) -> Tensor | None:
        mask = self.attn_mask
        if mask is None or mask.dtype != torch.bool:
            return mask
        return torch.where(mask, self.query.new_zeros(()), -torch.inf)

    def by_math(self) -> Tensor:
        grouping = {"enable_gqa": True} if self.enable_gqa else {}  # torch 2.4 has no such argument
        return aten._scaled_dot_product_attention_math(
            *self[:3], self._bias(), self.dropout_p, self.is_causal, scale=self.scale, **grouping
        )[0]

    def fused(self, kernel: Callable[..., Any]) -> Tensor:
        query, key, value = self[:3]
        if not self.has_equal_heads:
            key, value = (
                tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value)
            )
        bias = self._bias()
        if bias is not None:
            bias = bias.expand(*query.shape[:3], key.shape[2])
        return kernel(query, key, value, bias, True, self.dropout_p, self.is_causal, scale=self.scale)[0]


def install(key: str, flash: Callable[[Call], bool], efficient: Callable[[Call], bool]) -> None:
    """`flash` and `efficient` say which calls each of the card's two fused kernels accepts."""
    switches = torch.backends.cuda

    def choose(call: Call) -> _SDPBackend:
        if call.is_plain_batch and switches.flash_sdp_enabled() and flash(call):
            return _SDPBackend.FLASH_ATTENTION
        if call.is_plain_batch and switches.mem_efficient_sdp_enabled() and efficient(call):
            return _SDPBackend.EFFICIENT_ATTENTION
        if switches.math_sdp_enabled():
            return _SDPBackend.MATH
        raise RuntimeError("No available kernel. Aborting execution.")

    def attend(*arguments: Any, **options: Any) -> Tensor:
        call = Call(*arguments, **options).checked()
        if choose(call) == _SDPBackend.MATH:
            return call.by_math()
        return call.fused(aten._scaled_dot_product_efficient_attention)

    kernels: dict[str, Callable[..., Any]] = {
        "_fused_sdp_choice": lambda *arguments, **options: choose(Call(*arguments, **options)).value,
        "_scaled_dot_product_efficient_attention": fused_attention.forward,
        "_scaled_dot_product_efficient_attention_backward": fused_attention.backward,
    }
    native.register(kernels, key)
    routing.route_formulas(key, {"scaled_dot_product_attention": attend})
