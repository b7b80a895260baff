"""Tells the script from the libraries, so that each can get its own answer to a question about CUDA.

Nothing but the caller's frame says who is asking. This is the only file of the redirect that reads frames.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from sys import _getframe
from types import ModuleType
from typing import Any

from ..._libraries import DEVICE_AWARE
from ...patching import Patcher

_libraries = set(DEVICE_AWARE)
# By a module's `__name__`. The properties below look here first, because a call would double their cost.
_is_script: dict[object, bool] = {}


def called_by_script() -> bool:
    """Whether the script called the function that asks."""
    module = _getframe(2).f_globals.get("__name__")
    if module not in _is_script:
        _is_script[module] = str(module).partition(".")[0] not in _libraries
    return _is_script[module]


def called_by_import() -> bool:
    """Whether the finder that asks is serving an import, and not a mere `importlib.util.find_spec`."""
    return _getframe(3).f_code.co_name == "_find_and_load_unlocked"


def packages_in_traceback(error: BaseException) -> set[str]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}


def add_library(package: str) -> None:
    _libraries.add(package)
    _is_script.clear()


def property_by_caller(for_script: Callable[[Any], Any], for_libraries: Callable[[Any], Any]) -> property:
    def read(owner: object) -> object:
        try:
            is_script = _is_script[_getframe(1).f_globals["__name__"]]
        except KeyError:
            is_script = called_by_script()
        return for_script(owner) if is_script else for_libraries(owner)

    return property(read)


def show(module: ModuleType, redirects: Mapping[str, object], patch: Patcher) -> None:
    """The script finds these under the module's names. The module itself and the libraries see no change.

    The choice is made when the name is looked up, so `from torch.cuda import x` and callbacks work too.
    """
    own_class = type(module)
    properties = {name: _redirected(vars(module), name, value) for name, value in redirects.items()}
    module.__class__ = type(own_class.__name__, (own_class,), properties)
    patch.on_undo(lambda: setattr(module, "__class__", own_class))


def _redirected(namespace: dict[str, Any], name: str, redirect: Any) -> property:
    own, shown = namespace.get(name, redirect), redirect
    is_computed = isinstance(redirect, property)

    def read(module: ModuleType) -> object:
        try:
            is_script = _is_script[_getframe(1).f_globals["__name__"]]
        except KeyError:
            is_script = called_by_script()
        if is_script:
            return shown.__get__(module) if is_computed and shown is redirect else shown
        if name not in namespace:
            raise AttributeError(name)
        return namespace[name]

    def write(module: ModuleType, value: object) -> None:
        # `torch.cuda.is_available = lambda: False` must hold, and so must putting the old value back.
        nonlocal shown
        namespace[name] = own if value is redirect else value
        if called_by_script():
            shown = redirect if value is own else value

    return property(read, write)
