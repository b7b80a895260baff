"""Kernels that refuse some types. The device is always asked first, so a call that it takes stays its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._messages import warn_once
from ...backends import Backend
from ...ops import cpu, schemas
from ...ops.kernels import override, stock_kernel

_HALF = (torch.float16, torch.bfloat16)
_Given = dict[str, Any]


def _is_refused_convolution(given: _Given) -> bool:
    images = given["input"]
    if images.dtype in _HALF:
        is_unmixed = all(tensor.dtype == images.dtype for tensor in schemas.tensors_in(given))
        return given["transposed"] and images.dim() == 5 and is_unmixed
    return images.dtype == torch.int64  # the only integers that the CPU convolves


def _is_picture(given: _Given) -> bool:
    return given["self"].dtype == torch.uint8


def _is_long(given: _Given) -> bool:
    return given["self"].dtype == torch.int64


# `linear` refuses integers too, as CUDA's does. It is left out, since a wrapper there would slow every model.
_MAY_BE_REFUSED: dict[str, Callable[[_Given], bool]] = {
    "convolution": _is_refused_convolution,
    **dict.fromkeys(("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), _is_picture),
    **dict.fromkeys(("scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"), _is_long),
}


def install(backend: Backend, library: Any) -> None:
    key = torch._C._dispatch_key_for_device(backend.device_type)
    for name in _MAY_BE_REFUSED:
        operator = schemas.operator(name)
        if stock := stock_kernel(operator, key):
            override(library, operator, functools.partial(_run, name, stock, backend), key, with_keyset=True)


def _run(
    name: str, stock: Callable[..., Any], backend: Backend, keys: Any, /, *arguments: Any, **options: Any
) -> Any:
    """After a refusal, half precision is computed in float32 on the device, and integers on the CPU."""
    try:
        return stock(keys, *arguments, **options)
    except RuntimeError:
        operator = schemas.operator(name)
        given = schemas.by_name(operator, arguments, options)
        is_on_device = all(backend.owns(tensor.device) for tensor in schemas.tensors_in(given))
        if not (is_on_device and _MAY_BE_REFUSED[name](given)):
            raise
    dtype, label = arguments[0].dtype, name.partition(".")[0]
    why = f"has no {backend.name} kernel for this call in {str(dtype).removeprefix('torch.')}"
    if dtype in _HALF:
        result = stock(keys, *tree_map_only(Tensor, Tensor.float, arguments), **options).to(dtype)
        warn_once(f"{label} {why}, so it runs in float32.")
        return result
    with cpu.noted(label, why):
        return cpu.call_on_cpu(operator, backend, arguments, options)
