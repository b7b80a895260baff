"""trl on a torch that was built without torch.distributed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Patcher, fix
from .._conditions import NO_DISTRIBUTED
from .._sharding import TENSOR, serve_imports

if TYPE_CHECKING:
    from ...backends import Backend


class _With:
    """A module with further names."""

    def __init__(self, module: object, **names: object) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@fix(
    "trl-without-distributed",
    "trl",
    "trl.trainer.*",
    prevents="errors",
    symptom="trl's trainers cannot be imported, and `trl sft` does not start.",
    upstream="https://github.com/huggingface/trl/blob/main/trl/models/utils.py",
    when=[NO_DISTRIBUTED],
)
def without_distributed(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "trl":
        serve_imports("trl", patch)
    elif module.__name__ == "trl.trainer.distillation_trainer":  # it names DTensor without importing it
        torch = module.torch
        patch.set(module, "torch", _With(torch, distributed=_With(torch.distributed, tensor=TENSOR)))
