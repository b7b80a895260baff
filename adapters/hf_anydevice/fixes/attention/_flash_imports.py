"""Lets chosen modules import the stand-in flash_attn. It stays out of `sys.modules`, unseen by others."""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import inspect
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ...patching import Original, Patcher

_REMOTE_PACKAGE = "transformers_modules."
_AVAILABILITY_CHECKS = ("is_flash_attn_available", "is_flash_attn_2_available")
_MISSING = object()

# Modules of a model that was asked to use flash attention.
_invited: set[str] = set()


@functools.cache
def real_one_imports() -> bool:
    try:
        # The stand-in has no file. It can be found by name in a redirected script.
        return hasattr(importlib.import_module("flash_attn"), "__file__")
    except Exception:  # a build for another GPU fails in many ways
        return False


def watch_remote_code(patch: Patcher) -> None:
    """Serve the files that need flash_attn, and those that were invited.

    Code that merely tries the import has a fallback, while its flash branch often insists on CUDA.
    """
    if not real_one_imports():
        patch.around(builtins, "__import__")(_import_for_remote_code)


def _import_for_remote_code(
    original: Original, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    importer = globals.get("__name__", "") if globals and _is_flash_attn(name, level) else ""
    if importer.startswith(_REMOTE_PACKAGE) and (
        importer in _invited or _cannot_do_without(globals["__file__"])
    ):
        original = _import_stand_in
    return original(name, globals, locals, fromlist, level)


def invite(module: ModuleType, patch: Patcher) -> None:
    """Bind the names that this module would have imported, had flash_attn been installed."""
    if module.__name__ in _invited:
        return
    _invited.add(module.__name__)
    patch.on_undo(lambda: _invited.discard(module.__name__))
    for statements in _guarded_imports(module):
        before = dict(vars(module))
        # A function that the block defines keeps these globals, so the import hook is put beside them.
        after = {**before, "__builtins__": {**vars(builtins), "__import__": _import_stand_in}}
        with suppress(ImportError):  # the block wants more than attention, such as fused norms
            exec(compile(ast.Module(statements, []), str(module.__file__), "exec"), after)
        for name, value in after.items():
            if not name.startswith("__") and before.get(name, _MISSING) is not value:
                patch.set(module, name, value)


def _guarded_imports(module: ModuleType) -> list[list[ast.stmt]]:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):  # defined in a notebook
        return []
    if "flash_attn" not in source:
        return []
    return [
        node.body for node in ast.parse(source).body if isinstance(node, ast.If | ast.Try) and _guards(node)
    ]


def _guards(node: ast.If | ast.Try) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.test, ast.Call) and ast.unparse(node.test.func).endswith(_AVAILABILITY_CHECKS)
    return any(map(_has_unguarded_import, node.body))


@functools.cache
def _cannot_do_without(file: str) -> bool:
    return _has_unguarded_import(ast.parse(Path(file).read_bytes()))


def _has_unguarded_import(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(_is_flash_attn(alias.name, 0) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return _is_flash_attn(node.module or "", node.level)
    if isinstance(node, ast.Try) or (isinstance(node, ast.If) and _guards(node)):
        return False
    return any(map(_has_unguarded_import, ast.iter_child_nodes(node)))


def _is_flash_attn(name: str, level: int) -> bool:
    return level == 0 and name.partition(".")[0] == "flash_attn"


def _import_stand_in(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if not _is_flash_attn(name, level):
        return builtins.__import__(name, globals, locals, fromlist, level)
    from ...attention._stand_in import flash_attn_modules

    modules = flash_attn_modules()
    if name not in modules:
        raise ModuleNotFoundError(
            f"No module named {name!r}: flash_attn is not installed, and hf-anydevice stands in only for "
            f"{', '.join(modules)}. Look for a revision of this model that does without it.",
            name=name,
        )
    return modules[name if fromlist else "flash_attn"]
