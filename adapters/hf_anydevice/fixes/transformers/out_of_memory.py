"""A note on an out-of-memory error: what holds the memory, and which switch would save the most."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ..._messages import add_note
from ...patching import Original, Patcher, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# Each is handed the trainer or the model. The innermost to fail writes the note, since it also has the batch.
_ENTRIES = {
    "transformers.trainer": ("Trainer", "train", "training_step", "evaluation_loop"),
    "transformers.generation.utils": ("GenerationMixin", "generate"),
    "transformers.modeling_utils": ("PreTrainedModel", "_load_pretrained_model"),
}


@fix(
    "out-of-memory-note",
    *_ENTRIES,
    prevents="confusion",
    symptom="An out-of-memory error does not say what holds the memory, or what to change.",
    upstream=f"{SOURCE}/trainer.py",
)
def out_of_memory_note(module: Any, backend: Backend, patch: Patcher) -> None:
    def explaining(original: Original, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except RuntimeError as error:
            is_explained = any("hf-anydevice" in note for note in getattr(error, "__notes__", ()))
            if backend.is_out_of_memory(error) and not is_explained:
                with contextlib.suppress(Exception):  # nothing may take the place of the user's error
                    from ._holders import account

                    add_note(error, account(arguments, backend))
            raise

    owner, *methods = _ENTRIES[module.__name__]
    for method in methods:
        patch.around(getattr(module, owner), method)(explaining)
