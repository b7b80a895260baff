"""Work that takes many operator calls, or a slow kernel, on a device where each call is dear."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, fix

if TYPE_CHECKING:
    from ...backends import Backend

_MODELS = "transformers.models.*"


def _retire_unless_calls_are_dear(backend: Backend) -> None:
    if not backend.compiles_each_shape:
        raise NotNeeded("no measurement shows that this is slow on this device")


@fix(
    "triangular-solve",
    _MODELS,
    symptom="Gated delta nets solve many small triangular systems, which the device takes one at a time.",
    devices="MPS",
    versions="transformers 5.27 and later",
    upstream="https://github.com/pytorch/pytorch/pull/196900",
)
def triangular_solve(module: Any, backend: Backend, patch: Patcher) -> None:
    _retire_unless_calls_are_dear(backend)
    absent_before("transformers", "5.27")
    if ".modeling_" not in module.__name__:
        return
    from ...ops.eager import is_plain
    from ...ops.replacing import Replacing
    from ...ops.triangular import Solver
    from ._functions import wrap, written_as

    def solving(original: Original, *arguments: Any, **options: Any) -> Any:
        if not is_plain(backend.device_type, *arguments[:1]):
            return original(*arguments, **options)
        with Replacing({module.torch.linalg.solve_triangular: Solver(backend.device_type)}):
            return original(*arguments, **options)

    for name in list(vars(module)):
        if (function := written_as(module, name)) and "solve_triangular" in function.__code__.co_names:
            wrap(module, name, solving, patch)
