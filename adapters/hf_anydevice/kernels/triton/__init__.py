"""Our kernels in Triton, for ROCm and any other device that has it. Importing this needs Triton."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from ..encoding import Encoding, Parts
from . import _skeleton
from ._layout import ceiling, codes_in_matrix, serves
from ._plan import Plan, Tiling, expand_tiling, plan, product_tiling

__all__ = ["expand", "product", "serves"]

# fmt: off
_NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on


def product(
    inputs: Tensor,
    encoding: Encoding,
    parts: Parts,
    bias: Tensor | None,
    experts: Tensor | None,
    tiling: Tiling | None = None,
) -> Tensor:
    """An input whose expert is not in the stack gets zeros. `tiling` is for the benchmark's sweep."""
    codes, count = parts["codes"], inputs.shape[0]
    stacked = codes.numel() // codes_in_matrix(encoding, codes.element_size())
    if inputs.shape[1:] != (encoding.columns,) or not inputs.is_contiguous():
        raise ValueError(f"the inputs must be contiguous rows of {encoding.columns} values")
    if bias is not None:
        if bias.numel() != stacked * encoding.rows:
            raise ValueError(f"the bias must hold {stacked * encoding.rows} values, one for each row")
        bias = bias.contiguous()
    if experts is not None:
        if experts.shape != (count,):
            raise ValueError(f"the experts must be {count} numbers, one for each input")
        experts = experts.contiguous()

    constants, pointers = _matrix(encoding, parts)
    tiling = tiling or product_tiling(constants, _warp_size())
    results = inputs.new_empty(count, encoding.rows)
    arguments = inputs, bias, experts, count, stacked, *pointers, *constants
    _launch(_skeleton.product, (count * ceiling(encoding.rows, tiling.rows),), tiling, results, *arguments)
    return results


def expand(encoding: Encoding, parts: Parts, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    numbers, (start, stop, step) = (
        (None, rows.indices(encoding.rows))
        if isinstance(rows, slice)
        else (rows.contiguous(), (0, rows.numel(), 1))
    )
    if step != 1:
        raise ValueError("the rows of a slice must be neighbours")
    constants, pointers = _matrix(encoding, parts)
    tiling = expand_tiling(constants, numbers is not None)
    results = parts["codes"].new_empty(max(stop - start, 0), encoding.columns, dtype=dtype)
    grid = (
        ceiling(stop, tiling.rows) - start // tiling.rows,
        ceiling(encoding.columns, tiling.runs * constants.run),
    )
    _launch(_skeleton.expand, grid, tiling, results, numbers, start, stop, *pointers, *constants)
    return results


def _matrix(encoding: Encoding, parts: Parts) -> tuple[Plan, tuple[Tensor | None, ...]]:
    codes, get = parts["codes"], parts.get
    # The ladder asked `serves` about one matrix of this kind, and another may start elsewhere in its storage.
    if codes.storage_offset() % 4 and not serves(encoding, parts):
        raise ValueError("the codes do not start at a whole word")
    groups = None if encoding.has_ordered_groups else get("groups")
    levels = _nf4_levels(codes.device) if encoding.family == "nf4" else None
    of_nf4 = levels, get("scale_scales"), get("scale_table"), get("scale_offset")
    pointers = codes, get("scales"), get("zeros"), get("offsets"), groups, *of_nf4
    return plan(encoding, groups is not None), pointers


@functools.cache
def _nf4_levels(device: torch.device) -> Tensor:
    return torch.tensor(_NF4_LEVELS, dtype=torch.float32, device=device)


def _launch(kernel: Any, grid: tuple[int, ...], tiling: Tiling, results: Tensor, *arguments: Any) -> None:
    if not results.numel():
        return
    device = results.device
    if device.index is not None and device.index != getattr(torch, device.type).current_device():
        # Triton launches on the current device, wherever the tensors are.
        with getattr(torch, device.type).device(device.index):
            return _launch(kernel, grid, tiling, results, *arguments)
    warps = max(1, tiling.runs * tiling.across // _warp_size())
    kernel[grid](results, *arguments, *tiling, num_warps=warps, num_stages=1, enable_fp_fusion=True)


@functools.cache
def _warp_size() -> int:
    """Of the first device that asks. On a device of the other width the tiling is still right."""
    is_interpreted = not isinstance(_skeleton.product, triton.JITFunction)
    return 32 if is_interpreted else triton.runtime.driver.active.get_current_target().warp_size
