"""What `save_pretrained` writes for a model with packed layers."""

from __future__ import annotations

import copy
from typing import Any

import psutil
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ...._messages import warn_once
from ....memory.packed import layers
from ....memory.packed.matrix import Matrix


def to_save(model: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A shallow copy of the model, and options under which transformers writes the right files for it."""
    twin = copy.copy(model)
    quantizer = vars(twin).pop("hf_quantizer", None)
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return twin, options
    for layer in layers.packed_layers(model):
        if any(layer.matrix(name).expanded is not None for name in layer.packed_names):
            layers.unpack(layer)
    matrices = {name: part for name, part in model.named_modules() if isinstance(part, Matrix)}
    given = options.get("state_dict") or model.state_dict()
    plain = {name: tensor for name, tensor in given.items() if name.rpartition(".")[0] not in matrices}

    is_offloaded = any(tensor.is_meta for tensor in given.values())
    file_names = getattr(quantizer, "file_names", None)
    if file_names is None or len(matrices) != quantizer.matrix_count or is_offloaded:
        if matrices:
            _require_room(list(matrices.values()))
            warn_once(
                "the packed weights cannot be written in a quantized format, so they are saved expanded."
            )
        expanded = {name.removesuffix(layers.SUFFIX): one.values("cpu") for name, one in matrices.items()}
        return twin, options | {"state_dict": plain | expanded}

    # Tied tensors have only one name in the file.
    others = {
        name: one
        for name, one in plain.items()
        if name not in file_names.keys() | model.all_tied_weights_keys.keys()
    }
    tensors: dict[str, Tensor] = revert_weight_conversion(model, others) if others else {}
    tensors |= {file_names[name]: one for name, one in plain.items() if name in file_names}
    for matrix in matrices.values():
        tensors |= matrix.file_tensors()
    twin.config = copy.deepcopy(model.config)
    vars(twin.config).update(quantizer.declared)
    return twin, options | {"state_dict": tensors | quantizer.extras, "save_original_format": False}


def _require_room(matrices: list[Matrix]) -> None:
    needed = sum(matrix.shape.numel() * matrix.sample.element_size() for matrix in matrices)
    if needed > (total := psutil.virtual_memory().total):
        raise ValueError(
            "This model's packed weights can be saved only expanded, since transformers could not read them "
            f"otherwise. That takes {needed / 1e9:.1f} GB of memory, and this machine has {total / 1e9:.1f}. "
            "Call `save_pretrained` on the adapter without merging it, and load the original checkpoint "
            "under it next time."
        )
