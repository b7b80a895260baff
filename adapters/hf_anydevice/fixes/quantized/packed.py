"""FP8 and MXFP4 checkpoints keep their size where transformers has no kernel for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Original, Patcher, absent_before, fix
from .. import _triton

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/quantizers"
_OLDEST = "5.27"
_STAYS_PACKED = "_hf_anydevice_stays_packed"


@fix(
    "fp8-packed",
    "transformers.quantizers.quantizer_finegrained_fp8",
    "transformers.integrations.finegrained_fp8",
    symptom="An FP8 checkpoint raises, or is expanded on load to twice its size.",
    devices="all, where Triton or the kernels package is missing",
    versions=f"transformers {_OLDEST} and later",
    upstream=f"{_SOURCE}/quantizer_finegrained_fp8.py",
)
def fp8_packed(module: Any, backend: Backend, patch: Patcher) -> None:
    absent_before("transformers", _OLDEST)
    if ".quantizers." in module.__name__:
        _convert_on_the_host(module.FineGrainedFP8HfQuantizer, backend, patch)
        return _keep_packed(module.FineGrainedFP8HfQuantizer, "FP8", _fp8_bytes, backend, patch)
    from . import _formats

    @patch.around(module.Fp8Dequantize, "_dequantize_one")
    def pack(original: Original, self: Any, values: Any, scales: Any, output_dtype: Any) -> Any:
        dequantize = functools.partial(original, self)
        if output_dtype and hasattr(self.hf_quantizer, _STAYS_PACKED) and _formats.is_fp8(values, scales):
            return _formats.fp8(dequantize, values, scales, output_dtype)
        return dequantize(values, scales, output_dtype=output_dtype)


@fix(
    "mxfp4-packed",
    "transformers.quantizers.quantizer_mxfp4",
    "transformers.integrations.mxfp4",
    symptom="An MXFP4 checkpoint is expanded on load to four times its size.",
    devices="all, where Triton or the kernels package is missing",
    versions=f"transformers {_OLDEST} and later",
    upstream=f"{_SOURCE}/quantizer_mxfp4.py",
)
def mxfp4_packed(module: Any, backend: Backend, patch: Patcher) -> None:
    absent_before("transformers", _OLDEST)
    if ".quantizers." in module.__name__:
        return _keep_packed(module.Mxfp4HfQuantizer, "MXFP4", _mxfp4_bytes, backend, patch)
    from . import _formats

    @patch.around(module.Mxfp4Dequantize, "convert")
    def pack(original: Original, self: Any, inputs: dict[str, Any], **options: Any) -> Any:
        if not hasattr(self.hf_quantizer, _STAYS_PACKED):
            return original(self, inputs, **options)
        name = options["full_layer_name"]
        parts = (inputs[f"{name.rpartition('.')[2]}_{part}"] for part in ("blocks", "scales"))
        blocks, scales = (part[0] if isinstance(part, list) else part for part in parts)
        dtype = options["model"].get_parameter(name).dtype
        return {name: _formats.mxfp4(module.convert_moe_packed_tensors, blocks, scales, dtype)}


def _keep_packed(
    quantizer: Any, name: str, element_size: Callable[..., float | None], backend: Backend, patch: Patcher
) -> None:
    @patch.around(quantizer, "validate_environment")
    def decide(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        config = self.quantization_config
        has_kernels = _triton.serves("kernels", backend.device_type)
        if config.dequantize or not self.pre_quantized or not backend.is_available():
            return original(self, *arguments, **options)
        if has_kernels:
            original(self, *arguments, **options)  # which may yet find the card too old
        if config.dequantize or not has_kernels:
            config.dequantize = True
            setattr(self, _STAYS_PACKED, True)
            warn_once(
                f"{backend.name} has no {name} kernels here, so the weights stay packed on the device and "
                "each is expanded as it is used. For speed in place of memory, load with "
                f"`quantization_config={type(config).__name__}(dequantize=True)`."
            )

    # Device maps and the allocator's warm-up go by this.
    @patch.around(quantizer, "param_element_size")
    def packed_size(original: Original, self: Any, model: Any, name: str, weight: Any) -> float:
        size = element_size(self, model, name, weight) if hasattr(self, _STAYS_PACKED) else None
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


def _fp8_bytes(quantizer: Any, model: Any, name: str, weight: Any) -> float | None:
    import torch
    from transformers.quantizers.quantizers_utils import should_convert_module

    owner = name.rpartition(".")[0]
    is_matrix = weight.ndim == 2 and isinstance(model.get_submodule(owner), torch.nn.Linear)
    is_experts = weight.ndim == 3 and owner.endswith("experts")
    return (
        1
        if (is_matrix or is_experts) and should_convert_module(owner, quantizer.modules_to_not_convert)
        else None
    )


def _mxfp4_bytes(quantizer: Any, model: Any, name: str, weight: Any) -> float | None:
    return 17 / 32 if name.endswith(("experts.gate_up_proj", "experts.down_proj")) else None
