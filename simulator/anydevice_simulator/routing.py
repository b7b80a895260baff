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
CONVOLUTIONS = {"convolution", "_convolution", "convolution_backward"}
# Their formula asks whether the device has a kernel. A build without MPS asserts at the question, and a
# build with CUDA then calls the real driver.
_ASKING_BY_DEVICE = {"ldexp.Tensor", "ldexp.out", "ldexp_"}
_WRITTEN_IN_CPP = {"empty.memory_format", "empty_strided", "set_"}


class Absence(NamedTuple):
    """What a missing operator says, with `{}` for its name, and whether it then raises or runs on the CPU."""

    message: str
    fatal: bool


def route(
    key: str, present: set[str], own_kernels: Mapping[str, Callable[..., Any]], absence: Absence | None
) -> None:
    """The `present` operators run the CPU's kernel. torch's formulas, or else `absence`, serve the others."""
    native.ops.route_unmirrored([f"aten::{name}" for name in _UNMIRRORED])
    if key in ("MPS", "CUDA"):
        present = present | (_ASKING_BY_DEVICE & native.with_kernel_for("CompositeExplicitAutograd"))
    hosted = present - _UNMIRRORED - _WRITTEN_IN_CPP - set(own_kernels)
    native.ops.route_to_host([f"aten::{name}" for name in hosted], "", False)
    native.register(dict(own_kernels), key)
    if absence:
        native.ops.route_the_rest(*absence)


def route_all_but(
    key: str, missing: set[str], own_kernels: Mapping[str, Callable[..., Any]], absence: Absence | None
) -> None:
    present = (native.with_kernel_for("CPU") | CONVOLUTIONS) - missing - operator_table.delegating_to(missing)
    route(
        key, present, {name: kernel for name, kernel in own_kernels.items() if name not in missing}, absence
    )
    if absence:
        # Without a kernel of their own that fails, torch's formula would serve these.
        route_as_absent(operator_table.with_formulas_only(missing), absence)


def route_as_absent(names: set[str], absence: Absence) -> None:
    native.ops.route_to_host([f"aten::{name}" for name in names], *absence)


def route_formulas(key: str, formulas: dict[str, Callable[..., Any]]) -> None:
    """Operators written in terms of others, so that autograd differentiates the formula."""
    native.register(formulas, key, f"Autograd{key}")
