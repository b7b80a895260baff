"""Reaching the classes and functions of a model's own file."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from ..patching import Original, Patcher

_REMOTE_LOADER = "transformers.dynamic_module_utils"
# What a fix waits for if it is to see every model's file, those of remote code too.
MODEL_FILES = (_REMOTE_LOADER, "transformers.models.*")


def visit_model_files(module: ModuleType, patch: Patcher, visit: Callable[[ModuleType], None]) -> None:
    """For one of `MODEL_FILES`. A file of remote code may be visited more than once."""
    if module.__name__ != _REMOTE_LOADER:
        visit(module)
        return

    # Remote code is loaded by file name, past the import hook.
    @patch.around(module, "get_class_in_module")
    def get_class(original: Original, *arguments: Any, **options: Any) -> Any:
        found = original(*arguments, **options)
        folder = getattr(found, "__module__", "").rpartition(".")[0]
        for name, remote in list(sys.modules.items()):
            if folder and name.startswith(f"{folder}."):
                visit(remote)
        return found


def classes_of(module: ModuleType) -> list[type]:
    """Those that it defines itself. No attribute of the others is read, since that could import more."""
    own = vars(module).get("__name__")
    return [
        value for value in vars(module).values() if issubclass(type(value), type) and value.__module__ == own
    ]


def wrap_function(module: ModuleType, name: str, wrapper: Original, patch: Patcher) -> None:
    """For a function that the `kernels` package may have turned into a layer, so as to swap in a kernel.

    The wrapper then goes round that layer's `forward`, and a kernel that the user asked for still wins.
    """
    function = vars(module)[name]
    if isinstance(function, FunctionType):
        patch.around(module, name)(wrapper)
        return

    @patch.around(type(function), "forward")
    def forward(original: Original, layer: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(original.__get__(layer), *arguments, **options)
