"""Hands a few inputs of an NF4 layer to the ladder of kernels."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...memory.packed.bands import FEW_ROWS, Band
from ...memory.packed.four_bits import BLOCK, BLOCK_OF_SCALES, FourBits
from ...ops.autocast import autocast_is_on
from ...ops.eager import is_plain
from ...ops.schemas import has_kernel, operator

# Values that a trial expands at a time.
_BUDGET = 2**21


def product(
    inputs: Tensor, codes: Tensor, state: Any, bias: Tensor | None, backend: Backend
) -> Tensor | None:
    """None if the call is left to bitsandbytes."""
    tensors = [inputs] if bias is None else [inputs, bias]
    if not is_plain(backend.device_type, *tensors) or autocast_is_on(inputs.device):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    if (state.quant_type, state.blocksize, len(state.shape), codes.dtype) != ("nf4", BLOCK, 2, torch.uint8):
        return None
    rows, columns = state.shape
    if columns % 2 or inputs.shape[-1:] != (columns,) or inputs.numel() > FEW_ROWS * columns:
        return None
    if (state.nested and state.state2.blocksize != BLOCK_OF_SCALES) or _has_own_kernel(backend):
        return None
    form = FourBits(rows, columns, "nf4", state.nested)
    parts = {role: part.reshape(-1) for role, part in form.parts_of(codes.data, state).items()}
    band = Band(form, parts, _BUDGET, kind=f"Linear4bit {rows} {columns} {state.absmax.dtype}")
    result = band.by_kernel(inputs.reshape(-1, columns), bias, None)
    return None if result is None else result.view(*inputs.shape[:-1], rows)


def _has_own_kernel(backend: Backend) -> bool:
    """It registers one for MPS and ROCm even where the Hub's kernel, or its binary, does not load."""
    if backend.poses_as_cuda:
        binaries = sys.modules["bitsandbytes.cextension"]
        return not isinstance(binaries.lib, binaries.ErrorHandlerMockBNBNativeLibrary)
    own = sys.modules.get(f"bitsandbytes.backends.{backend.device_type}.ops")
    if own is not None and hasattr(own, "_get_kernel"):
        return own._get_kernel() is not None
    key = torch._C._dispatch_key_for_device(backend.device_type)
    return has_kernel(operator("gemm_4bit", "bitsandbytes"), key)
