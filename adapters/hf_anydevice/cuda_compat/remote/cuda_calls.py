"""Edits a file of remote code so that the calls which would raise without CUDA go to `helper.Helper`.

Questions such as `x.is_cuda` keep their true answers, and a call in a `try` with a fallback still fails.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from ..._libraries import DEVICE_AWARE
from . import syntax

HELPER = "__hf_anydevice__"
DEVICE_KEYWORDS = ("device", "device_map", "map_location")
_CUDA_ERRORS = ("AssertionError", "RuntimeError")
_DEVICE_FIRST = ("torch.Generator", "torch.set_default_device")
_TAKES_A_DEVICE = re.compile(r"to|to_empty|new|new_(empty|full|ones|tensor|zeros)")
# Without CUDA these give an answer, do nothing, or only warn.
_WORKS_ANYWAY = re.compile(
    r"torch\.(GradScaler|(cuda\.)?amp\..*|cuda\.(is_(available|initialized|\w+_supported)|device_(count|of)"
    r"|empty_cache|(manual_)?seed(_all)?|(max_)?memory_(allocated|cached|reserved|stats)|get_arch_list"
    r"|get_rng_state_all|OutOfMemoryError))"
)


def avoid_device_faults(tree: ast.Module, must_block: bool) -> None:
    """`must_block` is for a device whose non-blocking copy may read a source that has been freed."""
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(attr=name))) if name.startswith("_jit_set_profiling_"):
                # These choose TorchScript's old fuser, which raises on any device but the CPU and CUDA.
                node.value = ast.Constant(None)
            case ast.Call(ast.Attribute(attr="to" | "copy_" | "type")) if must_block:
                for keyword in node.keywords:
                    if keyword.arg == "non_blocking":
                        keyword.value = ast.Constant(False)


class CudaCalls(ast.NodeTransformer):
    def __init__(self, tree: ast.Module) -> None:
        self._imported: dict[str, str] = {"torch": "torch"}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._imported |= {alias.asname or alias.name: alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                self._imported |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}

    def visit(self, node: ast.AST) -> Any:
        if not syntax.has_fallback(node, _CUDA_ERRORS):
            return super().visit(node)
        tried, node.body = node.body, []
        self.generic_visit(node)
        node.body = tried
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        region = node.context_expr
        if isinstance(region, ast.Call) and self._full_name(region.func) == "torch.device":
            node.context_expr = self._device(region)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = self._full_name(node.func)
        method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        self.generic_visit(node)
        if _WORKS_ANYWAY.fullmatch(callee):
            return node
        if callee.startswith("torch.cuda."):
            name = ast.Constant(callee.removeprefix("torch.cuda."))
            node.func = syntax.call(f"{HELPER}.runtime", node, name)
        elif isinstance(node.func, ast.Attribute) and method in ("cuda", "record_stream"):
            node.args.insert(0, node.func.value)
            node.func = syntax.call(f"{HELPER}.{method}", node).func
        # The model's own functions get their arguments as they were written, since they may ask about them.
        elif _TAKES_A_DEVICE.fullmatch(method) or callee.partition(".")[0] in DEVICE_AWARE:
            if node.args and (method == "to" or callee in _DEVICE_FIRST):
                node.args[0] = self._device(node.args[0])
            for keyword in node.keywords:
                if keyword.arg in DEVICE_KEYWORDS:
                    keyword.value = self._device(keyword.value)
                elif keyword.arg is None and callee.startswith("torch."):
                    keyword.value = syntax.call(f"{HELPER}.options", node, keyword.value)
        return node

    def _device(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred) or self._full_name(node).endswith("dtype"):
            return node
        return syntax.call(f"{HELPER}.device", node, node)

    def _full_name(self, node: ast.AST) -> str:
        """An expression's dotted name, whatever it was imported as. The file's own names start with "?"."""
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._imported.get(node.id, f"?{node.id}") if isinstance(node, ast.Name) else "?"
