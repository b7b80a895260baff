"""Training on a torch that was built without torch.distributed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, absent_before, fix, mended_in
from .._conditions import NO_DISTRIBUTED
from .._sharding import serve_imports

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


@fix(
    "generation-without-distributed",
    "transformers",
    "transformers.integrations.fsdp",
    prevents="errors",
    symptom="Seq2SeqTrainer cannot be imported, and in the oldest releases `generate` raises.",
    upstream="https://github.com/huggingface/transformers/pull/44507",
    when=[NO_DISTRIBUTED],
    releases={"transformers": "<5.4"},
)
def generation_without_distributed(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "transformers":
        serve_imports("transformers.trainer_seq2seq", patch)
    else:
        patch.around(module, "is_fsdp_managed_module")(lambda original, module: False)
