"""A checkpoint's tensors before they are read, and the matrices that they make up."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formats import Format

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# safetensors refuses a longer one.
_LONGEST_HEADER = 100_000_000


class Unreadable(ValueError):
    """The checkpoint contradicts itself or the model. The text names the tensor and the cause."""


class Unserved(Unreadable):
    """The checkpoint may be sound, but it uses a type or an option that we cannot read."""


@dataclass(frozen=True)
class Entry:
    """A tensor that is read when it is wanted. transformers' loader takes it in place of a file's slice."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    # The names in the file, if this is a stack of one tensor for each expert.
    members: tuple[str, ...] = ()

    def __getitem__(self, _: Any) -> Tensor:
        return self.read()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def then(self, change: Callable[[Tensor], Tensor], **changed: Any) -> Entry:
        return dataclasses.replace(self, read=lambda: change(self.read()), **changed)

    def expect(self, shape: Sequence[int], *dtypes: torch.dtype) -> Entry:
        if self.dtype not in dtypes:
            raise Unserved(
                f"{self.name} holds {self.dtype}, and should hold {' or '.join(map(str, dtypes))}."
            )
        if self.shape != tuple(shape):
            raise Unreadable(
                f"{self.name} has the shape {list(self.shape)}, but the layer's other tensors and the "
                f"quantization's bits and group size call for {list(shape)}."
            )
        return self


class Block(NamedTuple):
    format: Format
    parts: dict[str, Entry]


@dataclass(frozen=True)
class Stored:
    """A matrix, or one for each expert, under the name that it would have in an expanded checkpoint."""

    name: str
    blocks: Sequence[Block]
    # (the number of experts,) or ().
    stack: tuple[int, ...] = ()
    # Most formats have an output to a row. The others keep the parameter's own layout, whatever that is.
    has_output_rows: bool = True

    @property
    def shape(self) -> torch.Size:
        rows = sum(block.format.rows for block in self.blocks)
        return torch.Size((*self.stack, rows, self.blocks[0].format.columns))

    @property
    def label(self) -> str:
        """What to call it in a message."""
        return " with ".join(block.parts["codes"].name for block in self.blocks)

    def entries(self) -> Iterator[tuple[str, Entry]]:
        for number, block in enumerate(self.blocks):
            yield from ((f"{role}_{number}", entry) for role, entry in block.parts.items())


@dataclass
class Checkpoint:
    plain: dict[str, Entry]
    matrices: list[Stored] = field(default_factory=list)
    # Small tensors that we do not use and the format's own tools expect, such as the scales of activations.
    extras: dict[str, Entry] = field(default_factory=dict)
    # Whether every tensor is loaded as it is stored, so that the model can be saved in this format again.
    is_verbatim: bool = True

    def take(self, name: str) -> Entry:
        if name not in self.plain:
            raise Unreadable(f"the checkpoint lacks {name}, which its format requires.")
        return self.plain.pop(name)

    def layers_with(self, *suffixes: str) -> list[str]:
        found = (name.removesuffix(end) for name in self.plain for end in suffixes if name.endswith(end))
        return list(dict.fromkeys(found))

    def set_aside(self, *suffixes: str) -> None:
        self.extras |= {name: self.plain.pop(name) for name in list(self.plain) if name.endswith(suffixes)}


def joined(name: str, halves: Sequence[Stored]) -> Stored:
    """One under the other, as a model holds its experts' gate and up projections."""
    if len({half.shape for half in halves}) > 1:
        shapes = " and ".join(f"{half.label} expands to {list(half.shape)}" for half in halves)
        raise Unreadable(f"{shapes}, but they should be alike.")
    return dataclasses.replace(halves[0], name=name, blocks=[one for half in halves for one in half.blocks])


def stacked(experts: Sequence[Stored]) -> Stored | None:
    """None if they are not all quantized in the same way."""
    kinds = {(one.blocks[0].format, *((n, e.shape, e.dtype) for n, e in one.entries())) for one in experts}
    if len(kinds) > 1:
        return None

    def stack(role: str) -> Entry:
        each = [expert.blocks[0].parts[role] for expert in experts]
        names, shape = tuple(one.name for one in each), (len(each), *each[0].shape)
        return Entry(names[0], shape, each[0].dtype, lambda: torch.stack([one.read() for one in each]), names)

    form, parts = experts[0].blocks[0]
    blocks = [Block(form, {role: stack(role) for role in parts})]
    return dataclasses.replace(experts[0], blocks=blocks, stack=(len(experts),))


def safetensors_header(path: str) -> tuple[bytes, int]:
    """Its text, and where the data starts."""
    with Path(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length if length <= _LONGEST_HEADER else 0), 8 + length


def check_end(path: str, name: str, end: int) -> None:
    if (lacking := end - Path(path).stat().st_size) > 0:
        raise Unreadable(
            f"{path} is cut short: {name} ends {lacking:,} bytes past the end of the file. Download it again."
        )


def check_safetensors(path: str) -> None:
    text, start = safetensors_header(path)
    try:
        tensors = json.loads(text)
    except ValueError:
        raise Unreadable(
            f"{path} is cut short or damaged: its header is unreadable. Download it again."
        ) from None
    ends = sorted((one["data_offsets"][1], name) for name, one in tensors.items() if name != "__metadata__")
    for end, name in ends:
        check_end(path, name, start + end)


def open_checkpoint(paths: Sequence[str]) -> Checkpoint:
    from safetensors import safe_open
    from safetensors.torch import _TYPES

    entries = {}
    for path in paths:
        if not path.endswith(".safetensors"):
            for name, one in torch.load(path, map_location="cpu", weights_only=True, mmap=True).items():
                entries[name] = Entry(name, tuple(one.shape), one.dtype, one.clone)
            continue
        check_safetensors(path)
        # A mapped file would stay in the host's memory beside the copy on the device.
        file = safe_open(path, "pt", backend="pread")
        for name in file.keys():  # noqa: SIM118 (it is no mapping)
            piece = file.get_slice(name)
            dtype = _TYPES.get(piece.get_dtype()) or _NEWER_TYPES.get(piece.get_dtype())
            if dtype is None:
                raise Unserved(f"{name} holds {piece.get_dtype()}, a type that cannot be read.")
            entries[name] = Entry(
                name, tuple(piece.get_shape()), dtype, functools.partial(file.get_tensor, name)
            )
    return Checkpoint(entries)


_NEWER_TYPES = {"F8_E8M0": getattr(torch, "float8_e8m0fnu", None)}
