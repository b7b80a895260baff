"""A note on an out-of-memory error: what holds the memory, and which switch would save the most."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from ..._messages import add_note
from ...patching import Original, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend

_ENTRIES = {
    "transformers.trainer": ("Trainer", "train", "evaluation_loop"),
    "transformers.generation.utils": ("GenerationMixin", "generate"),
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained"),
}


@fix(
    "out-of-memory-note",
    *_ENTRIES,
    symptom="An out-of-memory error does not say what holds the memory, or what to change.",
    upstream="https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py",
)
def out_of_memory_note(module: Any, backend: Backend, patch: Patcher) -> None:
    def explain(error: BaseException) -> None:
        with contextlib.suppress(Exception):  # nothing may take the place of the user's error
            is_explained = any("hf-anydevice" in note for note in getattr(error, "__notes__", ()))
            if backend.is_out_of_memory(error) and not is_explained:
                from ._holders import account

                if text := account(error, backend):
                    add_note(error, text)

    def explaining(original: Original, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except RuntimeError as error:
            explain(error)
            raise

    owner, *methods = _ENTRIES[module.__name__]
    for method in methods:
        patch.around(getattr(module, owner), method)(explaining)

    if owner == "PreTrainedModel":  # for a loop of the user's own
        report = sys.excepthook

        def explain_and_report(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            explain(error)
            report(kind, error, traceback)

        patch.set(sys, "excepthook", explain_and_report)
