"""The fix that keeps packed samples apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Patcher, absent_before, fix

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "packed-samples",
    "transformers.modeling_utils",
    "transformers.masking_utils",
    "transformers.generation.utils",
    prevents="wrong results",
    symptom="Samples packed into one row, as by DataCollatorWithFlattening, see each other without a word.",
    upstream="https://github.com/huggingface/transformers/blob/main/src/transformers/masking_utils.py",
)
def packed_samples(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...attention.packing import forward

    if module.__name__.endswith("modeling_utils"):
        device_type = backend.device_type
        forward.keep_samples_apart(module, patch, lambda _, device: device.type == device_type)
    elif module.__name__.endswith("masking_utils"):
        absent_before("transformers", "4.53")
        forward.separate_in_masks(module, patch)
    else:
        patch.around(module.GenerationMixin, "generate")(forward.without_packing)
