"""Tells what code only tries or asks, which has another way to go, from what it demands."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator

_ANY_ERROR = ("Exception", "BaseException")


def survives(node: ast.AST, errors: Collection[str]) -> bool:
    """Whether this is a block that goes on when its body raises one of these."""
    if isinstance(node, ast.With):
        uses = [item.context_expr for item in node.items]
        return any("suppress" in words(use) and _names(use, errors) for use in uses)
    handlers = node.handlers if isinstance(node, ast.Try) else []
    first = next((one for one in handlers if one.type is None or _names(one.type, errors)), None)
    return first is not None and not _gives_up(first.body)


def demands(node: ast.AST) -> Iterator[tuple[ast.Assert | ast.If, bool]]:
    """Each statement that raises unless its test has a certain outcome, with that outcome."""
    for statement in ast.walk(node):
        if isinstance(statement, ast.Assert):
            yield statement, True
        elif isinstance(statement, ast.If) and _gives_up(statement.body) != _gives_up(statement.orelse):
            yield statement, _gives_up(statement.orelse)


def ask_again(node: ast.Assert | ast.If | ast.IfExp, wanted: bool, helper: ast.NodeTransformer) -> None:
    """Only a test that has failed as written is put a second time, as `helper` rewrites it."""
    second = helper.visit(copy.deepcopy(node.test))
    node.test = ast.copy_location(
        ast.BoolOp(ast.Or() if wanted else ast.And(), [node.test, second]), node.test
    )


def words(node: ast.AST) -> set[str]:
    """The names and attributes in it."""
    found = (getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node))
    return set(filter(None, found))


def expression(template: str, place: ast.AST, **parts: ast.expr) -> ast.expr:
    """The template, with these parts for their names, on the line that a traceback should show."""
    tree = ast.parse(template, mode="eval").body
    for node in ast.walk(tree):
        ast.copy_location(node, place)

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    return Filler().visit(tree)


def _names(node: ast.AST, errors: Collection[str]) -> bool:
    return not words(node).isdisjoint((*errors, *_ANY_ERROR))


def _gives_up(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    return isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and "exit" in words(last))
