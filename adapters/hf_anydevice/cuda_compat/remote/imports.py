"""Gives remote code a substitute package where its import of one of NVIDIA's would stop the program.

An import in a `try` with a fallback fails as it does without us, until `invite` is called for its module.
The substitutes stay out of `sys.modules`, so that no other code takes them for installed packages.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import itertools
import linecache
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeGuard

import torch

from ...patching import Patcher
from .. import packages
from . import syntax

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_FLASH_CHECKS = {"is_flash_attn_available", "is_flash_attn_2_available"}
_WITH_FALLBACK = "__hf_anydevice_with_fallback__"

# The packages whose fixes are on.
served: dict[str, None] = {}
# Each module, and the package that it gets even in a `try` with a fallback.
_invited: dict[tuple[str | None, str], None] = {}
# True while a `try` with a fallback runs, and so also in the files that it imports.
_has_fallback = ContextVar("has_fallback", default=False)


@functools.cache
def real_one_imports(package: str = "flash_attn") -> bool:
    try:
        # Under `hf-anydevice run` this may find our substitute, which has no file.
        return getattr(importlib.import_module(package), "__file__", None) is not None
    except Exception:  # a build for another GPU fails in many ways
        return False


def serve_imports(module: ModuleType, tree: ast.Module) -> None:
    for block in ast.walk(tree):
        if syntax.has_fallback(block, _IMPORT_ERRORS) and _tries_an_import(block):
            marker = ast.withitem(syntax.call(_WITH_FALLBACK, block))
            block.body = [ast.copy_location(ast.With([marker], block.body), block)]
            vars(module)[_WITH_FALLBACK] = _with_fallback
    if not _imported(tree).isdisjoint(packages.PACKAGES):
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}


def _tries_an_import(block: ast.AST) -> bool:
    kinds = {type(node) for node in ast.walk(block)}
    if kinds & {ast.Yield, ast.YieldFrom}:  # other code runs while a generator is paused
        return False
    return bool(kinds & {ast.Import, ast.ImportFrom} or syntax.words(block) & _IMPORT_ERRORS)


def is_within_fallback() -> bool:
    return not torch.compiler.is_compiling() and _has_fallback.get()


def _with_fallback() -> AbstractContextManager[None]:
    return nullcontext() if torch.compiler.is_compiling() else _marking_fallback()


@contextmanager
def _marking_fallback() -> Iterator[None]:
    token = _has_fallback.set(True)
    try:
        yield
    finally:
        _has_fallback.reset(token)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    package, *parts = name.split(".")
    if level == 0 and not _has_fallback.get() and package in served and not real_one_imports(package):
        modules = packages.modules(package, with_placeholders=True)
    elif level == 0 and ((globals or {}).get("__name__"), package) in _invited:
        modules = packages.modules(package)
        if name not in modules:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    else:
        return builtins.__import__(name, globals, locals, fromlist, level)
    return functools.reduce(getattr, parts if fromlist else (), modules[package])


def invite(module: ModuleType, patch: Patcher, package: str = "flash_attn") -> None:
    """Runs the lines that the module skipped for want of the package, which has now been demanded."""
    if (module.__name__, package) in _invited:
        return
    patch.set_item(_invited, (module.__name__, package), None)
    file = getattr(module, "__file__", None) or ""  # a notebook's module has none
    source = "".join(linecache.getlines(file))
    for block in ast.parse(source).body if package in source else ():
        if skipped := _skipped_lines(block, package):
            # They run on a copy of the module's names, so that each change can be undone.
            names = {**vars(module), "__builtins__": {**vars(builtins), "__import__": _import}}
            with _marking_fallback(), suppress(ImportError):  # they may want more than the substitute has
                exec(compile(ast.Module(skipped, []), file, "exec"), names)
            for name, value in names.items():
                if not name.startswith("__") and vars(module).get(name, names) is not value:
                    patch.set(module, name, value)


def names_from_trying(tree: ast.Module, package: str) -> set[str]:
    """The names that the file sets where it tries to import the package: what it imports, and its flags."""
    blocks = [block for block in tree.body if _is_try_of(block, package)]
    names = set()
    for node in itertools.chain(*map(ast.walk, blocks)):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _is_try_of(block: ast.stmt, package: str) -> TypeGuard[ast.Try | ast.With]:
    return syntax.has_fallback(block, _IMPORT_ERRORS) and package in _imported(*block.body)


def _skipped_lines(block: ast.stmt, package: str) -> list[ast.stmt]:
    if isinstance(block, ast.If) and isinstance(block.test, ast.Call) and package == "flash_attn":
        return block.body if syntax.words(block.test.func) & _FLASH_CHECKS else []
    if _is_try_of(block, package):
        # The block stopped at its first import of a missing package.
        rest = list(itertools.dropwhile(lambda line: _imported(line) <= sys.modules.keys(), block.body))
        return rest and rest + getattr(block, "orelse", [])
    return []


def _imported(*trees: ast.AST) -> set[str]:
    """The top-level packages that this code imports."""
    names = []
    for node in itertools.chain(*map(ast.walk, trees)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names.append(node.module or "")
    return {name.partition(".")[0] for name in names}
