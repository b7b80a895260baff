"""Checks a matrix's parts against its encoding, and chooses the settings of its kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from ..encoding import CODES, FLOAT8, SCALES, Encoding, Parts

# In the order of the kernels' buffers.
ROLES = ("codes", "scales", "zeros", "offsets", "groups", "scale_scales", "scale_table", "scale_offset")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
KINDS = (
    *("absent", "float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64"),
    *("nf4", "e2m1", "e8m0", *FLOAT8),
)
# The values in a block, its bytes, and the alignment that its loads need.
_GGUF = {
    "q4_0": (32, 18, 2),
    "q8_0": (32, 34, 2),
    "q4_k": (256, 144, 4),
    "q5_k": (256, 176, 4),
    "q6_k": (256, 210, 2),
}
# Places within a row, and the threads of a launch, are counted in 32 bits.
_LONGEST_SIDE = 2**26
_WORDS, _BYTES = (torch.int32,), (torch.uint8, torch.int8)


class Tiling(NamedTuple):
    """As skeleton.metal describes it."""

    rows: int
    run: int
    across: int
    along: int

    @property
    def threads(self) -> int:
        return self.across * self.along


class Settings(NamedTuple):
    """Matrices with the same settings share their compiled kernels. No size is among them."""

    family: str
    bits: int
    zero: int
    codes: str
    scales: str
    zeros: str
    offsets: str
    groups: str
    has_tall_blocks: bool
    tiling: Tiling


class Plan(NamedTuple):
    settings: Settings
    # The fields of `Layout` in skeleton.metal.
    layout: tuple[int, ...]
    matrices: int


class _Part(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    is_contiguous: bool
    # In elements, and only as far as alignment goes.
    offset: int


class _Wanted(NamedTuple):
    dtypes: Collection[torch.dtype]
    # For one matrix.
    elements: int


def kind(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plan(encoding: Encoding, parts: Parts) -> Plan | None:
    """None if the kernels cannot read these parts."""
    described = [
        (role, (part.dtype, part.shape, part.is_contiguous(), part.storage_offset() % 4))
        for role, part in parts.items()
    ]
    return _plan(encoding, *described)


@functools.lru_cache(maxsize=1024)
def _plan(
    encoding: Encoding, *described: tuple[str, tuple[torch.dtype, torch.Size, bool, int]]
) -> Plan | None:
    parts = {role: _Part(*part) for role, part in described}
    sides = (encoding.rows, encoding.columns, *encoding.block)
    if "codes" not in parts or not all(0 < side < _LONGEST_SIDE for side in sides):
        return None
    wanted = _wanted(encoding, parts)
    if wanted is None or wanted.keys() != parts.keys() or not (matrices := _matrices(parts, wanted)):
        return None
    sizes = {role: wanted[role].elements * part.dtype.itemsize for role, part in parts.items()}
    misalignment = parts["codes"].offset * parts["codes"].dtype.itemsize
    if encoding.family in _GGUF and misalignment % _GGUF[encoding.family][2]:
        return None
    kinds = {role: kind(parts[role].dtype) if role in parts else "absent" for role in ROLES}
    settings = Settings(
        encoding.family,
        encoding.bits,
        encoding.zero,
        "nf4" if encoding.family == "nf4" else encoding.codes or "absent",
        encoding.scales or kinds["scales"],
        kinds["zeros"],
        kinds["offsets"],
        "absent" if encoding.has_ordered_groups else kinds["groups"],
        encoding.block[0] > 1,
        _tiling(encoding, is_aligned=misalignment % 4 == 0),
    )
    layout = (
        *(encoding.rows, encoding.columns, encoding.block[0], _block_width(encoding)),
        *(_grid(encoding)[1], sizes["codes"] // encoding.rows, matrices),
        *(sizes.get(role, 0) for role in ROLES),
    )
    return Plan(settings, layout, matrices)


def _grid(encoding: Encoding) -> tuple[int, int]:
    return math.ceil(encoding.rows / encoding.block[0]), math.ceil(encoding.columns / encoding.block[1])


def _block_width(encoding: Encoding) -> int:
    """A block that covers its rows might as well be wider, and a power of two."""
    width = encoding.block[1]
    return _LONGEST_SIDE if width >= encoding.columns and encoding.family != "nf4" else width


def _wanted(encoding: Encoding, parts: dict[str, _Part]) -> dict[str, _Wanted] | None:
    """The parts that the kernels would read."""
    family, rows, columns, bits = encoding.family, encoding.rows, encoding.columns, encoding.bits
    stored = parts["codes"].dtype

    def codes_in(count: int) -> int:
        return math.ceil(count * bits / (8 * stored.itemsize))

    if encoding.codes not in CODES.get(bits, ()) or encoding.scales not in SCALES:
        return None
    if family in _GGUF:
        values, size, _ = _GGUF[family]
        return None if columns % values else {"codes": _Wanted(_BYTES, rows * columns // values * size)}
    if family == "nf4":
        if bits != 4 or encoding.block[1].bit_count() != 1:
            return None
        return {"codes": _Wanted([stored], codes_in(rows * columns))} | _scales_of_nf4(encoding, parts)

    height, groups = _grid(encoding)
    packed_zeros = _Wanted(_WORDS, math.ceil(rows * bits / 32) * groups)
    scales = _Wanted(_BYTES if encoding.scales else FLOATS, height * groups)
    if family == "awq":
        codes = _Wanted(_WORDS, columns * rows // 8)
        return None if bits != 4 or rows % 8 else {"codes": codes, "scales": scales, "zeros": packed_zeros}
    optional = {"groups": _Wanted((torch.int32, torch.int64), columns)}
    if family == "gptq":
        wanted = {"codes": _Wanted(_WORDS, rows * codes_in(columns)), "scales": scales, "zeros": packed_zeros}
    elif family == "scaled":
        wanted = {"codes": _Wanted((*_WORDS, *_BYTES), rows * codes_in(columns))}
        is_packed = "zeros" in parts and parts["zeros"].dtype == torch.int32
        optional["zeros"] = packed_zeros if is_packed else _Wanted(_BYTES, height * groups)
        optional["offsets"] = _Wanted(FLOATS, height * groups)
        (wanted if encoding.scales else optional)["scales"] = scales
    else:
        return None
    return wanted | {role: one for role, one in optional.items() if role in parts}


def _scales_of_nf4(encoding: Encoding, parts: dict[str, _Part]) -> dict[str, _Wanted]:
    blocks, single = math.ceil(encoding.rows * encoding.columns / encoding.block[1]), [torch.float32]
    if "scale_scales" not in parts:
        return {"scales": _Wanted(FLOATS, blocks)}
    return {
        "scales": _Wanted([torch.uint8], blocks),
        "scale_scales": _Wanted(single, math.ceil(blocks / 256)),
        "scale_table": _Wanted(single, 256),
        "scale_offset": _Wanted(single, 1),
    }


def _matrices(parts: dict[str, _Part], wanted: dict[str, _Wanted]) -> int:
    """How many matrices the parts hold, or 0 if they are not as wanted."""
    count = parts["codes"].shape.numel() // wanted["codes"].elements
    fits = all(
        part.is_contiguous
        and part.dtype in wanted[role].dtypes
        and part.shape.numel() == count * wanted[role].elements
        and (count == 1 or part.shape[:1] == (count,))
        for role, part in parts.items()
    )
    return count if fits else 0


def _tiling(encoding: Encoding, is_aligned: bool) -> Tiling:
    """A run of 1 serves the odd matrices, whose longer runs would not start at a word or share a scale."""

    def run(length: int) -> int:
        width = _block_width(encoding)
        is_whole = encoding.columns % length == width % length == 0 and width.bit_count() == 1
        return length if is_whole and is_aligned else 1

    # Where columns are stored, the threads across the rows read 128 bytes of GPTQ together, and 64 of AWQ.
    if encoding.family == "gptq":
        return Tiling(1 if encoding.rows % 4 else 4, run(16), across=8, along=32)
    if encoding.family == "awq":
        return Tiling(8, run(8), across=16, along=16)
    return Tiling(4, 16 if encoding.family in _GGUF else run(16), across=4, along=32)
