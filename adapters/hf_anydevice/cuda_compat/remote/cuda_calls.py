"""Edits a file of remote code so that the calls which would raise on this device go to `helper.Helper`.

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
_FROM_DATA = ("torch.tensor", "torch.as_tensor", "torch.asarray")
_DEVICE_FIRST = ("torch.Generator", "torch.set_default_device")
_PLAIN_DTYPE = re.compile(r".*\.dtype|torch\.\w+")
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


class _Calls(ast.NodeTransformer):
    """Passes over the body of a `try` that has a fallback for one of the errors that a subclass removes."""

    _errors: tuple[str, ...]

    def __init__(self, tree: ast.Module) -> None:
        self._imported: dict[str, str] = {"torch": "torch"}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._imported |= {alias.asname or alias.name: alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                self._imported |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}

    def visit(self, node: ast.AST) -> Any:
        if not syntax.has_fallback(node, self._errors):
            return super().visit(node)
        tried, node.body = node.body, []
        self.generic_visit(node)
        node.body = tried
        return node

    def _full_name(self, node: ast.AST) -> str:
        """An expression's dotted name, whatever it was imported as. The file's own names start with "?"."""
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._imported.get(node.id, f"?{node.id}") if isinstance(node, ast.Name) else "?"


class CudaCalls(_Calls):
    _errors = ("AssertionError", "RuntimeError")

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
            _hand_over(node, method, node.func.value)
        elif isinstance(node.func, ast.Attribute) and method == "type" and self._may_name_a_type(node):
            _hand_over(node, "convert", node.func.value)
        # The model's own functions get their arguments as they were written, since they may ask about them.
        elif _TAKES_A_DEVICE.fullmatch(method) or callee.partition(".")[0] in DEVICE_AWARE:
            if node.args and (method == "to" or callee in _DEVICE_FIRST):
                node.args[0] = self._device(node.args[0])
            elif callee == "torch.load" and len(node.args) > 1:
                node.args[1] = self._device(node.args[1])
            for keyword in node.keywords:
                if keyword.arg in DEVICE_KEYWORDS:
                    keyword.value = self._device(keyword.value)
                elif keyword.arg is None and callee.startswith("torch."):
                    keyword.value = syntax.call(f"{HELPER}.options", node, keyword.value)
            if callee == "torch.load":
                _hand_over(node, "load", node.func)
        return node

    def _device(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred) or self._full_name(node).endswith("dtype"):
            return node
        return syntax.call(f"{HELPER}.device", node, node)

    def _may_name_a_type(self, call: ast.Call) -> bool:
        """A variable called `dtype` often holds `torch.cuda.FloatTensor`."""
        return len(call.args) == 1 and not _PLAIN_DTYPE.fullmatch(self._full_name(call.args[0]))


class Float64Moves(_Calls):
    """For a device that refuses float64. It runs after `CudaCalls`, which must see the calls as written."""

    _errors = ("TypeError",)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        names_a_device = any(keyword.arg in ("device", None) for keyword in node.keywords)
        if self._full_name(node.func) in _FROM_DATA and names_a_device:
            _hand_over(node, "make", node.func)
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            target = self._full_name(node.args[0]) if node.args else "dtype"
            if names_a_device or not (target.endswith("dtype") or _PLAIN_DTYPE.fullmatch(target)):
                _hand_over(node, "to", node.func.value)
        return node


def _hand_over(call: ast.Call, method: str, first_argument: ast.expr) -> None:
    call.args.insert(0, first_argument)
    call.func = syntax.expression(f"{HELPER}.{method}", call)
