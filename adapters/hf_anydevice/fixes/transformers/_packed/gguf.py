"""Reads a GGUF file under the model's own names, by transformers' rules for each architecture."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as legacy
from transformers.core_model_loading import WeightConverter
from transformers.integrations.gguf import dequant, reader, utils
from transformers.integrations.gguf import gguf_conversion_mapping as operations

from ....memory.packed.files import Block, Checkpoint, Entry, Stored, Unreadable, Unserved, check_end, joined
from ....memory.packed.formats import Floats
from ....memory.packed.ggml import BLOCKS, Ggml
from .names import Names

_FLOATS = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_EXPERTS = re.compile(r"blk\.\d+\.ffn_(gate|up|down|gate_up)_exps\.weight")


class NewerType(Unserved):
    """A type that the installed gguf package can expand for transformers, and we cannot."""


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    type_number: int
    entry: Entry

    @property
    def is_matrix(self) -> bool:
        name = self.entry.name
        return (
            len(self.shape) in (2, 3)
            and name.endswith(".weight")
            and not re.search("norm|conv1d|\\.conv\\.", name)
        )

    def stored(self, name: str) -> Stored:
        *stack, rows, columns = self.shape
        form = Floats(rows, columns) if self.type_number in _FLOATS else Ggml(rows, columns, self.type_number)
        return Stored(name, [Block(form, {"codes": self.entry})], tuple(stack))

    def values(self) -> Tensor:
        data, columns = self.entry.read(), self.shape[-1]
        if self.type_number in _FLOATS:
            return data.float()
        form = Ggml(math.prod(self.shape[:-1]), columns, self.type_number)
        return form.expand({"codes": data.view(form.rows, -1)}, slice(0, form.rows)).view(self.shape)


class GgufFile:
    """The header of a file, or of all the files into which llama.cpp has split it."""

    def __init__(self, path: str) -> None:
        metadata, self.tensors = read_header(path)
        self.architecture: str = metadata["general.architecture"]
        self.is_split = metadata.get("split.count", 1) > 1
        for number in range(2, metadata.get("split.count", 1) + 1):
            part = _SPLIT.sub(rf"-{number:05}-of-\1.gguf", path)
            if part == path or not Path(part).exists():
                raise Unreadable(
                    f"{path} is the first of {metadata['split.count']} files, and number {number} is not "
                    "beside it. Download them all into one folder, under their own names."
                )
            self.tensors |= read_header(part)[1]
        self.types = {tensor.type_number for tensor in self.tensors.values()} - _FLOATS.keys()
        self.elements = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        self.has_conversions = utils.is_gguf_arch_supported(self.architecture)

    @property
    def is_read_by_stock(self) -> bool:
        return not self.is_split and not (self.has_conversions and self.types - dequant.GGML_BLOCK.keys())

    def read(self, model: Any) -> Checkpoint:
        checkpoint = Checkpoint({}, is_verbatim=False)
        halves: dict[str, list[Stored]] = defaultdict(list)
        # Sorted, so that a gate projection comes before its up projection.
        tensors = [self.tensors[name] for name in sorted(self.tensors)]
        for name, one in (self._converted if self.has_conversions else self._processed)(tensors, model):
            if isinstance(one, Stored):
                halves[name].append(one)
            else:
                checkpoint.plain[name] = one
        checkpoint.matrices = [joined(name, each) for name, each in halves.items()]
        return checkpoint

    def _converted(self, tensors: list[_Tensor], model: Any) -> Iterator[tuple[str, Stored | Entry]]:
        """The architectures for which transformers has a list of conversions."""
        names = Names(model, utils.get_gguf_conversion_mapping(self.architecture, model.config))
        for tensor in tensors:
            if (found := names.find(tensor.entry.name)) is None:
                continue
            steps = found.converter.operations if isinstance(found.converter, WeightConverter) else []
            if not tensor.is_matrix:
                yield found.target, _plain(tensor, functools.partial(_convert, steps))
                continue
            stored = tensor.stored(found.target)
            parts = stored.blocks[0].parts
            for step in steps:
                is_floats = tensor.type_number in _FLOATS
                if isinstance(step, operations.PermuteInputFeatures) and not is_floats:
                    order = step.permutation
                    parts["order"] = Entry(tensor.entry.name, tuple(order.shape), order.dtype, order.clone)
                elif isinstance(step, operations.PermuteRows | operations.PermuteInputFeatures):
                    _check_sides(tensor, names.shapes[found.target].shape)
                    parts["codes"] = parts["codes"].then(functools.partial(_convert, [step]))
                elif not isinstance(step, operations.ConcatenateRows | operations.Unsqueeze):
                    raise Unserved(
                        f"{tensor.entry.name} needs the conversion {step}, which needs it expanded."
                    )
            yield found.target, stored

    def _processed(self, tensors: list[_Tensor], model: Any) -> Iterator[tuple[str, Stored | Entry]]:
        """The other architectures, for which transformers has a class that changes expanded tensors."""
        kind = legacy.TENSOR_PROCESSORS.get(self.architecture, legacy.TensorProcessor)
        config = model.config.to_dict() | {"hidden_size": model.config.hidden_size}
        processor, shapes = kind(config=config), model.state_dict()
        targets = legacy.get_gguf_hf_weights_map(model, processor)

        def process(name: str, values: Tensor) -> Tensor:
            return torch.from_numpy(processor.process(weights=values.numpy(), name=name).weights.copy())

        for tensor in tensors:
            name = tensor.entry.name
            if (target := targets.get(name) or targets.get(name.removesuffix(".weight"))) is None:
                continue
            if not tensor.is_matrix:
                yield target, _plain(tensor, functools.partial(process, name))
                continue
            stored = tensor.stored(target)
            if not _EXPERTS.fullmatch(name):
                _check_sides(tensor, shapes[target].shape)
                # A layer's rows are rearranged as its bias is, so a bias shows their order.
                order = process(name.removesuffix("weight") + "bias", torch.arange(tensor.shape[0])).flatten()
                if not order.equal(torch.arange(len(order))):
                    stored.blocks[0].parts["codes"] = tensor.entry.then(lambda rows, order=order: rows[order])  # type: ignore[misc]
            yield target, stored


def _check_sides(tensor: _Tensor, expected: torch.Size) -> None:
    """Before its rows are rearranged. Whether it lies the right way round is checked later."""
    if sorted(tensor.shape) != sorted(expected):
        raise Unreadable(
            f"{tensor.entry.name} has the shape {list(tensor.shape)}, and the model needs {list(expected)}."
        )


def _plain(tensor: _Tensor, change: Any) -> Entry:
    return dataclasses.replace(tensor.entry, dtype=torch.float32, read=lambda: change(tensor.values()))


def _convert(steps: list[Any], values: Tensor) -> Tensor:
    for step in steps:
        (values,) = step.convert({"": values}, source_patterns=[""], target_patterns=[""]).values()
    return values


def read_header(path: str) -> tuple[dict[str, Any], dict[str, _Tensor]]:
    """The gguf package's reader takes seconds and hundreds of megabytes over a vocabulary that we skip."""
    try:
        data = reader._mapped(path)
        if bytes(data[:8]) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise Unserved(f"{path} is not a little-endian GGUF file of version 2 or 3.")
        count, keys = struct.unpack_from("<QQ", data, 8)
        metadata, position = {}, 24
        for _ in range(keys):
            key, position = reader._read_string(data, position)
            metadata[key], position = reader._read_value(data, position + 4, data[position])
        table, position = reader._read_tensor_table(data, count, position)
    except Unserved:
        raise
    except (struct.error, IndexError, ValueError):
        raise Unreadable(
            f"{path} is cut short or damaged: its header is unreadable. Download it again."
        ) from None
    start = position + -position % metadata.get("general.alignment", 32)
    return metadata, {
        name: _locate(path, name, shape, number, start + at) for name, shape, number, at in table
    }


def _locate(path: str, name: str, shape: tuple[int, ...], number: int, start: int) -> _Tensor:
    if number in _FLOATS:
        dtype, stored_shape = _FLOATS[number], shape
    elif number not in BLOCKS:
        raise _refusal(name, number)
    elif shape[-1] % BLOCKS[number][0]:
        raise Unreadable(f"{name} has the shape {list(shape)}, whose rows are not whole blocks of its type.")
    else:
        dtype, stored_shape = torch.uint8, (*shape[:-1], shape[-1] // BLOCKS[number][0] * BLOCKS[number][1])
    size = math.prod(stored_shape) * dtype.itemsize
    check_end(path, name, start + size)

    def read() -> Tensor:
        import numpy

        return (
            torch.from_numpy(numpy.fromfile(path, numpy.uint8, size, offset=start))
            .view(dtype)
            .view(stored_shape)
        )

    return _Tensor(shape, number, Entry(name, stored_shape, dtype, read))


def _refusal(name: str, number: int) -> Unserved:
    try:
        from gguf import GGMLQuantizationType, quants

        kind = GGMLQuantizationType(number)
    except (ImportError, ValueError):
        return Unserved(f"{name} has the GGUF type number {number}, which is unknown.")
    error = NewerType if kind in quants._type_traits else Unserved
    return error(f"{name} has the GGUF type {kind.name}, which cannot be read.")
