"""The workers of sentence-transformers' trainers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Condition, Original, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "sentence-transformers-workers",
    "sentence_transformers.base.trainer",
    prevents="errors",
    symptom="With dataloader_num_workers, no worker starts, since the model cannot be sent to one.",
    upstream="https://github.com/huggingface/sentence-transformers/issues/3014",
    when=[Condition(lambda backend: backend.name == "mps", "transformers forks workers only on a Mac")],
    releases={"sentence_transformers": ">=5.4"},
)
def forked_workers(trainers: Any, backend: Backend, patch: Patcher) -> None:
    """transformers has its workers forked for this reason. These trainers do not pass that setting on."""

    @patch.around(trainers.BaseTrainer, "_build_dataloader")
    def build(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        loader = original(self, *arguments, **options)
        holder = getattr(getattr(loader.collate_fn, "preprocess_fn", None), "__self__", None)
        holds_model = backend.owns(getattr(holder, "device", None))
        wants_fork = getattr(self.args, "dataloader_multiprocessing_context", None) == "fork"
        if holds_model and wants_fork and loader.num_workers and loader.multiprocessing_context is None:
            loader.multiprocessing_context = "fork"
        return loader
