"""RMS norms as one kernel, and a short backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..._modes import unobserved
from ...patching import Original
from ._eager import is_plain

Normalize = Callable[[Tensor, Tensor | None], Tensor]
# With no other names, a method has no setting and no branch that a trial could miss.
_WORDS = frozenset(
    [
        "dtype",
        "eps",
        "float",
        "float32",
        "mean",
        "pow",
        "rsqrt",
        "to",
        "torch",
        "type_as",
        "variance_epsilon",
        "weight",
    ]
)


def _scaled_after_rounding(normalize: Normalize, x: Tensor, weight: Tensor) -> Tensor:
    return normalize(x, weight) if x.dtype == weight.dtype == torch.float32 else weight * normalize(x, None)


def _scaled_before_rounding(normalize: Normalize, x: Tensor, weight: Tensor) -> Tensor:
    return normalize(x.float(), weight.float()).to(x.dtype)


def _unscaled(normalize: Normalize, x: Tensor, weight: None) -> Tensor | None:
    return normalize(x, None) if x.dtype == torch.float32 else None


def wrapper_for(method: Any, device_type: str) -> Original | None:
    """For a method that is seen, bit for bit, to be one of the three usual ways of writing the norm."""
    code = method.__code__
    if code.co_argcount != 2 or "rsqrt" not in code.co_names or not _WORDS.issuperset(code.co_names):
        return None
    epsilon = "eps" if "eps" in code.co_names else "variance_epsilon"
    has_weight = "weight" in code.co_names

    def norm(original: Original, layer: Any, x: Any) -> Tensor:
        weight, eps = layer.weight if has_weight else None, getattr(layer, epsilon)
        fits = is_plain(device_type, x, *[weight] * has_weight) and type(eps) is float
        if fits and (weight is None or weight.shape == x.shape[-1:]) and (form := _form(method, epsilon)):
            out = form(lambda x, weight: _normalized(x, weight, eps), x, weight)
            if out is not None:
                return out
        return original(layer, x)

    return norm


@functools.cache
def _form(method: Any, epsilon: str) -> Any:
    def written_out(x: Tensor, weight: Tensor | None) -> Tensor:
        out = (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 0.25)).to(x.dtype)
        return out if weight is None else out * weight

    has_weight = "weight" in method.__code__.co_names
    forms: Any = (_scaled_after_rounding, _scaled_before_rounding) if has_weight else (_unscaled,)
    with unobserved(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        numbers = torch.arange(80, dtype=torch.float32, device="cpu").sin().view(5, 16)
        dtypes = (torch.float32, torch.bfloat16) if has_weight else (torch.float32,)
        for x, weight in ((numbers[1:].to(one), numbers[0].to(other)) for one in dtypes for other in dtypes):
            expected = method(SimpleNamespace(weight=weight, **{epsilon: 0.25}), x)
            outputs = ((form, form(written_out, x, weight)) for form in forms)
            forms = [
                form for form, out in outputs if out.dtype == expected.dtype and torch.equal(out, expected)
            ]
    return forms[0] if forms else None


def _normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    needs_grad = torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    )
    return _RmsNorm.apply(x, weight, eps) if needs_grad else _by_kernel(x, weight, eps)


def _by_kernel(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    # torch takes the kernel only with a weight. Autocast would turn the result into float32.
    weight = _ones(x.shape[-1], x.dtype, x.device) if weight is None else weight
    if not torch.is_autocast_enabled(x.device.type):
        return torch.rms_norm(x, weight.shape, weight, eps)
    with torch.autocast(x.device.type, enabled=False):
        return torch.rms_norm(x, weight.shape, weight, eps)


@functools.cache
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        return torch.ones(size, dtype=dtype, device=device)


class _RmsNorm(torch.autograd.Function):
    """The kernel has no backward pass. This one is in plain operators, and so has derivatives of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _by_kernel(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        wide, grad = x.float(), grad.float()
        scale = (wide * wide).mean(-1, keepdim=True).add_(ctx.eps).rsqrt_()
        unit = wide * scale
        grad_weight = (grad * unit).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        if not ctx.needs_input_grad[0]:
            return None, grad_weight, None
        grad = grad if weight is None else grad * weight
        # Only operators that `is_grads_batched` has rules for may touch the gradient.
        along = (grad * unit).sum(-1, keepdim=True)
        return grad.sub(unit * along, alpha=1 / x.shape[-1]) * scale, grad_weight, None
