"""Chooses the experts that a 4-bit load packs, and packs each stack as transformers hands it over."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from transformers.quantizers.quantizers_utils import should_convert_module

from ....memory.packed import layers
from ....memory.packed.four_bits import FourBits
from ....memory.packed.matrix import Matrix, as_integers

# Values to expand at a time: a whole expert in most models.
_BUDGET = 2**23


class FourBitExperts:
    """The layers stay plain until all is loaded, so that transformers can rename and stack as usual."""

    def __init__(self, model: Module, quantizer: Any) -> None:
        settings, self._model = quantizer.quantization_config, model
        kind = settings.bnb_4bit_quant_type, settings.bnb_4bit_use_double_quant
        self.formats: dict[str, FourBits] = {}
        self._matrices: dict[str, Matrix] = {}
        for path, layer in model.named_modules():
            stacks = {f"{path}.{name}": _by_row(layer, getattr(layer, name)) for name in _stack_names(layer)}
            is_even = all(stack.ndim == 3 and stack.shape[2] % 2 == 0 for stack in stacks.values())
            if stacks and is_even and not _is_skipped(path, list(stacks), quantizer.modules_to_not_convert):
                for name, stack in stacks.items():
                    self.formats[name] = FourBits(stack.shape[1], stack.shape[2], *kind)

    def expanded_bytes(self) -> int:
        return sum(self._model.get_parameter(name).nbytes for name in self.formats)

    def take(self, name: str, weights: Tensor) -> Tensor:
        """Returns what the model is to hold meanwhile. transformers itself reports a wrong shape."""
        if name not in self.formats or weights.shape != self._model.get_parameter(name).shape:
            return weights
        layer = self._model.get_submodule(name.rpartition(".")[0])
        stored = self.formats[name].quantize_stack(name, _by_row(layer, weights))
        self._matrices[name] = matrix = Matrix(stored, weights, bool(layer.is_transposed), _BUDGET)
        for buffer, entry in stored.entries():
            setattr(matrix, buffer, entry.read().view(as_integers(entry.dtype)))
        matrix.sample = Parameter(weights.new_zeros(1), requires_grad=False)
        return matrix.placeholder()

    def install(self) -> int:
        """Returns the number of layers that are packed."""
        by_layer: dict[str, dict[str, Matrix]] = {}
        for name, matrix in self._matrices.items():
            path, _, own_name = name.rpartition(".")
            by_layer.setdefault(path, {})[own_name] = matrix
        for path, matrices in by_layer.items():
            layers.pack(self._model.get_submodule(path), matrices)
        return len(by_layer)


def _stack_names(layer: Module) -> list[str]:
    """transformers gives these attributes to each layer of experts whose layout it knows."""
    if "has_gate" not in vars(layer) or not hasattr(layer, "_apply_gate"):
        return []
    names = ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]
    return names if layer._parameters.keys() >= set(names) else []


def _by_row(layer: Module, stack: Tensor) -> Tensor:
    return stack.mT if layer.is_transposed else stack


def _is_skipped(path: str, names: list[str], skipped: list[str]) -> bool:
    """To name one projection, or one expert as a checkpoint does, leaves the whole layer as it is."""
    is_named = not all(should_convert_module(name, skipped) for name in (path, *names))
    return is_named or any(pattern.startswith(f"{path}.") for pattern in skipped)
