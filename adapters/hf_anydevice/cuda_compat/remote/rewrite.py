"""Rewrites what would fail without CUDA, and nothing else.

A question that chooses a branch (`if x.is_cuda`) keeps its true answer: the other branch is the author's own
fallback, and works. For the same reason, code whose failure is caught is left as it is.
"""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any

from . import syntax
from .loading import Source

HELPER = "__hf_anydevice__"
_CUDA_ERRORS = ("AssertionError", "RuntimeError")
_DEVICE_KEYWORDS = ("device", "device_map", "map_location")
_DEVICE_FIRST = ("torch.device", "torch.Generator", "torch.set_default_device")
_AUTOCASTS = ("torch.autocast", "torch.amp.autocast", "torch.amp.autocast_mode.autocast")
_OLD_AUTOCASTS = ("torch.cuda.amp.autocast", "torch.cuda.amp.autocast_mode.autocast")
# They choose TorchScript's old fuser, which raises on any device but the CPU and CUDA.
_FUSER_SWITCHES = "torch._C._jit_set_profiling_"
# Without CUDA these give an answer, or do nothing.
_WORKS_ANYWAY = re.compile(
    r"is_(available|initialized|bf16_supported)|device_count|empty_cache|\w*seed(_all)?|amp|OutOfMemoryError"
    r"|(max_)?memory_(allocated|reserved|stats)|get_arch_list"
)
_NAMES_A_CARD = re.compile(r"""(?<![=!]= )["']cuda\b""")


def rewrite(source: Source, must_block: bool) -> bool:
    """`must_block` is for a device whose non-blocking copy may read a source that has been freed."""
    # A device's name may be written in one file, and used in another.
    files = Path(str(source.module.__file__)).parent.glob("*.py")
    has_names = any(_NAMES_A_CARD.search(file.read_text("utf-8", "replace")) for file in files)
    if not has_names and not any(sign in source.text for sign in ("cuda", "non_blocking", _FUSER_SWITCHES)):
        return False
    rewriter = _Rewriter(source.tree, has_names, must_block)
    rewriter.visit(source.tree)
    rewriter.follow_autocast()
    return rewriter.has_changed


class _Names:
    """The dotted name that an expression has, whatever it was imported as."""

    def __init__(self, tree: ast.Module) -> None:
        self._imported: dict[str, str] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._imported |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                self._imported |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}

    def of(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self.of(node.value)}.{node.attr}"
        return self._imported.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    def in_runtime(self, node: ast.Name | ast.Attribute) -> str | None:
        """`name`, where the code reads `torch.cuda.name`."""
        home, _, name = self.of(node).rpartition(".")
        return name if home == "torch.cuda" and isinstance(node.ctx, ast.Load) else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, has_names: bool, must_block: bool) -> None:
        self._names, self._has_names, self._must_block = _Names(tree), has_names, must_block
        self._demands = {node: outcome for node, outcome in syntax.demands(tree) if _asks(node.test)}
        self._model = "None"
        self._is_in_cuda_branch = self._needs_cuda = self.has_changed = False
        self._autocasts: list[tuple[ast.Call, str]] = []

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Try | ast.With) and syntax.survives(node, _CUDA_ERRORS):
            tried, node.body = node.body, []
            self.generic_visit(node)
            node.body = tried
            return node
        outer = self._model, self._is_in_cuda_branch
        if isinstance(node, ast.FunctionDef) and "self" in [one.arg for one in node.args.args[:1]]:
            # Its decorators and defaults have no `self`.
            body, node.body = node.body, []
            self.generic_visit(node)
            self._model = "self"
            node.body = [self.visit(statement) for statement in body]
        elif isinstance(node, ast.Assert | ast.If) and node in self._demands:
            self._note(needs_cuda=True)
            self.generic_visit(node)
            syntax.ask_again(node, self._demands[node], _Agreeing(self._names))
        elif isinstance(node, ast.If | ast.IfExp) and _asks(node.test):
            self._is_in_cuda_branch, is_placing = True, self._only_places(node)
            self.generic_visit(node)
            if is_placing:
                node.test = self._call("test or {}.holds(self)", node, test=node.test)
        else:
            node = super().visit(node)
        self._model, self._is_in_cuda_branch = outer
        return node

    def _only_places(self, node: ast.If | ast.IfExp) -> bool:
        """`"cuda" if torch.cuda.is_available() else "cpu"` means wherever the user has put the model."""
        is_plain = (
            isinstance(node.test, ast.Call) and self._names.of(node.test.func) == "torch.cuda.is_available"
        )
        arms = (
            [node.body] if isinstance(node, ast.IfExp) else [getattr(one, "value", None) for one in node.body]
        )
        return is_plain and self._model == "self" and all(map(self._places, arms))

    def _places(self, node: ast.AST | None) -> bool:
        match node:
            case ast.Call(func=ast.Attribute(attr="cuda")):
                return True
            case ast.Call(func=ast.Attribute(attr="to" | "device"), args=[first, *_]):
                return _is_card(first)
        return _is_card(node)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        name = self._names.in_runtime(node)
        if name is None or _WORKS_ANYWAY.fullmatch(name):
            return self.generic_visit(node)
        return self._call(f"{{}}.runtime({name!r})", node, needs_cuda=True)

    visit_Attribute = visit_Name

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_question = any(self._places(side) for side in (node.left, *node.comparators))
        return node if is_question and "cuda" not in syntax.words(node) else self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg == "non_blocking" and self._must_block:
            node.value = self._call("False", node)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = self._names.of(node.func)
        if callee.startswith(_FUSER_SWITCHES):
            return self._call("None", node)
        self.generic_visit(node)
        if callee in (*_AUTOCASTS, *_OLD_AUTOCASTS):
            self._autocasts.append((node, self._model))
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        if isinstance(node.func, ast.Attribute) and method in ("cuda", "record_stream"):
            node.args.insert(0, node.func.value)
            node.func = self._call(f"{{}}.{method}", node, needs_cuda=True)
        elif self._has_names:
            if node.args and (method == "to" or callee in _DEVICE_FIRST):
                node.args[0] = self._device(node.args[0])
            for keyword in node.keywords:
                if keyword.arg in _DEVICE_KEYWORDS:
                    keyword.value = self._device(keyword.value)
        return node

    def _device(self, node: ast.expr) -> ast.expr:
        is_other = isinstance(node, ast.Constant | ast.Starred) or self._names.of(node).endswith("dtype")
        if is_other and not _is_card(node):
            return node
        return self._call("{}.device(it)", node, needs_cuda=_is_card(node), it=node)

    def follow_autocast(self) -> None:
        """Without CUDA, its autocast only warns. A float32 model that asks no more runs right so."""
        for call, model in self._autocasts:
            follows = "True" if self._needs_cuda else f"{HELPER}.is_half({model})"
            given = {keyword.arg: keyword for keyword in call.keywords}
            if "enabled" in given and ast.unparse(given["enabled"].value) == "False":
                continue  # full-precision-regions sees to these, in any code
            if self._names.of(call.func) in _OLD_AUTOCASTS:
                call.func = self._call("{}.old_autocast", call)
                call.args.insert(0, syntax.expression(follows, call))
            elif call.args and _is_card(call.args[0]):
                call.args[0] = self._call(f"{{}}.autocast_type({follows})", call)
            elif "device_type" in given and _is_card(given["device_type"].value):
                given["device_type"].value = self._call(f"{{}}.autocast_type({follows})", call)

    def _call(self, template: str, place: ast.AST, needs_cuda: bool = False, **parts: ast.expr) -> ast.expr:
        self._note(needs_cuda)
        return syntax.expression(template.format(HELPER), place, **parts)

    def _note(self, needs_cuda: bool) -> None:
        self.has_changed = True
        self._needs_cuda |= needs_cuda and not self._is_in_cuda_branch


class _Agreeing(ast.NodeTransformer):
    """Makes a test take the device for CUDA."""

    def __init__(self, names: _Names) -> None:
        self._names = names

    def visit_Attribute(self, node: ast.Name | ast.Attribute) -> ast.AST:
        if name := self._names.in_runtime(node):
            return syntax.expression(f"{HELPER}.runtime({name!r})", node)
        self.generic_visit(node)
        if isinstance(node, ast.Attribute) and node.attr == "is_cuda":
            return syntax.expression(f"{HELPER}.is_cuda(it)", node, it=node.value)
        is_device = "device" in (node.id if isinstance(node, ast.Name) else node.attr)
        return _as_cuda(node) if is_device and isinstance(node.ctx, ast.Load) else node

    visit_Name = visit_Attribute

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = map(_as_cuda, (node.left, *node.comparators))
        return node


def _as_cuda(node: ast.expr) -> ast.expr:
    """Not the code's own words: it may also assert that the device is not this one."""
    return (
        node if isinstance(node, ast.Constant) else syntax.expression(f"{HELPER}.as_cuda(it)", node, it=node)
    )


def _asks(test: ast.expr) -> bool:
    return not syntax.words(test).isdisjoint(("cuda", "is_cuda")) or any(map(_is_card, ast.walk(test)))


def _is_card(node: ast.AST | None) -> bool:
    if isinstance(node, ast.JoinedStr) and node.values:
        node = node.values[0]
    return (
        isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.split(":")[0] == "cuda"
    )
