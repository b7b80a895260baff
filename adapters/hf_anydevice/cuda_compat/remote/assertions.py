"""Only under `hf-anydevice run`: lets the device pass a check such as `assert x.device.type == "cuda"`."""

from __future__ import annotations

import ast
import copy
from types import ModuleType
from typing import Any

import torch

from . import syntax

_AS_CUDA = "__hf_anydevice_as_cuda__"


def accept_device(module: ModuleType, tree: ast.Module, device_type: str) -> None:
    """A check that would stop the program is tried once more, with the device called "cuda"."""

    def as_cuda(value: Any) -> Any:
        if isinstance(value, (str, torch.device)) and str(value).split(":")[0] == device_type:
            return type(value)(str(value).replace(device_type, "cuda"))
        return value

    for node in ast.walk(tree):
        if not isinstance(node, ast.Assert | ast.If) or "'cuda" not in ast.unparse(node.test):
            continue
        stops_if_true = isinstance(node, ast.If) and syntax.gives_up(node.body)
        if stops_if_true or isinstance(node, ast.Assert) or syntax.gives_up(node.orelse):
            second_try = _AsCuda().visit(copy.deepcopy(node.test))
            node.test = ast.BoolOp(ast.And() if stops_if_true else ast.Or(), [node.test, second_try])
            vars(module)[_AS_CUDA] = as_cuda


class _AsCuda(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return syntax.call(_AS_CUDA, node, node) if node.attr == "device" else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = syntax.call(_AS_CUDA, node, node.left)
        return node
