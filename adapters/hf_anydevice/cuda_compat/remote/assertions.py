"""Serves a check that stops remote code for want of CUDA or a package, such as `assert x.is_cuda`.

The check is first made as it was written. It is made a second time, with our help, only if it would raise.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ..._modes import constant_when_compiled
from ...patching import Patcher
from . import imports, syntax

_AS_CUDA = "__hf_anydevice_as_cuda__"
_ERRORS = ("AssertionError", "ImportError", "NotImplementedError", "RuntimeError", "ValueError")


def accept_device(module: ModuleType, tree: ast.Module, device_type: str) -> None:
    """In the second try, the device is called "cuda"."""

    def as_cuda(value: Any) -> Any:
        is_ours = isinstance(value, (str, torch.device)) and str(value).split(":")[0] == device_type
        if is_ours and not imports.is_within_fallback():
            return type(value)(str(value).replace(device_type, "cuda"))
        return value

    for check in _checks(tree):
        if "cuda" in ast.unparse(check.test):
            _try_again(check, _AsCuda(device_type).visit(copy.deepcopy(check.test)))
            vars(module)[_AS_CUDA] = as_cuda


def supply_package(module: ModuleType, tree: ast.Module, package: str, patch: Patcher) -> None:
    """For `assert HAS_XFORMERS`: before the second try, the import that failed gets the substitute."""

    @constant_when_compiled
    def supply() -> bool:
        if patch.is_live and not imports.is_within_fallback():
            imports.invite(module, patch, package)
        return True

    helper, names = f"__hf_anydevice_supply_{package}__", imports.names_from_trying(tree, package)
    for check in _checks(tree) if names else ():
        if syntax.words(check.test) & names:
            _try_again(check, ast.BoolOp(ast.And(), [syntax.call(helper, check), copy.deepcopy(check.test)]))
            vars(module)[helper] = supply


def _checks(node: ast.AST) -> Iterator[ast.Assert | ast.If]:
    """Each `assert`, and each `if` with a branch that gives up, except in a `try` with a fallback."""
    if isinstance(node, ast.Assert) or (
        isinstance(node, ast.If) and syntax.gives_up(node.body) != syntax.gives_up(node.orelse)
    ):
        yield node
    tried = node.body if syntax.has_fallback(node, _ERRORS) else []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler) and child not in tried:
            yield from _checks(child)


def _try_again(check: ast.Assert | ast.If, second_try: ast.expr) -> None:
    stops_if_true = isinstance(check, ast.If) and syntax.gives_up(check.body)
    check.test = ast.BoolOp(ast.And() if stops_if_true else ast.Or(), [check.test, second_try])


class _AsCuda(ast.NodeTransformer):
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr == "is_cuda":
            return syntax.expression(f"{_AS_CUDA}(({ast.unparse(node.value)}).device).type == 'cuda'", node)
        return syntax.call(_AS_CUDA, node, node) if node.attr == "device" else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func).endswith("cuda.is_available"):
            return syntax.expression(f"{_AS_CUDA}({self._device_type!r}) == 'cuda'", node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = syntax.call(_AS_CUDA, node, node.left)
        return node
