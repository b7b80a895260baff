"""FP8 and MXFP4 checkpoints keep their size where transformers has no kernel for them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Original, Patcher, fix
from .. import _triton

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/quantizers"
_STAYS_PACKED = "_hf_anydevice_stays_packed"


@fix(
    "fp8-packed",
    "transformers.quantizers.quantizer_finegrained_fp8",
    symptom="An FP8 checkpoint raises, or is expanded on load to twice its size.",
    upstream=f"{_SOURCE}/quantizer_finegrained_fp8.py",
    releases={"transformers": ">=5.27"},
)
def fp8_packed(module: Any, backend: Backend, patch: Patcher) -> None:
    _convert_on_the_host(module.FineGrainedFP8HfQuantizer, backend, patch)
    _keep_packed(module, module.FineGrainedFP8HfQuantizer, "FP8", backend, patch)


@fix(
    "mxfp4-packed",
    "transformers.quantizers.quantizer_mxfp4",
    symptom="An MXFP4 checkpoint is expanded on load to four times its size.",
    upstream=f"{_SOURCE}/quantizer_mxfp4.py",
    releases={"transformers": ">=5.27"},
)
def mxfp4_packed(module: Any, backend: Backend, patch: Patcher) -> None:
    _keep_packed(module, module.Mxfp4HfQuantizer, "MXFP4", backend, patch)


def _keep_packed(module: Any, quantizer: Any, name: str, backend: Backend, patch: Patcher) -> None:
    @functools.cache
    def take_over_loading() -> Any:
        """At the first such checkpoint, since transformers imports that code no sooner."""
        from ...memory.packed.formats import FORMATS

        FORMATS[name].take_over_loading(lambda quantizer: hasattr(quantizer, _STAYS_PACKED), patch)
        return FORMATS[name]

    @patch.around(quantizer, "validate_environment")
    def decide(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        config = self.quantization_config
        if config.dequantize or not self.pre_quantized or not backend.is_available():
            return original(self, *arguments, **options)
        has_kernels = _triton.serves("kernels", backend.device_type)
        if has_kernels:
            original(self, *arguments, **options)  # which may yet find the card too old
        if config.dequantize or not has_kernels:
            config.dequantize = True
            take_over_loading()
            setattr(self, _STAYS_PACKED, True)
            warn_once(
                f"{backend.name} has no {name} kernels here, so the weights stay packed on the device and "
                "each is expanded as it is used. For speed in place of memory, load with "
                f"`quantization_config={type(config).__name__}(dequantize=True)`."
            )

    # Device maps and the allocator's warm-up go by this.
    @patch.around(module.HfQuantizer, "param_element_size")
    def packed_size(original: Original, self: Any, model: Any, name: str, weight: Any) -> float:
        is_ours = isinstance(self, quantizer) and hasattr(self, _STAYS_PACKED)
        size = is_ours and take_over_loading().element_size(self, model, name, weight)
        return size or original(self, model, name, weight)


def _convert_on_the_host(quantizer: Any, backend: Backend, patch: Patcher) -> None:
    """What is then moved to the device is bytes, or expanded: never float8."""

    @patch.around(quantizer, "update_weight_conversions")
    def on_the_host(original: Original, self: Any, conversions: Any, model: Any) -> Any:
        conversions = original(self, conversions, model)
        for conversion in () if backend.converts_float8 else conversions:
            if any(
                getattr(step, "hf_quantizer", None) is self for step in getattr(conversion, "operations", ())
            ):
                conversion.force_cpu = True
        return conversions
