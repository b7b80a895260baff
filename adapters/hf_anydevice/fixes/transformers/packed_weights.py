"""Quantized checkpoints that stay packed on the device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .. import _triton
from . import SOURCE
from ._packed import choice
from ._packed.gguf_choice import take_gguf
from ._packed.serving import serve_packed_models

if TYPE_CHECKING:
    from ...backends import Backend

# Our name in transformers' registry.
_METHOD = "anydevice-packed"


@fix(
    "packed-checkpoints",
    "transformers.modeling_utils",
    prevents="out of memory",
    symptom="An MLX, AWQ or GPTQ checkpoint is refused, and one in GGUF, compressed-tensors, FP8 or MXFP4 "
    "is expanded to several times its size.",
    upstream=f"{SOURCE}/quantizers/auto.py",
    releases={"transformers": ">=5.27"},
)
def packed_checkpoints(modeling: Any, backend: Backend, patch: Patcher) -> None:
    from transformers.quantizers import auto

    @functools.cache
    def ours() -> Any:
        """Nothing more is imported or wrapped until a checkpoint needs it."""
        from ._packed import quantizer

        patch.set_item(auto.AUTO_QUANTIZER_MAPPING, _METHOD, quantizer.PackedQuantizer)
        patch.set_item(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, _METHOD, quantizer.PackedConfig)
        serve_packed_models(modeling, patch)
        return quantizer

    def new_quantizer(request: choice.Request, stays_packed: bool = True) -> Any:
        return ours().PackedQuantizer(
            ours().PackedConfig(_METHOD, request.kind, request.settings, stays_packed)
        )

    @patch.around(auto, "get_hf_quantizer")
    def choose(
        original: Original, config: Any, asked: Any, device_map: Any, *rest: Any, **options: Any
    ) -> Any:
        request = choice.read_request(config, asked, device_map, options.get("gguf_file"))
        if request is None or not backend.is_available():
            return original(config, asked, device_map, *rest, **options)
        if choice.is_refused_by_stock(request, backend):
            ours()
            stays_packed = choice.packs_what_stock_refuses(request)
            fields = {"kind": request.kind, "settings": request.settings, "stays_packed": stays_packed}
            config.quantization_config = {"quant_method": _METHOD, **fields}
            return original(config, None, device_map, *rest, **options)
        quantizer, config, device_map = original(config, asked, device_map, *rest, **options)
        has_kernels = request.kind in ("awq", "gptq") or (
            request.kind.endswith(("fp8", "fp4")) and not quantizer.quantization_config.dequantize
        )
        if not has_kernels:
            setattr(quantizer, choice.CANDIDATE, request._replace(device_map=device_map))
        return quantizer, config, device_map

    # Whether the expanded model would fit is known only now, when transformers already holds its quantizer.
    @patch.around(auto.HfQuantizer, "preprocess_model")
    def take_if_large(original: Original, self: Any, model: Any, **options: Any) -> Any:
        if (request := vars(self).pop(choice.CANDIDATE, None)) is None:
            return original(self, model, **options)
        from ...memory.packed.files import check_safetensors

        paths = options.get("checkpoint_files") or []
        for path in (path for path in paths if path.endswith(".safetensors")):
            check_safetensors(path)
        is_wanted = paths and choice.packs_what_stock_loads(request, choice.expanded_size(model), backend)
        if is_wanted and choice.prepares(quantizer := new_quantizer(request), model, paths):
            return choice.become(self, quantizer)
        return original(self, model, **options)

    @patch.around(modeling.PreTrainedModel, "_load_pretrained_model")
    def load(
        original: Original, model: Any, tensors: Any, paths: Any, load_config: Any, **options: Any
    ) -> Any:
        quantizer = load_config.hf_quantizer
        # Plain float8 is not declared anywhere: only the files show it.
        if (
            quantizer is None
            and tensors is None
            and load_config.device_mesh is None
            and choice.holds_float8(paths)
        ):
            request = choice.Request("float8", {}, load_config.dtype.itemsize == 1, load_config.device_map)
            is_wanted = backend.is_available() and choice.packs_what_stock_loads(
                request, choice.expanded_size(model), backend
            )
            if is_wanted and choice.prepares(candidate := new_quantizer(request), model, paths):
                model.hf_quantizer = quantizer = candidate
        if getattr(quantizer, "plan", None) is None:
            return original(model, tensors, paths, load_config, **options)
        return quantizer.load(original, model, load_config, **options)

    _look_for_kernels(auto, backend, patch)
    take_gguf(auto.GgufHfQuantizer, new_quantizer, backend, patch)


def _look_for_kernels(auto: Any, backend: Backend, patch: Patcher) -> None:
    def validate(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        # transformers would take a Radeon's gfx number for NVIDIA's compute capability.
        if self.pre_quantized and backend.is_available():
            has_hardware = isinstance(self, auto.Mxfp4HfQuantizer) or backend.has_fp8_hardware()
            if not (has_hardware and _triton.serves("kernels", backend.device_type)):
                self.quantization_config.dequantize = True
        original(self, *arguments, **options)

    for quantizer in (auto.FineGrainedFP8HfQuantizer, auto.Mxfp4HfQuantizer):
        patch.around(quantizer, "validate_environment")(validate)
