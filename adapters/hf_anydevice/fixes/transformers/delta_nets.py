"""The layers of linear attention that Qwen3.5 and its kin have, where their CUDA kernels are missing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import COMPILES_EACH_SHAPE
from .._modules import wrap_function

if TYPE_CHECKING:
    from ...backends import Backend

_CHUNKED_RULE = "torch_chunk_gated_delta_rule"


@fix(
    "triangular-solve",
    "transformers.models.*",
    prevents="slowness",
    symptom="Gated delta nets solve many small triangular systems, which the device takes one at a time.",
    upstream="https://github.com/pytorch/pytorch/pull/196900",
    when=[COMPILES_EACH_SHAPE],
    releases={"transformers": ">=5.27", "torch": "<2.15"},
)
def triangular_solve(module: Any, backend: Backend, patch: Patcher) -> None:
    if _CHUNKED_RULE not in vars(module):
        return
    from ...ops.eager import is_plain
    from ...ops.replacing import Replacing
    from ...ops.triangular import Solver

    def solving(original: Original, query: Any, *arguments: Any, **options: Any) -> Any:
        if not is_plain(backend.device_type, query):
            return original(query, *arguments, **options)
        with Replacing({module.torch.linalg.solve_triangular: Solver(backend.device_type)}):
            return original(query, *arguments, **options)

    wrap_function(module, _CHUNKED_RULE, solving, patch)
