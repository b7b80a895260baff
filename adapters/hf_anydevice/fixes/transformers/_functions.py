"""A model file's functions, which the kernels package may have turned into layers."""

from __future__ import annotations

import inspect
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ...patching import Original, Patcher


def written_as(module: ModuleType, name: str) -> FunctionType | None:
    """The function as its file has it, without decorators."""
    value = vars(module).get(name)
    function = cell.cell_contents if (cell := _cell_of(value)) else value
    if type(function) is not FunctionType or function.__module__ != module.__name__:
        return None
    return inspect.unwrap(function)


def wrap(module: ModuleType, name: str, wrapper: Original, patch: Patcher) -> None:
    """Within the layer, so that a kernel which the user asked for still takes the function's place."""
    if (cell := _cell_of(vars(module)[name])) is None:
        patch.around(module, name)(wrapper)
        return
    holder = SimpleNamespace(function=(function := cell.cell_contents))
    patch.around(holder, "function")(wrapper)
    cell.cell_contents = holder.function
    patch.on_undo(lambda: setattr(cell, "cell_contents", function))


def _cell_of(value: Any) -> CellType | None:
    forward = vars(type(value)).get("forward") if type(value).__name__ == "Func" else None
    if type(forward) is not FunctionType:
        return None
    return dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)).get("func")
