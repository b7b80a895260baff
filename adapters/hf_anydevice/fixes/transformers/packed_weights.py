"""FP8 and MXFP4 checkpoints keep their size where transformers has no kernel for them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ... import _variables
from ..._messages import warn_once
from ...patching import Original, Patcher, fix
from .. import _triton
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

_LACKS_KERNELS, _STAYS_PACKED = "_hf_anydevice_lacks_kernels", "_hf_anydevice_stays_packed"


@fix(
    "fp8-packed",
    "transformers.quantizers.quantizer_finegrained_fp8",
    symptom="An FP8 checkpoint raises, or is expanded on load to twice its size.",
    upstream=f"{SOURCE}/quantizers/quantizer_finegrained_fp8.py",
    releases={"transformers": ">=5.27"},
)
def fp8_packed(module: Any, backend: Backend, patch: Patcher) -> None:

    # What is then moved to the device is bytes, or expanded: never float8.
    @patch.around(module.FineGrainedFP8HfQuantizer, "update_weight_conversions")
    def on_the_host(original: Original, self: Any, conversions: Any, model: Any) -> Any:
        conversions = original(self, conversions, model)
        for conversion in () if backend.converts_float8 else conversions:
            if self in (getattr(op, "hf_quantizer", None) for op in getattr(conversion, "operations", ())):
                conversion.force_cpu = True
        return conversions

    _keep_packed(module, module.FineGrainedFP8HfQuantizer, "FP8", backend, patch)


@fix(
    "mxfp4-packed",
    "transformers.quantizers.quantizer_mxfp4",
    symptom="An MXFP4 checkpoint is expanded on load to four times its size.",
    upstream=f"{SOURCE}/quantizers/quantizer_mxfp4.py",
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

    @patch.around(quantizer, "_process_model_before_weight_loading")
    def decide(original: Original, self: Any, model: Any, **options: Any) -> Any:
        if vars(self).pop(_LACKS_KERNELS, False) and _stays_packed(model, options["device_map"], backend):
            take_over_loading()
            setattr(self, _STAYS_PACKED, True)
            warn_once(
                f"the {name} weights stay packed to save memory, and each is expanded as it is used. "
                "If the expanded model fits, it is faster: set HF_ANYDEVICE_PACKED=0."
            )
        return original(self, model, **options)

    @patch.around(quantizer, "validate_environment")
    def look_for_kernels(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        config = self.quantization_config
        if config.dequantize or not self.pre_quantized or not backend.is_available():
            return original(self, *arguments, **options)
        # transformers would take a Radeon's gfx number for NVIDIA's compute capability.
        if _triton.serves("kernels", backend.device_type) and (name != "FP8" or backend.has_fp8_hardware()):
            original(self, *arguments, **options)
            if not config.dequantize:
                return None
        config.dequantize = vars(self)[_LACKS_KERNELS] = True

    # Device maps and the allocator's warm-up go by this.
    @patch.around(module.HfQuantizer, "param_element_size")
    def packed_size(original: Original, self: Any, model: Any, name: str, weight: Any) -> float:
        is_ours = isinstance(self, quantizer) and hasattr(self, _STAYS_PACKED)
        size = is_ours and take_over_loading().element_size(self, model, name, weight)
        return size or original(self, model, name, weight)


def _stays_packed(model: Any, device_map: Any, backend: Backend) -> bool:
    if isinstance(device_map, dict) and not any(map(backend.owns, device_map.values())):
        return False
    memory, expanded = backend.memory(), sum(weight.nbytes for weight in model.parameters())
    return _variables.keeps_weights_packed(default=memory is not None and expanded > memory.total / 2)
