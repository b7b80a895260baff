"""Registering kernels so that they can be taken back."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from ..patching import Patcher

# The keys of kernels that are written in terms of other operators, and so serve every device.
FORMULAS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


def kernel_library(torch: Any, patch: Patcher, namespace: str = "aten") -> Any:
    library = torch.library.Library(namespace, "IMPL")
    patch.on_undo(library._destroy)
    return library


def override(library: Any, operator: Any, kernel: Any, key: str, **options: Any) -> None:
    """Lays a kernel over whichever is there, which is back once the library is gone."""
    import torch

    # torch refuses a second kernel from Python. Its switch for that is missing on older releases.
    torch.library._impls.discard(f"{operator.name().replace('::', '/')}/{key}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        library.impl(operator, kernel, key, **options)


def stock_kernel(operator: Any, key: str) -> Callable[..., Any] | None:
    """The kernel that is there now, to call after it is overridden. It takes the dispatch keys first.

    An older torch cannot hand one out. There only an operator that is written in terms of others has one.
    """
    import torch

    from .schemas import has_kernel

    if hasattr(torch.library, "get_kernel"):
        return torch.library.get_kernel(operator, key).call_boxed
    found = next((formula for formula in FORMULAS if has_kernel(operator, formula)), None)
    # The formula must not take the place of a device's own kernel, unless that is a plug-in's derivative.
    if found is None or (has_kernel(operator, key) and key != "AutogradPrivateUse1"):
        return None
    formula = getattr(torch._C.DispatchKey, found)
    return lambda _, *arguments, **options: operator._op_dk(formula, *arguments, **options)
