"""Position ids that a model has just counted out itself, and which therefore mark no packed samples."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import textwrap
import traceback
from types import CodeType
from typing import Any

from torch.nn import Module

from ..._modes import runs_eagerly
from ...patching import Original


def finding_samples(original: Original, position_ids: Any) -> Any:
    """Around transformers' search for packed samples, which waits for the device."""
    return None if runs_eagerly() and _were_counted_out() else original(position_ids)


def _were_counted_out() -> bool:
    forward = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is Module._call_impl.__code__:
            call = frame.f_locals
            was_given = len(call["args"]) > 1 or call["kwargs"].get("position_ids") is not None
            # Not where a subclass's own forward lies between the two.
            own = getattr(inspect.unwrap(call["self"].forward), "__code__", None)
            return forward is not None and forward.f_code is own and not was_given and _only_counts(own)
        if forward is None and frame.f_globals.get("__name__", "").startswith("transformers.models."):
            forward = frame
    return False


@functools.cache
def _only_counts(forward: CodeType) -> bool:
    """Whether all that it assigns to `position_ids` is a range with an offset, in some shape."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, SyntaxError):
        return False
    values = [
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and "position_ids" in ast.unparse(node.targets[0])
    ]
    calls = [node.func for value in values for node in ast.walk(value) if isinstance(node, ast.Call)]
    called = {getattr(function, "attr", None) for function in calls}
    return "arange" in called and called <= {"arange", "expand", "repeat", "unsqueeze"}
