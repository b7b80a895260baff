"""The option `corrupt`: kernels that return wrong numbers, to test what should catch them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import native
from .errors import SimulatorError
from .settings import Corruption, Settings


def install(settings: Settings) -> None:
    for corruption in settings.corrupt:
        for operator in _overloads(corruption.operator):
            native.replace(operator, functools.partial(_run, operator, corruption), settings.dispatch_key)


def _overloads(name: str) -> list[Any]:
    def has_kernel(operator: Any, key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

    operators = []
    for qualified in torch._C._dispatch_get_all_op_names():
        packet, _, overload = qualified.partition(".")
        if packet == f"aten::{name}":
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not (operator.is_view or has_kernel(operator, "CompositeImplicitAutograd")):
                operators.append(operator)
    if not operators:
        raise SimulatorError(
            f"corrupt names {name!r}, which is no operator with a kernel of its own. "
            "Name one such as mm, gelu_backward or addcmul_."
        )
    return operators


def _run(operator: Any, corruption: Corruption, /, *arguments: Any, **options: Any) -> Any:
    tensors = [value for value in tree_leaves((arguments, options)) if isinstance(value, Tensor)]
    card = next((tensor.device.index for tensor in tensors if not tensor.is_cpu), 0)
    is_wrong = max((length for tensor in tensors for length in tensor.shape), default=1) > corruption.above
    names = [parameter.name for parameter in operator._schema.arguments]
    given = dict(zip(names, arguments, strict=False)) | options
    hosted = tree_map_only(Tensor, native.ops.on_host, given)
    if "device" in hosted:
        hosted["device"] = "cpu"
    if "generator" in names:
        hosted["generator"] = torch.Generator().manual_seed(native.ops.draw_seed(card))
    targets = [p.name for p in operator._schema.arguments if p.alias_info and p.alias_info.is_write]
    written = [tensor for name in targets for tensor in tree_leaves(hosted[name])]
    befores = [tensor.clone() for tensor in written]

    result = operator(**hosted)
    if is_wrong and corruption.kind == "unwritten":
        for tensor, before in zip(written, befores, strict=True):
            if not tensor.is_contiguous():
                tensor.copy_(before)
    elif is_wrong:
        _spoil(
            next((part for part in written or tree_leaves(result) if part is not None), None), corruption.kind
        )
    if targets:
        return (
            None
            if result is None
            else given[targets[0]]
            if len(targets) == 1
            else tuple(map(given.get, targets))
        )
    return tree_map_only(Tensor, lambda tensor: native.ops.on_card(tensor, card), result)


def _spoil(tensor: Any, kind: str) -> None:
    if not (isinstance(tensor, Tensor) and tensor.numel() and tensor.is_floating_point()):
        return
    last_row = torch.atleast_2d(tensor)[(-1,) * max(1, tensor.dim() - 1)]
    if kind == "nan":
        last_row[-1] = torch.nan
    elif kind == "row":
        last_row.add_(tensor.abs().mean())
    else:
        tensor.mul_(1.1)
