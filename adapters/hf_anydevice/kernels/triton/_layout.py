"""Which parts the kernels read. They work out every address from the encoding, and check no bounds."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ..encoding import CODES, SCALES, Encoding, Parts

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BYTES, _WORDS = (torch.uint8, torch.int8), (torch.int32,)

# For each part of one matrix: its elements, and the types that it may have.
Layout = dict[str, tuple[int, tuple[torch.dtype, ...]]]


class GgufBlock(NamedTuple):
    bits: int
    columns: int
    size: int
    # How far the columns in the high halves of sixteen bytes lie after those in the low halves.
    gap: int = 16


GGUF = {
    "q4_0": GgufBlock(4, 32, 18),
    "q8_0": GgufBlock(8, 32, 34),
    "q4_k": GgufBlock(4, 256, 144, 32),
    "q5_k": GgufBlock(5, 256, 176, 32),
    "q6_k": GgufBlock(6, 256, 210, 64),
}


def ceiling(count: int, step: int) -> int:
    return -(-count // step)


@functools.cache
def codes_in_matrix(encoding: Encoding, element_size: int) -> int:
    if block := GGUF.get(encoding.family):
        return encoding.rows * ceiling(encoding.columns, block.columns) * block.size
    sides = encoding.rows, encoding.columns
    plain, packed = reversed(sides) if encoding.family == "awq" else sides
    return plain * ceiling(packed * encoding.bits, 8 * element_size)


def serves(encoding: Encoding, parts: Parts) -> bool:
    codes, layout = parts["codes"], _layout(encoding, parts)
    if layout is None or layout.keys() != parts.keys() or not codes.numel():
        return False
    size = layout["codes"][0]
    stacked, row_bytes = codes.numel() // size, size * codes.element_size() // encoding.rows
    is_aligned = codes.storage_offset() * codes.element_size() % math.gcd(row_bytes, 4) == 0
    return is_aligned and all(
        parts[role].is_contiguous() and parts[role].numel() == stacked * size and parts[role].dtype in dtypes
        for role, (size, dtypes) in layout.items()
    )


def _layout(encoding: Encoding, parts: Parts) -> Layout | None:
    family, rows, columns, bits = encoding.family, encoding.rows, encoding.columns, encoding.bits
    codes = codes_in_matrix(encoding, parts["codes"].element_size())
    if family in GGUF:
        return None if columns % GGUF[family].columns else {"codes": (codes, _BYTES)}
    if family == "nf4":
        return None if columns % 2 else {"codes": (codes, _BYTES), **_nf4_scales(rows * columns, parts)}
    if encoding.codes not in CODES.get(bits, ()) or encoding.scales not in SCALES:
        return None

    groups = ceiling(columns, encoding.block[1])
    blocks = ceiling(rows, encoding.block[0]) * groups
    layout: Layout = {
        "codes": (codes, _WORDS),
        "scales": (blocks, _BYTES if encoding.scales else _FLOATS),
        "zeros": (ceiling(rows * bits, 32) * groups, _WORDS),
    }
    if family == "awq":
        return None if rows % 8 else layout
    if "groups" in parts:
        layout["groups"] = columns, (torch.int32, torch.int64)
    if family == "gptq":
        return None if columns * bits % 32 else layout

    if encoding.codes not in (None, "int8") and (encoding.zero or "zeros" in parts):
        return None
    layout |= {"codes": (codes, _BYTES + _WORDS), "offsets": (blocks, _FLOATS)}
    if "zeros" in parts and parts["zeros"].dtype != torch.int32:
        layout["zeros"] = blocks, _BYTES
    return {role: one for role, one in layout.items() if role in parts}


def _nf4_scales(values: int, parts: Parts) -> Layout:
    blocks, single = ceiling(values, 64), (torch.float32,)
    if "scale_table" not in parts:
        return {"scales": (blocks, single)}
    return {
        "scales": (blocks, (torch.uint8,)),
        "scale_scales": (ceiling(blocks, 256), single),
        "scale_table": (256, single),
        "scale_offset": (1, single),
    }
