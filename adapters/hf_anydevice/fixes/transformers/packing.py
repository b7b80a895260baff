"""Samples that share a row of the batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "packed-samples",
    "transformers.modeling_utils",
    symptom="Samples packed into one row, as by DataCollatorWithFlattening, see each other without a word.",
    devices="all",
    versions="all",
    upstream="https://github.com/huggingface/transformers/blob/main/src/transformers/masking_utils.py",
)
def packed_samples(modeling_utils: Any, backend: Backend, patch: Patcher) -> None:
    from ._packed_calls import keep_samples_apart

    device_type = backend.device_type
    keep_samples_apart(
        modeling_utils, patch, lambda model, device: device.type == device_type, ("sdpa", "eager")
    )
