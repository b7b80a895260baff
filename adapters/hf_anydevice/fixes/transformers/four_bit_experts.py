"""`load_in_4bit=True` for the experts of a mixture, which are parameters and no `Linear` layers."""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ... import _variables
from ..._messages import warn_once
from ...patching import Original, Patcher, fix
from . import SOURCE
from ._packed.serving import serve_packed_models

if TYPE_CHECKING:
    from ...backends import Backend
    from ._packed.four_bit_experts import FourBitExperts

_loading: ContextVar[FourBitExperts | None] = ContextVar("loading", default=None)


@fix(
    "4bit-experts",
    "transformers.modeling_utils",
    prevents="out of memory",
    symptom="A mixture of experts loaded in 4 bits keeps its experts whole, and so saves almost nothing.",
    upstream=f"{SOURCE}/integrations/bitsandbytes.py",
    releases={"transformers": ">=5.27", "bitsandbytes": ">=0.50"},
)
def four_bit_experts(modeling: Any, backend: Backend, patch: Patcher) -> None:
    import torch
    from transformers import core_model_loading
    from transformers.quantizers.auto import Bnb4BitHfQuantizer, HfQuantizer

    # For each quantizer, from the choice of its experts until they are loaded.
    chosen: weakref.WeakKeyDictionary[Any, FourBitExperts] = weakref.WeakKeyDictionary()

    @patch.around(Bnb4BitHfQuantizer, "_process_model_before_weight_loading")
    def choose(original: Original, self: Any, model: Any, device_map: Any, **options: Any) -> Any:
        result = original(self, model, device_map, **options)
        # FSDP shards only parameters, and whoever prepares for it asks for another type of storage.
        is_sharded = (
            self.quantization_config.bnb_4bit_quant_storage != torch.uint8 or modeling.is_fsdp_enabled()
        )
        is_on_device = not isinstance(device_map, dict) or any(map(backend.owns, device_map.values()))
        if backend.is_available() and is_on_device and not is_sharded:
            from ._packed.four_bit_experts import FourBitExperts

            experts = FourBitExperts(model, self)
            if experts.formats and _is_wanted(experts, self.pre_quantized, backend):
                chosen[self] = experts
        return result

    @patch.around(HfQuantizer, "param_element_size")
    def size(original: Original, self: Any, model: Any, name: str, weight: Any) -> float:
        form = chosen[self].formats.get(name) if self in chosen else None
        return original(self, model, name, weight) if form is None else form.bytes_a_value()

    @patch.around(modeling.PreTrainedModel, "_load_pretrained_model")
    def load(original: Original, model: Any, tensors: Any, paths: Any, config: Any, **options: Any) -> Any:
        experts = None if config.hf_quantizer is None else chosen.pop(config.hf_quantizer, None)
        if experts is None or config.device_mesh is not None:
            return original(model, tensors, paths, config, **options)
        token = _loading.set(experts)
        try:
            result = original(model, tensors, paths, config, **options)
        finally:
            _loading.reset(token)
        if experts.install():
            serve_packed_models(modeling, patch)
            warn_once(
                "the experts are quantized to 4 bits too. "
                "To keep them whole, as transformers does, set HF_ANYDEVICE_PACKED=0."
            )
        return result

    # Threads would read all the experts onto the device before the first are packed.
    @patch.around(core_model_loading, "spawn_materialize")
    def read(original: Original, threads: Any, *rest: Any, **options: Any) -> Any:
        return original(None if _loading.get() else threads, *rest, **options)

    @patch.around(core_model_loading, "set_param_for_module")
    def put(original: Original, model: Any, name: str, value: Any, *rest: Any) -> Any:
        if (experts := _loading.get()) and backend.owns(getattr(value, "device", None)):
            with torch.no_grad():
                value = experts.take(name, value)
        return original(model, name, value, *rest)

    @patch.around(Bnb4BitHfQuantizer, "_dequantize")
    def expand(original: Original, self: Any, model: Any, dtype: Any = None) -> Any:
        from ...memory.packed import layers

        for layer in layers.packed_layers(model):
            layers.unpack(layer.to(dtype))
        return original(self, model, dtype=dtype)


def _is_wanted(experts: FourBitExperts, is_quantized_already: bool, backend: Backend) -> bool:
    """A checkpoint in 4 bits holds its experts whole. They keep those values unless they would not fit."""
    memory = backend.memory() if is_quantized_already else None
    is_too_large = memory is not None and experts.expanded_bytes() > memory.total / 2
    return _variables.keeps_weights_packed(default=is_too_large or not is_quantized_already)
