"""Training on a torch that was built without torch.distributed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, absent_before, fix, mended_in
from .._conditions import NO_DISTRIBUTED

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "no-sharded-tensors",
    "transformers.trainer_optimizer",
    "accelerate.utils.other",
    prevents="errors",
    symptom="Trainer raises ModuleNotFoundError as it looks for sharded tensors.",
    upstream="https://github.com/huggingface/accelerate/issues/4249",
    when=[NO_DISTRIBUTED],
)
def no_sharded_tensors(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__.startswith("accelerate"):
        absent_before("accelerate", "1.15")
        mended_in("accelerate", "1.16")
        search = "model_has_dtensor"
    else:
        absent_before("transformers", "5.17")
        search = "has_mixed_dtensor"

    @patch.around(module, search)
    def finds_none(original: Original, *arguments: Any, **options: Any) -> bool:
        return False
