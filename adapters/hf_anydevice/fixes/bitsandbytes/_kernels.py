"""Kernels in plain torch. They are registered for no device in particular, so a vendor's own always wins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...ops.kernels import kernel_library, override
from ...ops.schemas import by_name, has_kernel, operator
from ...patching import Original, Patcher
from ._uncompiled import PIECE

_PORTABLE = "CompositeExplicitAutograd"
_STATE_BLOCK = 256


def add_missing(bitsandbytes: Any, patch: Patcher) -> None:
    update = (
        bitsandbytes.backends.cpu.ops._optimizer_update_8bit_blockwise_cpu
    )  # plain torch, but for its name
    kernels: dict[str, Callable[..., Any]] = {
        "optimizer_update_8bit_blockwise": functools.partial(_update_in_pieces, update),
        "int8_double_quant": _quantize_rows_and_columns,
    }
    for name in ("dequantize_4bit", "dequantize_blockwise", "gemv_4bit"):
        kernels[f"{name}.out"] = functools.partial(_into_out, name)
    library = kernel_library(torch, patch, "bitsandbytes")
    for name, kernel in kernels.items():
        if not has_kernel(_operator(name), _PORTABLE):
            library.impl(name, kernel, _PORTABLE)


def search_without_bucketize(bitsandbytes: Any, backend: Backend, patch: Patcher) -> None:
    """Where `bucketize` has no kernel, each step would take the optimizer's state to the CPU and back."""

    @patch.around(bitsandbytes.backends.cpu.ops, "_quant_blockwise_fp32_direct")
    def quantize(
        original: Original, values: Tensor, code: Tensor, scales: Tensor, out: Tensor, block: int
    ) -> None:
        if not (backend.owns(values.device) and _needs_search(values.device.type)):
            return original(values, code, scales, out, block)
        blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block)).view(-1, block)
        scales.copy_(blocks.abs().amax(1))
        scaled = (blocks * scales.clamp(min=1e-38).reciprocal()[:, None]).flatten()[: values.numel()]
        out.copy_(_nearest(scaled, code).view(out.shape))


def _needs_search(device_type: str) -> bool:
    key = torch._C._dispatch_key_for_device(device_type)
    kernels = (operator("bucketize.Tensor"), _operator("quantize_blockwise"))
    return not any(has_kernel(kernel, key) for kernel in kernels)


def _nearest(values: Tensor, code: Tensor) -> Tensor:
    """The place of the nearest of the 256 sorted codes, found bit by bit."""
    midpoints = (code[:-1] + code[1:]) / 2
    places = torch.zeros_like(values, dtype=torch.int32)
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        places = torch.where(midpoints[step - 1 :].index_select(0, places) < values, places + step, places)
    return places


def prefer_portable(key: str, on_use: Callable[[], None], patch: Patcher) -> None:
    """Over each kernel for this dispatch key."""

    def portable(operator: Any, *arguments: Any, **options: Any) -> Any:
        on_use()
        return operator._op_dk(getattr(torch._C.DispatchKey, _PORTABLE), *arguments, **options)

    library = kernel_library(torch, patch, "bitsandbytes")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, name = name.partition("::")
        if namespace == "bitsandbytes" and has_kernel(found := _operator(name), _PORTABLE):
            override(library, found, functools.partial(portable, found), key)


def _operator(name: str) -> Any:
    return operator(name, "bitsandbytes")


def _update_in_pieces(update: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Blocks are independent. Whole, the float32 copies would outweigh what 8 bits save on a large matrix."""
    given = by_name(_operator("optimizer_update_8bit_blockwise"), arguments, options)
    size = given["p"].numel()
    # AdEMAMix keeps two moments in its first state.
    by_element = {"g": -1, "p": -1, "state1": (*given["absmax1"].shape[:-1], -1), "state2": -1}
    for start in range(0, size, PIECE):
        piece = dict(given)
        for name, shape in by_element.items():
            if given[name] is not None:
                piece[name] = given[name].view(shape)[..., start : start + PIECE]
        for name in ("absmax1", "absmax2"):
            if given[name] is not None:
                piece[name] = given[name][..., start // _STATE_BLOCK : (start + PIECE) // _STATE_BLOCK]
        update(**piece)


def _quantize_rows_and_columns(values: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_row, row_scales, outliers = _operator("int8_vectorwise_quant")(values, threshold)
    kept = values.masked_fill(values.abs() >= threshold, 0) if threshold > 0 else values
    column_scales = kept.abs().flatten(0, -2).amax(0).float()
    by_column = (kept.float() * 127 / column_scales.clamp(min=1e-30)).round().to(torch.int8)
    return by_row, by_column, row_scales, column_scales, outliers


def _into_out(name: str, *arguments: Any, **options: Any) -> None:
    given = by_name(_operator(f"{name}.out"), arguments, options)
    out = given.pop("out")
    out.copy_(_operator(name)(*given.values()).view_as(out))
