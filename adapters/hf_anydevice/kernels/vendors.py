"""Other people's kernels that read a checkpoint's bytes as they are. They only multiply.

torch's `_weight_int4pack_mm` is not among them. It wants the codes, and the scales with their zero points, in
layouts of its own, which would be a second copy of the weights.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ..backends import probes
from .encoding import GGML_TYPES, Encoding, Parts

# On a Mac torch refuses a matrix whose sides are no multiples of this.
_INT8_TILE = 32


class TorchInt8:
    """`_weight_int8pack_mm`: signed bytes, with a scale for each row."""

    def serves(self, encoding: Encoding, parts: Parts) -> bool:
        codes = parts["codes"]
        return (
            (encoding.codes, encoding.scales, encoding.block) == ("int8", None, (1, encoding.columns))
            and parts.keys() == {"codes", "scales"}
            and codes.ndim == 2
            and encoding.rows % _INT8_TILE == encoding.columns % _INT8_TILE == 0
            and probes.has_kernel("_weight_int8pack_mm", codes.device.type)
        )

    def product(
        self, inputs: Tensor, encoding: Encoding, parts: Parts, bias: Tensor | None, experts: Tensor | None
    ) -> Tensor:
        scales = parts["scales"].view(-1).to(inputs.dtype)
        result = torch._weight_int8pack_mm(inputs, parts["codes"], scales)
        return result if bias is None else result.add_(bias)


class Ggml:
    """ggml's kernels from the Hub, as transformers holds them."""

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded
        # Its folder is named after the revision.
        self.source = str(getattr(sys.modules.get(loaded.mul_mat_vec.__module__), "__file__", ""))

    @classmethod
    def if_loaded(cls) -> Ggml | None:
        """We never fetch them ourselves."""
        loaded = getattr(sys.modules.get("transformers.integrations.gguf.kernels"), "_gguf_kernel", None)
        return cls(loaded) if loaded else None

    def serves(self, encoding: Encoding, parts: Parts) -> bool:
        return encoding.family in GGML_TYPES and self._loaded.supports(GGML_TYPES[encoding.family])

    def product(
        self, inputs: Tensor, encoding: Encoding, parts: Parts, bias: Tensor | None, experts: Tensor | None
    ) -> Tensor:
        kind = GGML_TYPES[encoding.family], encoding.rows
        if experts is None:
            result = self._loaded.mul_mat_vec(parts["codes"], inputs, *kind)
        else:
            result = self._loaded.mul_mat_id(parts["codes"], inputs, experts.int()[:, None], *kind)[:, 0]
        if bias is not None:
            result = result + (bias if experts is None else bias[experts])
        return result.to(inputs.dtype)
