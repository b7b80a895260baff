"""Tells the script from the libraries, and lets a module show each a different face."""

from __future__ import annotations

from collections.abc import Mapping
from sys import _getframe
from types import ModuleType
from typing import Any

from ..._libraries import DEVICE_AWARE
from ...patching import Patcher

libraries = set(DEVICE_AWARE)

# By a module's `__name__`. Hot paths look here first, because a call would double their cost.
verdicts: dict[object, bool] = {}


def called_by_script() -> bool:
    """Whether the script called the function that asks."""
    module = _getframe(2).f_globals.get("__name__")
    if module not in verdicts:
        verdicts[module] = str(module).partition(".")[0] not in libraries
    return verdicts[module]


def add_library(package: str) -> None:
    libraries.add(package)
    verdicts.clear()


def show(module: ModuleType, stand_ins: Mapping[str, object], patch: Patcher) -> None:
    """The script finds these under the module's names. The module itself and the libraries keep their own.

    The choice is made when the name is looked up, so `from torch.cuda import x` and callbacks work too.
    """
    own_class = type(module)
    faces = {name: _two_faced(vars(module), name, value) for name, value in stand_ins.items()}
    module.__class__ = type(own_class.__name__, (own_class,), faces)
    patch.on_undo(lambda: setattr(module, "__class__", own_class))


def _two_faced(namespace: dict[str, Any], name: str, stand_in: object) -> property:
    own = namespace.get(name, stand_in)
    shown = stand_in
    is_computed = isinstance(stand_in, property)

    def read(module: ModuleType) -> object:
        try:
            is_script = verdicts[_getframe(1).f_globals["__name__"]]
        except KeyError:
            is_script = called_by_script()
        if is_script:
            return shown.__get__(module) if is_computed and shown is stand_in else shown  # type: ignore[attr-defined]
        if name not in namespace:
            raise AttributeError(name)
        return namespace[name]

    def write(module: ModuleType, value: object) -> None:
        # `torch.cuda.is_available = lambda: False` must hold, and so must putting the old value back.
        nonlocal shown
        namespace[name] = own if value is stand_in else value
        if called_by_script():
            shown = stand_in if value is own else value

    return property(read, write)
