"""LoRA on packed layers, which would be expanded for good if peft asked them for their weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend

# These ways to start an adapter neither read nor change the layer's weight.
_BLIND_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@fix(
    "packed-adapters",
    "peft.tuners.lora.model",
    prevents="out of memory",
    symptom="Adding LoRA to a packed model expands each layer that it adapts.",
    upstream="https://github.com/huggingface/peft/blob/v0.22.0/src/peft/tuners/tuners_utils.py",
    releases={"transformers": ">=5.27", "peft": ">=0.22"},
)
def packed_adapters(lora: Any, backend: Backend, patch: Patcher) -> None:
    from peft.tuners import tuners_utils
    from peft.tuners.lora.layer import ParamWrapper
    from peft.utils import integrations, other

    from ...memory.packed import layers

    @patch.around(tuners_utils.BaseTuner, "inject_adapter")
    def inject(original: Original, self: Any, model: Any, adapter_name: str, **options: Any) -> Any:
        config = self.peft_config[adapter_name]
        is_blind = (
            type(self) is lora.LoraModel
            and config.init_lora_weights in _BLIND_STARTS
            and getattr(config, "kasa_config", None) is None
        )
        with layers.lending(layers.packed_layers(model) if is_blind else []):
            return original(self, model, adapter_name, **options)

    @patch.around(tuners_utils.BaseTunerLayer, "_get_base_layer_device_and_dtype")
    def place(original: Original, self: Any, base_layer: Any) -> Any:
        with layers.lending([base_layer] if isinstance(base_layer, layers.Packed) else []):
            return original(self, base_layer)

    # `modules_to_save` and `trainable_token_indices` train the layer itself.
    @patch.around(other.AuxiliaryTrainingWrapper, "__init__")
    def expand(original: Original, self: Any, module: Any, *rest: Any, **options: Any) -> None:
        for layer in layers.packed_layers(module):
            layers.unpack(layer)
        original(self, module, *rest, **options)

    # DoRA reads the weight in each call.
    @patch.around(integrations, "dequantize_module_weight")
    def read(original: Original, module: Any) -> Any:
        return module.matrix("weight").values() if isinstance(module, layers.Packed) else original(module)

    def packed_experts(wrapper: Any) -> Any:
        layer = wrapper.get_base_layer()
        return (
            layer
            if isinstance(layer, layers.PackedExperts) and wrapper.parameter_name in layer.packed_names
            else None
        )

    @patch.around(ParamWrapper, "get_param")
    def describe(original: Original, self: Any) -> Any:
        layer = packed_experts(self)
        return original(self) if layer is None else layer.matrix(self.parameter_name).placeholder()

    # peft would add the adapter to the weights of all the experts.
    @patch.around(ParamWrapper, "_activate_lora")
    def activate(original: Original, self: Any, adapters: list[str]) -> Any:
        if (layer := packed_experts(self)) is None:
            return original(self, adapters)
        factors = (self.get_delta_factors(name) for name in adapters if name in self.lora_A)
        return layers.adapted([layers.LowRank(layer, self.parameter_name, *each) for each in factors])
