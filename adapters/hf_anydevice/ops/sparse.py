"""Two ways round a device that has no sparse tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._messages import warn_once
from ..backends import Backend
from ..patching import Original
from .replacing import Replacing


def dense_instead(backend: Backend) -> Replacing:
    """For a matrix that is no larger than the weight that it changes."""

    def build(original: Original, indices: Tensor, values: Tensor, size: Any, **options: Any) -> Tensor:
        if not backend.owns(values.device):
            return original(indices, values, size, **options)
        return values.new_zeros(size).index_put(tuple(indices.long()), values, accumulate=True)

    def coalesce(original: Original, matrix: Tensor) -> Tensor:
        return original(matrix) if matrix.is_sparse else matrix

    return Replacing({torch.sparse_coo_tensor: build, Tensor.coalesce: coalesce})


def sparse_on_cpu(backend: Backend) -> Replacing:
    """For results that would be too large if dense."""

    def convert(original: Original, dense: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if backend.owns(dense.device):
            warn_once(f"{backend.name} has no sparse tensors, so sparse results are on the CPU.")
            dense = dense.cpu()
        return original(dense, *arguments, **options)

    return Replacing({Tensor.to_sparse: convert})
