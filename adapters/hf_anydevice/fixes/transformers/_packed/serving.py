"""Lets transformers finish loading, offload, save and train a model that has packed layers."""

from __future__ import annotations

from typing import Any

from ...._messages import warn_once
from ....patching import Original, Patcher

_served: dict[Any, bool] = {}


def serve_packed_models(modeling: Any, patch: Patcher) -> None:
    """Whichever fix first packs a model installs these wrappers."""
    if modeling in _served:
        return
    patch.set_item(_served, modeling, True)
    from transformers import trainer_utils

    from ....memory.packed import layers
    from .quantizer import PackedQuantizer
    from .saving import to_save

    @patch.around(modeling.PreTrainedModel, "_finalize_model_loading")
    def finalize(original: Original, model: Any, *rest: Any) -> Any:
        with layers.lending(layers.packed_layers(model)):
            return original(model, *rest)

    @patch.around(modeling, "accelerate_dispatch")
    def dispatch(original: Original, model: Any, *rest: Any) -> Any:
        *others, offloads_buffers = rest
        return original(model, *others, offloads_buffers or bool(layers.packed_layers(model)))

    @patch.around(modeling.PreTrainedModel, "save_pretrained")
    def save(original: Original, self: Any, directory: Any, **options: Any) -> Any:
        if isinstance(getattr(self, "hf_quantizer", None), PackedQuantizer) or layers.packed_layers(self):
            self, options = to_save(self, options)
        return original(self, directory, **options)

    @patch.around(trainer_utils, "validate_quantization_for_training")
    def expand_what_is_trained(original: Original, model: Any) -> None:
        for layer in layers.packed_layers(model):
            if any(layer.matrix(name).sample.requires_grad for name in layer.packed_names):
                warn_once(
                    "packed weights that are not frozen are expanded, so that they can be trained. "
                    "To keep them packed, train an adapter such as LoRA."
                )
                layers.unpack(layer)
        original(model)
