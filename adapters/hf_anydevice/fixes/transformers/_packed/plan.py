"""Matches a checkpoint's matrices with a model's parameters, and packs the model's layers to receive them."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, dot_natural_key

from ....memory.packed import layers
from ....memory.packed.bands import Band
from ....memory.packed.files import FLOATS, Checkpoint, Entry, Stored, Unreadable, Unserved, joined, stacked
from ....memory.packed.formats import Floats
from ....memory.packed.matrix import Matrix, as_integers, expand
from .names import Found, Names

# A value takes up to 20 bytes while it is expanded. So a slice takes a sixth of the packed weights at most,
# and about 150 MB in a large model.
_BYTES_OF_MODEL_PER_VALUE = 128
_FEWEST_VALUES, _MOST_VALUES = 2**13, 2**23


class Plan:
    """Making one checks the checkpoint, and leaves the model as it is."""

    def __init__(self, model: Any, checkpoint: Checkpoint, names: Names) -> None:
        self._model, self._names = model, names
        self.is_verbatim = checkpoint.is_verbatim
        # What transformers is to load, and for the model's plain tensors their names in the file.
        self.tensors = dict(checkpoint.plain)
        self.file_names: dict[str, str] = {}
        self.extras = dict(checkpoint.extras)
        self._placed: dict[str, Stored] = {}
        sizes = (
            math.prod(e.shape) * e.dtype.itemsize for one in checkpoint.matrices for _, e in one.entries()
        )
        self._budget = min(max(sum(sizes) // _BYTES_OF_MODEL_PER_VALUE, _FEWEST_VALUES), _MOST_VALUES)

        self._check_plain({one.name.rpartition(".")[0] for one in checkpoint.matrices})
        mixtures: dict[str, list[tuple[Found, Stored]]] = defaultdict(list)
        for stored in sorted(checkpoint.matrices, key=lambda one: dot_natural_key(one.name)):
            if (found := names.find(stored.name)) is None:
                self.tensors[stored.name] = self._expanded(stored)  # never read, and reported as unexpected
            elif found.converter is None:
                self._place(found.target, stored)
            elif _stacks_experts(found.converter):
                mixtures[found.target].append((found, stored))
            else:
                self._leave_to_conversion([stored])
        for target, experts in mixtures.items():
            self._place_experts(target, experts)

    def _check_plain(self, quantized_layers: set[str]) -> None:
        for name, entry in list(self.tensors.items()):
            found = self._names.find(name)
            if found is None and name.rpartition(".")[0] in quantized_layers:
                # AutoGPTQ gives every layer a bias.
                if not name.endswith(".bias") or entry.read().any():
                    raise Unserved(
                        f"{entry.name} belongs to a quantized layer, and the model has no use for it."
                    )
                self.extras[name] = self.tensors.pop(name)
            elif found and self._names.shapes[found.target].is_floating_point():
                is_float8_matrix = entry.dtype.itemsize == 1 and len(entry.shape) == 2
                if is_float8_matrix or not entry.is_floating_point():
                    raise Unreadable(
                        f"{entry.name} holds {entry.dtype}, and its scales are not in the checkpoint."
                    )
            if found and found.converter is None:
                self.file_names[found.target] = entry.name

    def _place(self, target: str, stored: Stored) -> None:
        needed, shape = list(self._names.shapes[target].shape), list(stored.shape)
        if self._is_transposed(target, stored):
            shape[-2:] = shape[-1], shape[-2]
        if shape != needed:
            raise Unreadable(
                f"{stored.label} expands to the shape {shape}, and the model's {target} has {needed}."
            )
        self._placed[target] = stored

    def _place_experts(self, target: str, experts: list[tuple[Found, Stored]]) -> None:
        """The file has a matrix for each expert, and the model has one parameter for all of them."""
        count, rows, columns = self._names.shapes[target].shape
        halves = len(experts[0][0].converter.source_patterns)
        for _, one in experts:
            if one.shape != (needed := (rows // halves, columns)):
                raise Unreadable(
                    f"{one.label} expands to the shape {list(one.shape)}, and the model needs {list(needed)}."
                )
        each = [[one for found, one in experts if found.position == half] for half in range(halves)]
        stacks = [stacked(half) if len(half) == count else None for half in each]
        if None in stacks or self._is_transposed(target, experts[0][1]):
            self._leave_to_conversion([one for _, one in experts])
        else:
            self._place(target, joined(target, [stack for stack in stacks if stack]))

    def _leave_to_conversion(self, matrices: list[Stored]) -> None:
        """transformers can rearrange only expanded tensors."""
        self.tensors |= {stored.name: self._expanded(stored) for stored in matrices}
        self.is_verbatim = False

    def _is_transposed(self, target: str, stored: Stored) -> bool:
        layer = self._model.get_submodule(target.rpartition(".")[0])
        has_input_rows = type(layer).__name__ == "Conv1D" or getattr(layer, "is_transposed", False)
        return stored.has_output_rows and has_input_rows

    def _expanded(self, stored: Stored, target: str | None = None) -> Entry:
        like = self._names.shapes[target] if target else None
        is_transposed = target is not None and self._is_transposed(target, stored)
        shape = stored.shape if like is None else like.shape
        # Some layers stay in float32 whatever the model's type is.
        keeps_float32 = self._model._keep_in_fp32_modules or self._model._keep_in_fp32_modules_strict
        dtype = torch.float32 if like is None or keeps_float32 else like.dtype

        def read() -> torch.Tensor:
            bands = [
                Band(form, {role: _usable(one) for role, one in parts.items()}, _MOST_VALUES)
                for form, parts in stored.blocks
            ]
            return expand(bands, shape, is_transposed, dtype, "cpu")

        return Entry(stored.name, tuple(shape), dtype, read)

    def carry_out(self, stays_packed: bool) -> int:
        """Says how many matrices stay packed."""
        packed: dict[str, Matrix] = {}
        for target, stored in self._placed.items():
            is_floats = all(
                one.format == Floats(one.format.rows, one.format.columns) for one in stored.blocks
            )
            if is_floats or not stays_packed:
                self.tensors[target] = self._expanded(stored, target)
                self.is_verbatim = False
                continue
            parameter = self._names.shapes[target]
            packed[target] = Matrix(stored, parameter, self._is_transposed(target, stored), self._budget)
            prefix = f"{target}{layers.SUFFIX}"
            zero = functools.partial(torch.zeros, 1, dtype=parameter.dtype, device="cpu")
            self.tensors[f"{prefix}.sample"] = Entry(target, (1,), parameter.dtype, zero)
            for name, entry in stored.entries():
                dtype = as_integers(entry.dtype)
                self.tensors[f"{prefix}.{name}"] = entry.then(functools.partial(_view, dtype), dtype=dtype)
        borrowed = self._untie(packed)
        for matrices, is_borrowed in ((packed, False), (borrowed, True)):
            by_layer: dict[str, dict[str, Matrix]] = defaultdict(dict)
            for target, matrix in matrices.items():
                layer, _, name = target.rpartition(".")
                by_layer[layer][name] = matrix
            for layer, its_own in by_layer.items():
                layers.pack(self._model.get_submodule(layer), its_own, is_borrowed)
        return len(packed)

    def _untie(self, packed: dict[str, Matrix]) -> dict[str, Matrix]:
        """transformers can tie only parameters. A tied layer that the file leaves out borrows the matrix."""
        ties, borrowed = self._model.all_tied_weights_keys, {}
        for source in set(ties.values()):
            group = [source, *(target for target in ties if ties[target] == source)]
            if lender := next(filter(packed.__contains__, group), None):
                for name in group:
                    ties.pop(name, None)
                    if name not in self._placed and name not in self.file_names:
                        borrowed[name] = packed[lender]
                    elif name != lender:
                        self._model.config.tie_word_embeddings = False
        return borrowed


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    is_joined = steps == [(MergeModulelist, 0), (Concatenate, 1)]
    is_alone = steps == [(MergeModulelist, 0)] and len(converter.source_patterns) == 1
    return len(converter.target_patterns) == 1 and (is_joined or is_alone)


def _view(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(dtype)


def _usable(entry: Entry) -> torch.Tensor:
    return entry.read() if entry.dtype in FLOATS else entry.read().view(as_integers(entry.dtype))
