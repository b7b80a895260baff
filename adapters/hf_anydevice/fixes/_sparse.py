"""Two ways round a device that has no sparse tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._messages import warn_once
from ..backends import Backend


class _Mode(TorchFunctionMode):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend


class DenseInstead(_Mode):
    """For a matrix that is no larger than the weight that it changes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.sparse_coo_tensor and self._backend.owns(args[1].device):
            indices, values, size = args
            return values.new_zeros(size).index_put(tuple(indices.long()), values, accumulate=True)
        if func is Tensor.coalesce and not args[0].is_sparse:
            return args[0]
        return func(*args, **kwargs or {})


class SparseOnCpu(_Mode):
    """For results that would be too large if dense."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to_sparse and self._backend.owns(args[0].device):
            warn_once(f"{self._backend.name} has no sparse tensors, so sparse results are on the CPU.")
            args = (args[0].cpu(), *args[1:])
        return func(*args, **kwargs or {})
