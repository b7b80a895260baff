"""The quantizer through which transformers loads a packed model, whatever its format."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import HfQuantizer, _assign_is_quantized
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...._messages import warn_once
from ....memory.packed import layers, readers
from ....memory.packed.files import Checkpoint, Unreadable, open_checkpoint
from ....memory.packed.mlx import mlx
from .gguf import GgufFile
from .names import Names
from .plan import Plan

_READERS = {
    "awq": readers.awq,
    "compressed-tensors": readers.compressed_tensors,
    "float8": readers.float8,
    "fp8": readers.fp8,
    "gptq": readers.gptq,
    "mxfp4": readers.mxfp4,
    "mxfp8": readers.fp8,
}


class PackedConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`settings` are the checkpoint's own, as its config.json has them."""

    def __init__(self, quant_method: str, kind: str, settings: dict[str, Any], stays_packed: bool) -> None:
        self.quant_method, self.kind, self.settings = quant_method, kind, settings
        self.stays_packed = stays_packed


class PackedQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def __init__(self, quantization_config: PackedConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.plan: Plan | None = None
        self.matrix_count = 0
        # What is needed to save the model in its own format. `file_names` is None if that cannot be done.
        self.file_names: dict[str, str] | None = None
        self.extras: dict[str, torch.Tensor] = {}
        self.declared: dict[str, Any] = {}

    def preprocess_model(self, model: Any, checkpoint_files: list[str] | None = None, **_: Any) -> None:
        config = self.quantization_config
        if not checkpoint_files:
            raise Unreadable(
                f"a {config.kind} model can be loaded only from its files, not from a state_dict."
            )
        config.quant_method = config.kind
        self._convert_model_for_quantization(model)
        with torch.device("cpu"):  # transformers calls this with the meta device as the default
            names = Names(model, [] if config.kind == "gguf" else get_model_conversion_mapping(model))
            plan = Plan(model, self._read(model, checkpoint_files, names), names)
            self.extras = {name: entry.read() for name, entry in plan.extras.items()}
        self.plan, self.matrix_count = plan, plan.carry_out(config.stays_packed)
        self.file_names = plan.file_names if plan.is_verbatim else None
        self.declared = _declared(model.config, config, checkpoint_files)
        # The configuration in memory is the expanded model's, and so is true of a pickle or a merge.
        for part in (model.config, model.config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
            vars(part).pop("quantization", None)
        if self.matrix_count:
            warn_once(
                f"the {config.kind} weights stay packed to save memory. If the expanded model fits, it is "
                "faster on prompts and in training: set HF_ANYDEVICE_PACKED=0."
            )

    def _read(self, model: Any, paths: list[str], names: Names) -> Checkpoint:
        kind, settings = self.quantization_config.kind, self.quantization_config.settings
        if kind == "gguf":
            return GgufFile(paths[0]).read(model)
        checkpoint = open_checkpoint(paths)
        if kind == "mlx":
            mlx(checkpoint, settings, model.config.model_type, lambda name: names.find(name) is not None)
        else:
            _READERS[kind](checkpoint, settings)
        return checkpoint

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        return [] if self.quantization_config.kind == "gguf" else weight_conversions

    def get_state_dict(self, *_: Any) -> None:
        """transformers asks this of a GGUF quantizer. `load` gives the tensors instead."""

    def load(self, load_pretrained: Any, model: Any, load_config: Any, **options: Any) -> Any:
        """Has transformers load the plan's tensors in place of the files'."""
        assert self.plan is not None
        tensors, self.plan = self.plan.tensors, None
        load_config = dataclasses.replace(load_config, hf_quantizer=self, offload_buffers=True)
        report, offloaded = load_pretrained(model, tensors, None, load_config, **options)
        for name, shape, needed in () if load_config.ignore_mismatched_sizes else report.mismatched_keys:
            label = tensors[name].name if name in tensors else name
            raise Unreadable(f"{label} has the shape {list(shape)}, and the model needs {list(needed)}.")
        if lacking := _lacking(model, report.missing_keys):
            raise Unreadable(
                f"the checkpoint has no tensor for {lacking[0]} ({len(lacking)} are lacking in all)."
            )
        model._weight_conversions = None
        return report, offloaded

    def postprocess_model(self, model: Any, **_: Any) -> None:
        if self.matrix_count:
            _assign_is_quantized(model)  # flash attention then asks no weight for its type
        else:
            del model.hf_quantizer

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for layer in layers.packed_layers(model):
            layers.unpack(layer)
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """The model keeps the type that it has now, unless another is asked for."""
        return super().dequantize(model.to(dtype) if dtype else model)

    def is_serializable(self) -> bool:
        return True

    def __deepcopy__(self, _: Any) -> PackedQuantizer:
        return self

    def __reduce__(self) -> Any:
        """A pickled model is expanded, and has no quantizer."""
        return type(None), ()


def _declared(config: Any, packed: PackedConfig, paths: list[str]) -> dict[str, Any]:
    """What a config.json in this format holds beyond the expanded model's."""
    declared = {"quantization_config": packed.settings} if packed.settings else {}
    if packed.kind != "mlx":
        return declared
    # mlx-lm reads keys that transformers has since renamed, such as `rope_theta`.
    path, kept = Path(paths[0]).with_name("config.json"), config.to_dict()
    original = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    renamed = {key: value for key, value in original.items() if key not in kept and key != "torch_dtype"}
    return renamed | declared | {"quantization": packed.settings}


def _lacking(model: Any, missing: set[str]) -> list[str]:
    """transformers would fill these with random numbers. A new head for another task is not among them."""
    ties, is_missing = model.all_tied_weights_keys, missing.__contains__
    tied = {
        name
        for target, source in ties.items()
        for name in (target, source)
        if not all(map(is_missing, (target, source)))
    }
    parts = (model.base_model.get_decoder(), model.get_output_embeddings())
    needed = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    names = (name for name, weight in model.named_parameters() if id(weight) in needed)
    return [
        name
        for name in names
        if name in missing - tied and not name.endswith("bias") and "pooler" not in name
    ]
