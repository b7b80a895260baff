"""What a kernel is told about a packed matrix, and what each language's kernels offer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

# A matrix's tensors by their role: "codes", and perhaps "scales", "zeros", "offsets" and "groups".
Parts = Mapping[str, Tensor]
Family = Literal["scaled", "gptq", "awq", "q4_0", "q8_0", "q4_k", "q5_k", "q6_k", "nf4"]
# The GGUF types among them, with the number of each in a file.
GGML_TYPES: dict[Family, int] = {"q4_0": 2, "q8_0": 8, "q4_k": 12, "q5_k": 13, "q6_k": 14}
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
# The number formats that our kernels read: of codes by their bits, and of scales.
CODES = {4: (None, "e2m1"), 8: (None, "int8", *FLOAT8)}
SCALES = (None, "e8m0", *FLOAT8)


@dataclass(frozen=True)
class Encoding:
    """How the parts hold one matrix. A row is an output, and a column is an input."""

    family: Family
    rows: int
    columns: int
    bits: int = 4
    # The rows and columns that share a scale.
    block: tuple[int, int] = (1, 32)
    # The number format of codes and scales that are not plain numbers: "e2m1", "e8m0" or one of float8.
    codes: str | None = None
    scales: str | None = None
    # "scaled" subtracts this from each code, and "gptq" adds it to each stored zero point.
    zero: int = 0
    # Most GPTQ files hold a part "groups" that only counts upwards. A kernel is faster without it.
    has_ordered_groups: bool = False


class Kernels(Protocol):
    """A module of kernels. Each call is one launch, and copies none of the parts."""

    def serves(self, encoding: Encoding, parts: Parts) -> bool:
        """Decides from shapes, types and strides alone. The parts may be a stack of experts."""

    def product(
        self, inputs: Tensor, encoding: Encoding, parts: Parts, bias: Tensor | None, experts: Tensor | None
    ) -> Tensor:
        """`inputs @ matrix.T + bias` for a few contiguous rows, summed in float32.

        With `experts`, the parts and the bias are stacks, and row i is multiplied by matrix `experts[i]`.
        """

    def expand(self, encoding: Encoding, parts: Parts, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """The values of these rows of one matrix.

        An embedding names a few rows by int64 numbers on the device. A number that is no row gives NaN.
        """
