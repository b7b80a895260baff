"""Give every operator its way of running on the simulated device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import native, operator_table

# native_dropout takes no generator. Run on the device's own tensors, it draws from the device's.
_UNMIRRORED = {
    *("view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold", "resize_"),
    *("is_set_to", "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    "native_dropout",
}
# These would pick a vendor's library by device type before any kernel is reached.
_CONVOLUTIONS = {"convolution", "_convolution", "convolution_backward"}
_WRITTEN_IN_CPP = {"empty.memory_format", "empty_strided", "set_"}


class Absence(NamedTuple):
    """What a missing operator says, and whether it then raises or runs on the CPU."""

    message: str
    fatal: bool


def route(key: str, own_kernels: Mapping[str, Callable[..., Any]], missing: Mapping[str, Absence]) -> None:
    delegating = operator_table.delegating_to(set(missing))
    present = (native.with_kernel_for("CPU") | _CONVOLUTIONS) - _WRITTEN_IN_CPP
    present -= {*missing, *delegating, *own_kernels}
    native.ops.route_unmirrored([f"aten::{name}" for name in present & _UNMIRRORED])
    native.ops.route_to_host([f"aten::{name}" for name in present - _UNMIRRORED], "", False)
    for name in missing.keys() - delegating:
        native.ops.route_to_host([f"aten::{name}"], *missing[name])
    native.register({name: kernel for name, kernel in own_kernels.items() if name not in missing}, key)


def route_formulas(key: str, formulas: dict[str, Callable[..., Any]]) -> None:
    """Operators written in terms of others, so that autograd differentiates the formula."""
    native.register(formulas, key, f"Autograd{key}")
