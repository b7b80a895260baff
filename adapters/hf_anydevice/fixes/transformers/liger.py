"""Liger's main saving, in plain torch: a loss that never holds the logits of a whole batch."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix, is_older
from .. import _triton

if TYPE_CHECKING:
    from ...backends import Backend


def lacks_liger(settings: object, backend: Backend) -> bool:
    """Whether these are training arguments that ask for Liger, and cannot have it."""
    is_asked_for = getattr(settings, "__dict__", {}).get("use_liger_kernel")
    return bool(is_asked_for) and not _triton.serves("liger_kernel", backend.device_type)


@fix(
    "liger-loss",
    "transformers.trainer",
    prevents="errors",
    symptom="use_liger_kernel=True raises, since Liger's kernels need Triton.",
    upstream="https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/liger.py",
)
def liger_loss(trainer: Any, backend: Backend, patch: Patcher) -> None:
    if is_older("transformers", "5.2"):

        @patch.around(trainer.Trainer, "__init__")
        def build(original: Original, *arguments: Any, **options: Any) -> None:
            given = (*arguments, *options.values())
            if (settings := next((one for one in given if lacks_liger(one, backend)), None)) is None:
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

    def in_chunks(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        from ...memory.loss.head import Deferral

        with contextlib.ExitStack() as stack:
            Deferral(self, backend).hook(stack)
            return original(self, *arguments, **options)

    # Only where the model's outputs are thrown away. A `compute_loss` that calls the model gets real logits.
    @patch.around(trainer.Trainer, "compute_loss")
    def compute_loss(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        if lacks_liger(self.args, backend) and not options["return_outputs"]:
            return in_chunks(original, self, *arguments, **options)
        return original(self, *arguments, **options)

    @patch.around(trainer.Trainer, "prediction_step")
    def predict(
        original: Original, self: Any, model: Any, inputs: Any, only_loss: bool, **options: Any
    ) -> Any:
        from ...memory.loss.head import has_own_loss

        if lacks_liger(self.args, backend) and only_loss and not has_own_loss(self):
            return in_chunks(original, self, model, inputs, only_loss, **options)
        return original(self, model, inputs, only_loss, **options)

    @patch.around(trainer.Trainer, "compute_loss_context_manager")
    def around_the_loss(original: Original, self: Any) -> Any:
        if not lacks_liger(self.args, backend):
            return original(self)
        from ...attention.routing.running import current

        stack = contextlib.ExitStack()
        stack.enter_context(original(self))
        stack.enter_context(self.model.register_forward_pre_hook(_without_skip_logits, with_kwargs=True))
        # Liger counts on fused attention, so long calls run tiled.
        stack.callback(setattr, current, "record", current.record)
        current.record = dataclasses.replace(current.record, saves_memory=True)
        return stack


def _without_skip_logits(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Trainer adds this argument, which only Liger's own `forward` takes."""
    return arguments, {name: value for name, value in options.items() if name != "skip_logits"}
