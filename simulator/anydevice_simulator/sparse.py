"""Sparse COO tensors, with the operators that torch's dispatch table gives the device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from . import native, operator_table

# Their kernel is every device's: it only holds, or hands out, the two dense tensors.
_WITHOUT_ARITHMETIC = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty.memory_format"),
    *("_indices", "_values", "indices", "values", "_nnz", "_dimI", "_dimV", "sparse_dim", "dense_dim"),
    *("is_coalesced", "_coalesced_", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "zero_"),
    *("resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"),
}
_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)


def install(key: str) -> None:
    names = operator_table.having(f"Sparse{key}") & native.with_kernel_for("SparseCPU")
    runners = {name: _run_in_place if name in _WITHOUT_ARITHMETIC else _run_on_host for name in names}
    native.register({name: functools.partial(run, name) for name, run in runners.items()}, f"Sparse{key}")
    for name in operator_table.having(key) & {"_to_sparse", "_to_sparse.sparse_dim"}:
        native.register({name: functools.partial(_run_on_host, name)}, key)


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _run_in_place(name: str, /, *arguments: Any, **options: Any) -> Any:
    return _operator(name).redispatch(_HOST, *arguments, **options)


def _run_on_host(name: str, /, *arguments: Any, **options: Any) -> Any:
    tensors = [value for value in tree_leaves((arguments, options)) if isinstance(value, Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but aten::{name} got {devices}")
    copies = {id(tensor): tensor.cpu() for tensor in tensors}
    given = {id(copies[id(tensor)]): tensor for tensor in tensors}
    arguments, options = tree_map(lambda value: copies.get(id(value), value), (arguments, options))

    def back(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.layout not in (torch.strided, torch.sparse_coo):
            raise NotImplementedError("The simulated device holds no compressed sparse tensors")
        if id(value) not in given:
            return value.to(next(iter(devices)))
        written = given[id(value)]
        return (written if written.is_sparse else written.resize_(value.shape)).copy_(value)

    return tree_map(back, _operator(name)(*arguments, **options))
