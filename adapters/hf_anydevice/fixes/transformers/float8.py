"""Checkpoints that hold float8, on a device that cannot convert it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Condition, Original, Patcher, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "float8-loading",
    "transformers.modeling_utils",
    prevents="errors",
    symptom="A checkpoint that holds float8 raises when it is loaded onto the device.",
    upstream=f"{SOURCE}/core_model_loading.py",
    when=[Condition(lambda backend: not backend.converts_float8, "this device converts float8")],
    releases={"transformers": ">=5.27"},
)
def float8_loading(_: Any, backend: Backend, patch: Patcher) -> None:
    from transformers import core_model_loading
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    @patch.around(core_model_loading, "_materialize_copy")
    def cast_on_the_host(original: Original, tensor: Any, device: Any = None, dtype: Any = None) -> Any:
        tensor = tensor[...]
        if dtype is not None and tensor.is_floating_point() and tensor.element_size() == 1 != dtype.itemsize:
            tensor = tensor.cpu().to(dtype)
        return original(tensor, device=device, dtype=dtype)

    @patch.around(FineGrainedFP8HfQuantizer, "update_weight_conversions")
    def expand_on_the_host(original: Original, self: Any, conversions: Any, model: Any) -> Any:
        conversions = original(self, conversions, model)
        for conversion in conversions:
            if self in (getattr(op, "hf_quantizer", None) for op in getattr(conversion, "operations", ())):
                conversion.force_cpu = True
        return conversions
