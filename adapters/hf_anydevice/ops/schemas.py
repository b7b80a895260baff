"""What an operator's schema says about a call."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


@functools.cache
def operator(name: str, namespace: str = "aten") -> Any:
    """For a name such as `add.Tensor`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def returns_view(name: str) -> bool:
    packet, _, overload = name.partition(".")
    returns = torch._C._get_schema(f"aten::{packet}", overload).returns
    return any(value.alias_info is not None and not value.alias_info.is_write for value in returns)


def by_name(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Every argument, in the schema's order, with the defaults."""
    return {
        parameter.name: arguments[place]
        if place < len(arguments)
        else options.get(parameter.name, parameter.default_value)
        for place, parameter in enumerate(operator._schema.arguments)
    }


def written(operator: Any, given: dict[str, Any]) -> list[str]:
    """The arguments that the call changes. Batch normalization does not declare its own."""
    keeps_statistics = given.get("training") or given.get("use_input_stats")
    return [
        parameter.name
        for parameter in operator._schema.arguments
        if (parameter.alias_info is not None and parameter.alias_info.is_write)
        or (keeps_statistics and parameter.name in ("running_mean", "running_var"))
    ]


def tensors_in(tree: Any) -> list[Tensor]:
    return [value for value in tree_leaves(tree) if isinstance(value, Tensor)]


def other_forms(operator: Any) -> list[Any]:
    """The in-place and `out=` overloads that compute what this one does."""
    namespace, _, name = operator._schema.name.partition("::")
    packets = (getattr(getattr(torch.ops, namespace), packet, None) for packet in (name, f"{name}_"))
    overloads = (getattr(packet, form) for packet in packets if packet for form in packet.overloads())
    return [form for form in overloads if form is not operator and _inputs(form) == _inputs(operator)]


def outputs(operator: Any) -> list[str]:
    """The names under which an `out=` form takes the tensors that it fills."""
    return [parameter.name for parameter in operator._schema.arguments if parameter.is_out]


def _inputs(operator: Any) -> list[tuple[str, str]]:
    return [(given.name, str(given.type)) for given in operator._schema.arguments if not given.is_out]
