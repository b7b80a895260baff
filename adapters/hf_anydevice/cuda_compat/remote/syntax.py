"""Reads and builds pieces of a file's syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import TypeGuard


def has_fallback(node: ast.AST, errors: Collection[str]) -> TypeGuard[ast.Try | ast.With]:
    """Whether this is a `try` or a `suppress` that lets the program go on after one of these errors."""
    caught = {*errors, "Exception", "BaseException"}
    if isinstance(node, ast.With):
        return any("suppress" in words(item) and words(item) & caught for item in node.items)
    handlers = node.handlers if isinstance(node, ast.Try) else []
    first = next((one for one in handlers if one.type is None or words(one.type) & caught), None)
    return first is not None and not gives_up(first.body)


def gives_up(block: list[ast.stmt]) -> bool:
    """Whether the block ends by raising an error or by exiting."""
    last = block[-1] if block else None
    return isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and "exit" in words(last))


def words(node: ast.AST) -> set[str]:
    """The names and attributes that occur in the node."""
    found = (getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node))
    return set(filter(None, found))


def expression(text: str, place: ast.AST) -> ast.expr:
    """A traceback shows it on the line of `place`."""
    parsed = ast.parse(text, mode="eval").body
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed


def call(function: str, place: ast.AST, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(expression(function, place), list(arguments), []), place)
