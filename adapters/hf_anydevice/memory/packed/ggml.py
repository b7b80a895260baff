"""The block types of GGUF files. transformers can expand most of them, and the others are expanded here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.integrations.gguf import dequant

from ...kernels.encoding import GGML_TYPES, Encoding
from .formats import Format, Parts, Rows, decode

_WITH_KERNELS = {number: family for family, number in GGML_TYPES.items()}


@dataclass(frozen=True)
class Ggml(Format):
    """Each row is a run of blocks, which hold their own scales. The part "order" rearranges the columns."""

    type_number: int

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        blocks = parts["codes"][rows].reshape(-1, BLOCKS[self.type_number][1])
        own = _OWN.get(self.type_number)
        values = own[2](blocks) if own else dequant.dequantize(blocks, self.type_number)
        values = values.reshape(-1, self.columns)
        return values.index_select(1, parts["order"]) if "order" in parts else values

    def encoding(self) -> Encoding | None:
        family = _WITH_KERNELS.get(self.type_number)
        return Encoding(family, self.rows, self.columns) if family else None


def _half(pair: Tensor) -> Tensor:
    return pair.contiguous().view(torch.float16).float()


def _planes(data: Tensor, bits: int) -> Tensor:
    """The lowest bits of every byte, then the next of every byte, and so on."""
    return torch.cat([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)


def _five_bits(data: Tensor) -> Tensor:
    fifth = _planes(data[:, :4, None], 1).flatten(1)
    return (_planes(data[:, 4:], 4) | fifth << 4).float()


def _q5_0(blocks: Tensor) -> Tensor:
    return _half(blocks[:, :2]) * (_five_bits(blocks[:, 2:]) - 16)


def _q5_1(blocks: Tensor) -> Tensor:
    return _half(blocks[:, :2]) * _five_bits(blocks[:, 4:]) + _half(blocks[:, 2:4])


def _tq1_0(blocks: Tensor) -> Tensor:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    runs = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    moved = torch.cat([run.int() * 3**place & 255 for run, digits in runs for place in range(digits)], 1)
    return _half(blocks[:, 52:]) * ((moved * 3 >> 8) - 1)


def _tq2_0(blocks: Tensor) -> Tensor:
    return _half(blocks[:, 64:]) * (_planes(blocks[:, :64].unflatten(1, (2, 32)), 2).flatten(1).float() - 1)


def _mxfp4(blocks: Tensor) -> Tensor:
    return decode(blocks[:, :1], "e8m0") * decode(_planes(blocks[:, 1:], 4), "e2m1")


def _nvfp4(blocks: Tensor) -> Tensor:
    # The scales have no sign, and llama.cpp reads float8's NaN as zero.
    scales = decode(blocks[:, :4, None] & 127, "float8_e4m3fn").nan_to_num(0.0)
    return scales * decode(_planes(blocks[:, 4:].unflatten(1, (4, 8)), 4), "e2m1")


# By the type's number in the file: the values in a block, its bytes, and how to expand it.
_OWN: dict[int, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    6: (32, 22, _q5_0),
    7: (32, 24, _q5_1),
    34: (256, 54, _tq1_0),
    35: (256, 66, _tq2_0),
    39: (32, 17, _mxfp4),
    40: (64, 36, _nvfp4),
}
BLOCKS: dict[int, tuple[int, int]] = dequant.GGML_BLOCK | {number: own[:2] for number, own in _OWN.items()}
