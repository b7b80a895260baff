"""Calls that a Mac refuses, though torch's table of operators gives it a kernel for them."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..faults import kernels
from ..faults.call import Call
from ..native import ops
from ..settings import Settings

_NO_SHADER = "Failed to create function state object for: {}"
_RESIZING = {
    "upsample_bicubic2d": _NO_SHADER.format("upsample_bicubic2d_uchar"),
    "_upsample_bilinear2d_aa": "_upsample_bilineard2d_aa_out_mps only supports floating-point dtypes",
    "_upsample_bicubic2d_aa": "_upsample_bicubic2d_aa_out_mps only supports floating-point dtypes",
}


def install(settings: Settings, missing: set[str]) -> None:
    ops.refuse_metals_types("convolution" not in missing)
    for name in _RESIZING:
        if f"{name}.out" not in missing:
            kernels.lay_over(name, [_refuse_bytes], settings)
    if "scatter_reduce.two_out" not in missing:
        kernels.lay_over("scatter_reduce", [_refuse_long_product], settings)


def _refuse_bytes(call: Call) -> None:
    if call.self.dtype == torch.uint8:
        raise RuntimeError(_RESIZING[call.name])


def _refuse_long_product(call: Call) -> None:
    """Metal cannot multiply 64 bits atomically. The real message is not on record."""
    if call.self.dtype == torch.int64 and call.reduce == "prod":
        raise RuntimeError("scatter_reduce with prod is not supported for int64 on MPS")


def fall_back_for_svd(absence: routing.Absence) -> None:
    """`linalg.svd` runs on the CPU. `svdvals` and the norms call the operator beneath it, and raise."""
    warn_once = functools.cache(
        lambda: warnings.warn(absence.message.format("aten::linalg_svd"), stacklevel=1)
    )

    def svd(matrix: Tensor, full_matrices: bool = True, *, driver: str | None = None, **out: Tensor) -> Any:
        warn_once()
        parts = torch.linalg.svd(matrix.cpu(), full_matrices, driver=driver)
        if not out:
            return tuple(part.to(matrix.device) for part in parts)
        return tuple(
            out[name].resize_(part.shape).copy_(part)
            for name, part in zip(("U", "S", "Vh"), parts, strict=True)
        )

    routing.route_formulas("MPS", {"linalg_svd": svd, "linalg_svd.U": svd})
