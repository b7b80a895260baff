"""Liger's main saving, in plain torch: a loss that never holds the logits of a whole batch."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix, is_older
from .. import _triton

if TYPE_CHECKING:
    from ...backends import Backend


def stands_in(settings: object, backend: Backend) -> bool:
    """Whether these are training arguments that ask for Liger, and cannot have it."""
    is_asked_for = getattr(settings, "__dict__", {}).get("use_liger_kernel")
    return bool(is_asked_for) and not _triton.serves("liger_kernel", backend.device_type)


@fix(
    "liger-loss",
    "transformers.trainer",
    symptom="use_liger_kernel=True raises, since Liger's kernels need Triton.",
    upstream="https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/liger.py",
)
def liger_loss(trainer: Any, backend: Backend, patch: Patcher) -> None:
    if is_older("transformers", "5.2"):

        @patch.around(trainer.Trainer, "__init__")
        def build(original: Original, *arguments: Any, **options: Any) -> None:
            given = (*arguments, *options.values())
            if (settings := next((one for one in given if stands_in(one, backend)), None)) is None:
                return original(*arguments, **options)
            settings.use_liger_kernel = False
            try:
                return original(*arguments, **options)
            finally:
                settings.use_liger_kernel = True
    else:

        @patch.around(trainer, "apply_liger_kernel")
        def apply(original: Original, model: Any, kernel_config: Any) -> None:
            if _triton.serves("liger_kernel", backend.device_type):
                original(model, kernel_config)

    @patch.around(trainer.Trainer, "compute_loss_context_manager")
    def around_the_loss(original: Original, self: Any) -> Any:
        if not stands_in(self.args, backend):
            return original(self)
        from ...memory.loss.head import Deferral

        stack = contextlib.ExitStack()
        stack.enter_context(original(self))
        Deferral(self, backend).hook(stack)
        return stack

    # Liger counts on a fused attention kernel. A checkpoint attends again, so this spans the backward pass.
    @patch.around(trainer.Trainer, "training_step")
    def without_whole_scores(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        if not stands_in(self.args, backend):
            return original(self, *arguments, **options)
        from ...attention.routing import reasons

        reasons["liger-loss"] = backend.device_type
        try:
            return original(self, *arguments, **options)
        finally:
            reasons.pop("liger-loss", None)
