"""bitsandbytes' NF4 and FP4, for a stack of experts. Its own operators pack and expand each expert."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.encoding import Encoding
from .files import Block, Entry, Stored
from .formats import Format, Parts, Rows

# The values that share a scale, and with double quantization the scales that share one in turn.
BLOCK, BLOCK_OF_SCALES = 64, 256


@dataclass(frozen=True)
class FourBits(Format):
    """The rows are one stream of codes, so a block may span two. The number of columns is even."""

    quant_type: str
    has_packed_scales: bool

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        assert isinstance(rows, slice)
        start, stop = rows.start * self.columns, rows.stop * self.columns
        operators, scales = torch.ops.bitsandbytes, parts["scales"]
        if self.has_packed_scales:
            nested = parts["scale_scales"], parts["scale_table"], BLOCK_OF_SCALES
            scales = operators.dequantize_blockwise(scales, *nested, torch.float32) + parts["scale_offset"]
        codes = parts["codes"][start // 2 : stop // 2]
        scales = scales[start // BLOCK : math.ceil(stop / BLOCK)]
        values = operators.dequantize_4bit(
            codes, scales, BLOCK, self.quant_type, [stop - start], torch.float32
        )
        return values.view(-1, self.columns)

    def encoding(self) -> Encoding | None:
        return Encoding("nf4", self.rows, self.columns, 4, (1, BLOCK)) if self.quant_type == "nf4" else None

    def quantize(self, matrix: Tensor) -> Parts:
        from bitsandbytes.functional import quantize_4bit

        options = {"blocksize": BLOCK, "compress_statistics": self.has_packed_scales}
        return self.parts_of(*quantize_4bit(matrix.contiguous(), quant_type=self.quant_type, **options))

    def parts_of(self, codes: Tensor, state: Any) -> Parts:
        """`state` is bitsandbytes' QuantState."""
        parts = {"codes": codes, "scales": state.absmax}
        if self.has_packed_scales:
            nested = state.state2
            parts |= {"scale_scales": nested.absmax, "scale_table": nested.code, "scale_offset": state.offset}
        return parts

    def layout(self) -> dict[str, tuple[int, torch.dtype]]:
        """The length and the type of each of the parts that `quantize` gives."""
        size = self.rows * self.columns
        codes, blocks = (size // 2, torch.uint8), math.ceil(size / BLOCK)
        if not self.has_packed_scales:
            return {"codes": codes, "scales": (blocks, torch.float32)}
        return {
            "codes": codes,
            "scales": (blocks, torch.uint8),
            "scale_scales": (math.ceil(blocks / BLOCK_OF_SCALES), torch.float32),
            "scale_table": (256, torch.float32),
            "scale_offset": (1, torch.float32),
        }

    def bytes_a_value(self) -> float:
        return sum(length * dtype.itemsize for length, dtype in self.layout().values()) / (
            self.rows * self.columns
        )

    def quantize_stack(self, name: str, experts: Tensor) -> Stored:
        """`experts` is (experts, rows, columns). Quantizing needs much room, so they go one by one."""
        stacks = {
            role: experts.new_empty(len(experts), length, dtype=dtype)
            for role, (length, dtype) in self.layout().items()
        }
        for number, matrix in enumerate(experts):
            for role, part in self.quantize(matrix).items():
                stacks[role][number] = part.flatten()
        entries = {role: Entry(name, tuple(one.shape), one.dtype, one.detach) for role, one in stacks.items()}
        return Stored(name, [Block(self, entries)], (len(experts),))
