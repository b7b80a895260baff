"""The graphs that the device compiles for each shape, and never drops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import COMPILES_EACH_SHAPE

if TYPE_CHECKING:
    from ...backends import Backend

# 315 shapes of batch held 13.7 GB in the report that the fix names.
_BYTES_A_SHAPE = 44 * 10**6
_SHARE_OF_MEMORY = 0.25
_FEWEST_SHAPES = 32


@fix(
    "bounded-graph-cache",
    "transformers.trainer",
    prevents="out of memory",
    symptom="On text of varied length, the graphs compiled for each shape fill the machine's memory.",
    upstream="https://github.com/pytorch/pytorch/pull/181485",
    when=[COMPILES_EACH_SHAPE],
    releases={"torch": ">=2.13"},
)
def bounded_graph_cache(trainer: Any, backend: Backend, patch: Patcher) -> None:
    shapes: set[object] = set()

    @patch.around(trainer.Trainer, "_prepare_inputs")
    def prepare(original: Original, self: Any, inputs: Any) -> Any:
        args = self.args
        if isinstance(inputs, Mapping) and args.torch_empty_cache_steps is None and backend.owns(args.device):
            shape = tuple(getattr(value, "shape", None) for value in inputs.values())
            if shape not in shapes and len(shapes) >= _FEWEST_SHAPES:
                room = (backend.total_memory(args.device) or 0) * _SHARE_OF_MEMORY
                if len(shapes) * _BYTES_A_SHAPE >= room:
                    backend.drop_graphs()
                    shapes.clear()
            shapes.add(shape)
        return original(self, inputs)
