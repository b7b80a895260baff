"""Counts what a program asks of the device."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PRODUCTS = frozenset({"addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "linear", "matmul", "mm", "mv"})
_COPIES = frozenset({"_to_copy", "copy_", "to"})
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_READS_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


@dataclasses.dataclass
class Costs:
    operators: Counter[str] = dataclasses.field(default_factory=Counter)
    syncs: Counter[str] = dataclasses.field(default_factory=Counter)
    # MPS compiles a graph for each shape, and drops them all when its cache is emptied.
    matmul_shapes: set[str] = dataclasses.field(default_factory=set)
    cache_flushes: int = 0
    python_calls: Counter[str] = dataclasses.field(default_factory=Counter, compare=False)
    peak_bytes: int = dataclasses.field(default=0, compare=False)


class Meter(TorchDispatchMode):
    """A dispatch mode, since torch's profiler does not say which device a tensor is on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.costs = Costs()
        self._device_type = device.type

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The meter is never on while dynamo traces, and hiding from it would import it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if not any(map(self._is_on_device, inputs + outputs)):
            return result
        name = func.overloadpacket.__name__
        is_sync = self._makes_host_wait(func, name, args, inputs, outputs)
        if is_sync:
            self.costs.syncs[name] += 1
        # What is left asks about shapes or kernels, and gives the device no work.
        if is_sync or outputs or func._schema.is_mutable:
            self.costs.operators[name] += 1
        if name in PRODUCTS:
            self.costs.matmul_shapes.add(f"{name}{[tuple(factor.shape) for factor in inputs]}")
        elif name == "_grouped_mm" and _loops_over_groups(self._device_type) and len(inputs) == 3:
            sizes = inputs[2].cpu().diff(prepend=torch.zeros(1, device="cpu")).tolist()
            self.costs.matmul_shapes |= {f"mm{[size, inputs[1].shape[-2:]]}" for size in sizes if size}
        return result

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._device_type

    def _makes_host_wait(
        self, func: Any, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> bool:
        if name in _COPIES:
            return any(map(self._is_on_device, inputs)) and not self._is_on_device(outputs[0])
        if name in _INDEXING:
            return any(index.dtype == torch.bool and self._is_on_device(index) for index in _tensors(args[1]))
        if name == "_grouped_mm":  # without a kernel of the device's, torch reads the groups' ends and loops
            return _loops_over_groups(self._device_type) and any(map(self._is_on_device, inputs[2:]))
        return not _READS_VALUES.isdisjoint(func.tags)


def _loops_over_groups(device_type: str) -> bool:
    if device_type == "mps":
        return not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", "MPS")
    return device_type != "cuda" or torch.version.hip is not None


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
