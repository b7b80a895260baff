"""Finds the functions of a model that compute in float64, so that no other function pays for the fix.

It looks at the names in their bytecode, because a list of such models would go stale with each release.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType

from ..backends import Backend
from ..ops.float64 import guard
from ..patching import Patcher
from ._modules import classes_of

_NAMES = frozenset(("float64", "double", "complex128", "cdouble"))


def guard_steps(module: ModuleType, backend: Backend, patch: Patcher, unless: Collection[str] = ()) -> None:
    """Wrap each function of the module that names float64, and none of the names in `unless`."""
    for owner, name, code in list(_functions(module)):
        if _is_step(code, backend) and set(code.co_names).isdisjoint(unless):
            patch.around(owner, name)(guard(backend))


def guard_moves_of_tables(module: ModuleType, backend: Backend, patch: Patcher) -> None:
    """A class may make its tables in float64 when it is built, and move them in another method."""
    methods = list(_functions(module))
    wide = [owner for owner, name, code in methods if name == "__init__" and _is_step(code, backend)]
    for owner, name, code in methods:
        if owner in wide and {"to", "device"} <= set(code.co_names):
            patch.around(owner, name)(guard(backend))


def _functions(module: ModuleType) -> Iterator[tuple[object, str, CodeType]]:
    for owner in (module, *classes_of(module)):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType and function.__module__ == vars(module).get("__name__"):
                yield owner, name, getattr(inspect.unwrap(function), "__code__", function.__code__)


def _is_step(code: CodeType, backend: Backend) -> bool:
    uses_torch = "torch" in code.co_names or "double" in code.co_names
    # A function that names the device has chosen what to do there.
    if _NAMES.isdisjoint(code.co_names) or not uses_torch or backend.device_type in code.co_consts:
        return False
    # Whisper's timestamps: slowing all of decoding for them is worth it only where they would raise.
    return code.co_name != "generate" or not backend.is_known_upstream
