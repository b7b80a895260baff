"""Ways round the faults of pytorch_ocl's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...ops import cpu

_aten = torch.ops.aten
_HALVES = {torch.float16, torch.bfloat16}
# The kernel that torch gives every device: it makes the output, and calls the operator's `out=` form.
_CALLS_OUT_FORM = torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """torch skips a one-dimensional empty tensor whatever the others' shape, and a new cache is one."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [tensor.to(dtype) for tensor in tensors if tensor.shape != (0,)]
    if not parts:
        return tensors[0].new_empty(0, dtype=dtype)
    return _aten.cat.default._op_dk(_CALLS_OUT_FORM, parts, dim)


def _arithmetic(name: str, left: Any, right: Any, **options: Any) -> Tensor:
    """The device's keeps an integer tensor's type: halving one raises, and `counts * 0.5` is zero."""
    dtype = torch.result_type(left, right)
    if name == "div" and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype.is_floating_point:
        left, right = (
            part.to(dtype) if isinstance(part, Tensor) and not part.is_floating_point() else part
            for part in (left, right)
        )
    return getattr(_aten, name).Tensor._op_dk(_CALLS_OUT_FORM, left, right, **options)


def _to_copy(tensor: Tensor, **options: Any) -> Tensor:
    """A non-blocking copy to the host needs pinned memory, and casts on the device garble half precision."""
    options["non_blocking"] = False
    dtype = options.get("dtype") or tensor.dtype
    if dtype != tensor.dtype and _HALVES & {dtype, tensor.dtype}:
        options["device"] = options.get("device") or tensor.device
        tensor = tensor.cpu().to(dtype)
    return _aten._to_copy.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensor, **options)


def _nll_loss(name: str, *arguments: Any) -> Any:
    """The device's takes no class weights, and its mean counts the ignored labels."""
    with cpu.noted("nll_loss", "mishandles ignored labels on this device"):
        return _on_cpu(name, *arguments)


def _softmax(name: str, scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if _normalises(name, scores.device):
        return getattr(_aten, name).default._op_dk(_CALLS_OUT_FORM, scores, dim, half_to_float)
    with cpu.noted(name.lstrip("_"), "gives wrong numbers with this driver"):
        return _on_cpu(name, scores, dim, half_to_float)


@functools.cache
def _normalises(name: str, device: torch.device) -> bool:
    """Its two reductions share a buffer with no barrier between them, which only some drivers forgive."""
    operator = getattr(_aten, name).default
    scores = torch.arange(600, dtype=torch.float32, device="cpu").sin().view(2, -1)
    result = operator._op_dk(_CALLS_OUT_FORM, scores.to(device), 1, False)
    return torch.allclose(result.cpu(), operator(scores, 1, False), rtol=1e-4)


def _on_cpu(name: str, *arguments: Any) -> Any:
    device = arguments[0].device
    result = getattr(_aten, name)(*tree_map_only(Tensor, Tensor.cpu, arguments))
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)


KERNELS: dict[str, Callable[..., Any]] = {
    "_to_copy": _to_copy,
    "cat": _cat,
    **{f"{name}.Tensor": functools.partial(_arithmetic, name) for name in ("add", "sub", "mul", "div")},
    **{name: functools.partial(_nll_loss, name) for name in ("nll_loss_forward", "nll_loss_backward")},
    **{name: functools.partial(_softmax, name) for name in ("_softmax", "_log_softmax")},
}
