"""Lets chosen modules import the stand-ins. They stay out of `sys.modules`, unseen by others.

Code that merely tries an import has a fallback, while its other branch often insists on CUDA. So it is served
only once it is invited: by a request for flash attention, or by an assertion of its own.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any

from ...patching import Patcher
from ..packages import modules as substitutes
from . import syntax
from .loading import PACKAGES, Source

_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")
_AVAILABILITY_CHECKS = ("is_flash_attn_available", "is_flash_attn_2_available")
_FLASH = ("flash_attn",)
_MISSING = object()

# The packages whose fixes are on.
served: dict[str, None] = {}
# Modules whose tried imports of flash_attn are served too.
_invited: set[str] = set()
# For each file of remote code, the lines whose ImportError it survives.
_tried_lines: dict[str, set[int]] = {}


@functools.cache
def real_one_imports(package: str = "flash_attn") -> bool:
    try:
        # The stand-in has no file. It can be found by name in a redirected script.
        return getattr(importlib.import_module(package), "__file__", None) is not None
    except Exception:  # a build for another GPU fails in many ways
        return False


def prepare(source: Source, packages: Collection[str], patch: Patcher) -> None:
    module = source.module
    blocks = [node for node in ast.walk(source.tree) if syntax.survives(node, _IMPORT_ERRORS)]
    _tried_lines[str(module.__file__)] = {
        line
        for block in blocks
        if isinstance(block, ast.Try | ast.With)
        for line in range(block.body[0].lineno, (block.body[-1].end_lineno or 0) + 1)
    }
    if _imports(source.tree, packages):
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_for_remote_code}
        _invite_on_demand(source, packages, patch)


def _import_for_remote_code(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    package = name.partition(".")[0]
    if level == 0 and package in served and not real_one_imports(package):
        importer = sys._getframe(1)
        is_tried, *by_callers = (_is_tried(*place) for place in traceback.walk_stack(importer))
        if not is_tried and not any(by_callers):
            return _stand_in(name, fromlist, with_placeholders=True)
        module = importer.f_globals["__name__"]
        if package in _FLASH and (module in _invited or (not any(by_callers) and _needs_flash(module))):
            return _stand_in(name, fromlist)
    return builtins.__import__(name, globals, locals, fromlist, level)


def _is_tried(frame: FrameType, line: int) -> bool:
    is_remote = str(frame.f_globals.get("__name__")).startswith(PACKAGES)
    return is_remote and line in _tried_lines.get(frame.f_code.co_filename, ())


def _stand_in(name: str, fromlist: Any, with_placeholders: bool = False) -> Any:
    package, *parts = name.split(".")
    modules = substitutes(package, with_placeholders)
    if not with_placeholders and name not in modules:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return functools.reduce(getattr, parts if fromlist else (), modules[package])


def invite(module: ModuleType, patch: Patcher) -> None:
    """Bind the names that this module would have imported, had flash_attn been installed."""
    if module.__name__ in _invited:
        return
    _invited.add(module.__name__)
    patch.on_undo(lambda: _invited.discard(module.__name__))
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):  # defined in a notebook
        return
    for block in _guarded_imports(ast.parse(source), _FLASH) if "flash_attn" in source else ():
        _run_again(block, module, _FLASH, patch)


def _run_again(
    block: ast.If | ast.Try, module: ModuleType, packages: Collection[str], patch: Patcher
) -> None:
    def import_stand_in(name: str, globals: Any, locals: Any, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.partition(".")[0] in packages:
            return _stand_in(name, fromlist)
        return builtins.__import__(name, globals, locals, fromlist, level)

    before = dict(vars(module))
    # A function that the block defines keeps these globals, so the import hook is put beside them.
    after = {**before, "__builtins__": {**vars(builtins), "__import__": import_stand_in}}
    with suppress(ImportError):  # the block wants more than there is
        exec(compile(ast.Module(block.body, []), str(module.__file__), "exec"), after)
    for name, value in after.items():
        if not name.startswith("__") and before.get(name, _MISSING) is not value:
            patch.set(module, name, value)


def _invite_on_demand(source: Source, packages: Collection[str], patch: Patcher) -> None:
    """`assert HAS_FLASH` shows that the tried import was needed after all."""
    # Not Triton: code that tried it gains nothing from kernels that cannot be launched.
    wanted = [package for package in packages if package != "triton"]
    blocks = {name: block for block in _guarded_imports(source.tree, wanted) for name in _bound(block)}
    module, done = source.module, set()

    def insist(name: str) -> Any:
        if patch.is_live and (block := blocks[name]) not in done:
            done.add(block)
            _run_again(block, module, [one for one in wanted if not real_one_imports(one)], patch)
        return getattr(module, name)

    class Insisting(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            is_tried = node.id in blocks and isinstance(node.ctx, ast.Load)
            return syntax.expression(f"{helper}({node.id!r})", node) if is_tried else node

    helper = f"__insist_on_{wanted[0]}__"
    for node, outcome in [*syntax.demands(source.tree), *_asserted_choices(source.tree)]:
        if not syntax.words(node.test).isdisjoint(blocks):
            syntax.ask_again(node, outcome, Insisting())
            vars(module)[helper], source.is_rewritten = insist, True


def _asserted_choices(tree: ast.Module) -> Iterator[tuple[ast.IfExp, bool]]:
    """`self.attend = None if xops is None else xops.attend`, where the attribute is then asserted."""
    asserted = {
        word for node in ast.walk(tree) if isinstance(node, ast.Assert) for word in syntax.words(node.test)
    }
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Attribute(attr=name)], value=ast.IfExp() as choice) if (
                name in asserted
            ):
                arms = [ast.unparse(arm) == "None" for arm in (choice.body, choice.orelse)]
                if any(arms):
                    yield choice, arms[1]


def _bound(block: ast.AST) -> Iterator[str]:
    """What the block imports, and its flags."""
    for node in ast.walk(block):
        match node:
            case ast.alias():
                yield node.asname or node.name.partition(".")[0]
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
                yield name


def _guarded_imports(tree: ast.Module, packages: Collection[str]) -> list[ast.If | ast.Try]:
    blocks = (node for node in tree.body if isinstance(node, ast.If | ast.Try) and _is_guard(node))
    return [
        block
        for block in blocks
        # What is imported on a check for flash_attn may be transformers' own helper.
        if (isinstance(block, ast.If) and "flash_attn" in packages)
        or any(_imports(statement, packages) for statement in block.body)
    ]


def _is_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.test, ast.Call) and ast.unparse(node.test.func).endswith(_AVAILABILITY_CHECKS)
    return syntax.survives(node, _IMPORT_ERRORS)


@functools.cache
def _needs_flash(module: str) -> bool:
    def has_unguarded_import(node: ast.AST) -> bool:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return _imports(node, _FLASH)
        return not _is_guard(node) and any(map(has_unguarded_import, ast.iter_child_nodes(node)))

    return has_unguarded_import(ast.parse(inspect.getsource(sys.modules[module])))


def _imports(tree: ast.AST, packages: Collection[str]) -> bool:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names.append(node.module or "")
    return any(name.partition(".")[0] in packages for name in names)
