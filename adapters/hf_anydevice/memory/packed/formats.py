"""What the tensors of one quantized matrix mean. A row is an output, and a column is an input."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.encoding import Encoding
from ...kernels.encoding import Parts as Parts

# Row numbers, or a slice that starts at a multiple of ROWS_IN_WHOLE_WORDS.
Rows = slice | Tensor
# At any number of bits, this many codes fill whole 32-bit words.
ROWS_IN_WHOLE_WORDS = 32

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    rows: int
    columns: int

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        """The values of these rows, in float32."""
        raise NotImplementedError

    def encoding(self) -> Encoding | None:
        """None for a format that no kernel reads."""
        return None


@dataclass(frozen=True)
class Floats(Format):
    """Plain numbers. Those of one byte are looked up in the table that `codes` names."""

    codes: str | None = None

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        return decode(parts["codes"][rows], self.codes)

    def encoding(self) -> Encoding | None:
        """Plain float8 is one block with no scale."""
        shape = self.rows, self.columns
        return Encoding("scaled", *shape, 8, shape, self.codes) if self.codes else None


@dataclass(frozen=True)
class Scaled(Format):
    """MLX, compressed-tensors, FP8 and MXFP4: each row is a stream of codes, and each block has a scale."""

    bits: int
    block: tuple[int, int]
    # The tables in which codes and scales are looked up, if they are not plain numbers.
    codes: str | None = None
    scales: str | None = None
    zero: int = 0

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.rows / self.block[0]), math.ceil(self.columns / self.block[1])

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        def by_row(part: Tensor) -> Tensor:
            if self.block[0] == 1:
                return part.reshape(self.grid)[rows]
            return part.reshape(self.grid)[torch.arange(self.rows, device=part.device)[rows] // self.block[0]]

        codes = unpack(parts["codes"][rows].flatten(1), self.bits)[:, : self.columns]
        values = decode(codes, self.codes)
        if self.zero:
            values -= self.zero
        if (zeros := parts.get("zeros")) is not None:
            is_packed = zeros.dtype == torch.int32
            zeros = _unpack_rows(zeros.T, self.bits, rows) if is_packed else by_row(zeros)
        offsets = by_row(parts["offsets"]) if "offsets" in parts else None
        scales = decode(by_row(parts["scales"]), self.scales)
        return _rescale(values, scales, zeros, offsets, parts.get("groups", self.block[1]))

    def encoding(self) -> Encoding:
        return Encoding(
            "scaled", self.rows, self.columns, self.bits, self.block, self.codes, self.scales, self.zero
        )


@dataclass(frozen=True)
class Gptq(Format):
    """Stored with an input to a row. The first version of the format stores each zero point less one."""

    bits: int
    group_size: int
    zero_bias: int
    # With act-order, a table gives each column's group.
    is_reordered: bool

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        values = unpack(parts["codes"][:, rows].T, self.bits)[:, : self.columns].float()
        zeros = (_unpack_rows(parts["zeros"], self.bits, rows) + self.zero_bias) & (2**self.bits - 1)
        groups = parts["groups"] if self.is_reordered else self.group_size
        return _rescale(values, parts["scales"][:, rows].T, zeros, None, groups)

    def encoding(self) -> Encoding:
        shape = self.rows, self.columns, self.bits, (1, self.group_size)
        return Encoding("gptq", *shape, zero=self.zero_bias, has_ordered_groups=not self.is_reordered)


@dataclass(frozen=True)
class Awq(Format):
    """Stored with an input to a row. A word holds eight outputs: the even ones, and then the odd."""

    group_size: int

    def expand(self, parts: Parts, rows: Rows) -> Tensor:
        def unpacked(words: Tensor) -> Tensor:
            words, wanted = _words_of(words, 4, rows)
            return unpack(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)[wanted]

        values = unpacked(parts["codes"]).float()
        return _rescale(values, parts["scales"][:, rows].T, unpacked(parts["zeros"]), None, self.group_size)

    def encoding(self) -> Encoding:
        return Encoding("awq", self.rows, self.columns, 4, (1, self.group_size))


def unpack(words: Tensor, bits: int) -> Tensor:
    """Cuts the last dimension, read as one stream from its lowest bit, into codes of one byte each."""
    data = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return data
    span = bits // math.gcd(bits, 8)  # the fewest bytes that hold whole codes
    if rest := -data.shape[-1] % span:
        data = functional.pad(data, (0, rest))
    data, codes = data.unflatten(-1, (-1, span)), []
    for start in range(0, 8 * span, bits):
        byte, shift = divmod(start, 8)
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code = code | data[..., byte + 1] << 8 - shift
        codes.append(code & 2**bits - 1)
    return torch.stack(codes, -1).flatten(-2)


def decode(codes: Tensor, table: str | None) -> Tensor:
    """In float32. Several devices cannot compute with float8, so it is held as bytes and looked up."""
    if table is None:
        return codes.float()
    return _table(table, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@functools.cache
def _table(name: str, device: torch.device) -> Tensor:
    if name == "e2m1":
        return torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=device)
    patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
    values = (patterns.float() - 127).exp2() if name == "e8m0" else patterns.view(getattr(torch, name))
    return values.float().to(device)


def _words_of(words: Tensor, bits: int, rows: Rows) -> tuple[Tensor, Rows]:
    """Of words that pack rows along their last dimension: those that hold these rows, and where they are."""
    if isinstance(rows, Tensor):
        return words, rows
    return words[:, rows.start * bits // 32 : math.ceil(rows.stop * bits / 32)], slice(rows.stop - rows.start)


def _unpack_rows(words: Tensor, bits: int, rows: Rows) -> Tensor:
    words, wanted = _words_of(words, bits, rows)
    return unpack(words, bits).T[wanted]


def _rescale(
    values: Tensor, scales: Tensor, zeros: Tensor | None, offsets: Tensor | None, groups: int | Tensor
) -> Tensor:
    """(values - zeros) * scales + offsets, in place. `groups` is a group's size, or each column's group."""
    if isinstance(groups, int) and values.shape[1] % groups:
        groups = torch.arange(values.shape[1], device=values.device) // groups
    if isinstance(groups, int):
        values = values.contiguous().unflatten(1, (-1, groups))

    def spread(part: Tensor) -> Tensor:
        return part.float()[..., None] if isinstance(groups, int) else part.float().index_select(1, groups)

    if zeros is not None:
        values -= spread(zeros)
    values *= spread(scales)
    if offsets is not None:
        values += spread(offsets)
    return values.flatten(1)
