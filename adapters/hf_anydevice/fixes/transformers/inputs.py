"""What a processor returns, on its way to the device."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import REFUSES_FLOAT64

if TYPE_CHECKING:
    from ...backends import Backend

_BATCHES = {
    "transformers.feature_extraction_utils": "BatchFeature",
    "transformers.tokenization_utils_base": "BatchEncoding",
}
# Each calls itself down to a single tensor.
_MOVERS = {
    "transformers.pipelines.base": ("Pipeline", "_ensure_tensor_on_device"),
    "transformers.trainer": ("Trainer", "_prepare_input"),
}


@fix(
    "float64-inputs",
    *_BATCHES,
    *_MOVERS,
    "accelerate.utils.operations",
    prevents="errors",
    symptom="A batch that holds float64, as SAM's processor returns, cannot be moved to the device.",
    upstream="https://github.com/huggingface/transformers/issues/28334",
    when=[REFUSES_FLOAT64],
)
def float64_inputs(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops.narrowing import narrowed, when_refused

    def move_batch(original: Original, batch: Any, *arguments: Any, **options: Any) -> Any:
        trial = copy.copy(batch)  # so that a move which fails again loses no digits
        trial.data = narrowed(batch.data, backend)
        batch.data = original(trial, *arguments, **options).data
        return batch

    def move_tensor(original: Original, tensor: Any, *arguments: Any, **options: Any) -> Any:
        return original(narrowed(tensor, backend), *arguments, **options)

    def move_for(original: Original, owner: Any, tensor: Any, *arguments: Any) -> Any:
        return original(owner, narrowed(tensor, backend), *arguments)

    if module.__name__ in _BATCHES:
        patch.around(getattr(module, _BATCHES[module.__name__]), "to")(when_refused(move_batch))
    elif module.__name__ in _MOVERS:
        owner, method = _MOVERS[module.__name__]
        patch.around(getattr(module, owner), method)(when_refused(move_for))
    else:
        patch.around(module, "send_to_device")(when_refused(move_tensor))
