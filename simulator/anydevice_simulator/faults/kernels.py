"""Puts faults between the dispatcher and a device's kernels, where no caller can avoid them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import native
from ..settings import Settings
from .call import Act, Call

_FORMULAS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def lay_over(name: str, acts: Sequence[Act], settings: Settings) -> None:
    """Over every form of this operator of aten. One that this torch or device lacks is skipped."""
    for operator in forms_of([name, f"{name}_"], settings.dispatch_key):
        wrap(operator, acts, settings)


def wrap(operator: Any, acts: Sequence[Act], settings: Settings) -> None:
    key = settings.dispatch_key
    parameters = operator._schema.arguments
    names = [parameter.name for parameter in parameters]
    defaults = {each.name: each.default_value for each in parameters if not each.kwarg_only}
    keywords = {each.name: each.default_value for each in parameters if each.kwarg_only}
    written = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    family = operator.overloadpacket.__name__.removesuffix("_")
    beneath = _kernel_of(operator, key)

    def sound(keys: Any, given: dict[str, Any]) -> Any:
        return beneath(keys, *(given[name] for name in defaults), **{name: given[name] for name in keywords})

    def faulty(keys: Any, /, *arguments: Any, **options: Any) -> Any:
        given = {**defaults, **keywords, **dict(zip(names, arguments, strict=False)), **options}
        with (
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
        ):
            return Call(family, given, acts, functools.partial(sound, keys), written, settings.shrink).run()

    native.register({operator.name().removeprefix("aten::"): faulty}, key, with_keyset=True)


def _has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def forms_of(names: Sequence[str], key: str) -> list[Any]:
    """Those that reach a kernel of their own. torch makes the others by calling these."""
    packets = [getattr(torch.ops.aten, each, None) for each in names]
    forms = [getattr(packet, overload) for packet in filter(None, packets) for overload in packet.overloads()]
    forms = [form for form in forms if torch._C._dispatch_has_kernel(form.name())]
    return [form for form in forms if _has_kernel(form, key)] or [
        form
        for form in forms
        if torch.Tag.generated not in form.tags and any(_has_kernel(form, other) for other in _FORMULAS)
    ]


def _kernel_of(operator: Any, key: str) -> Callable[..., Any]:
    """The kernel that is there now. It takes the dispatch keys first."""
    if written := native.written_in_python(operator, key):
        return written
    if not hasattr(torch.library, "get_kernel"):
        return lambda keys, /, *arguments, **options: _on_host(operator, arguments, options)
    kernel = torch.library.get_kernel(operator, key).call_boxed
    tensors = [place for place, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"]

    def call(keys: Any, /, *arguments: Any, **options: Any) -> Any:
        # The 2 of `x * 2` reaches Python as a number, which only the operator itself takes for a tensor.
        if any(
            isinstance(arguments[place], int | float | complex) for place in tensors if place < len(arguments)
        ):
            if not torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
                return _on_host(operator.overloadpacket, arguments, options)  # its overload for a number
            return _on_host(operator, arguments, options)
        return kernel(keys, *arguments, **options)

    return call


def _on_host(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Runs the CPU's kernel over the device's memory, where the device's own kernel cannot be called."""
    leaves = tree_leaves((arguments, options))
    devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor) and (leaf.dim() or not leaf.is_cpu)}
    if len(devices) > 1 and operator is not torch.ops.aten.copy_.default:
        raise RuntimeError("Expected all tensors to be on the same device.")
    card = next((device.index for device in devices if device.type != "cpu"), -1)
    mirrors: list[tuple[Tensor, Tensor]] = []

    def mirrored(tensor: Tensor) -> Tensor:
        mirrors.append((tensor, native.ops.on_host(tensor)))
        return mirrors[-1][1]

    def returned(result: Tensor) -> Tensor:
        tensor = next((tensor for tensor, mirror in mirrors if mirror is result), None)
        if tensor is None:
            return native.ops.on_card(result, card)
        if (tensor.shape, tensor.data_ptr()) != (result.shape, result.data_ptr()):
            result = result.clone()
            native.ops.on_host(tensor.resize_(result.shape)).copy_(result)
        return tensor

    arguments, options = tree_map_only(Tensor, mirrored, (arguments, options))
    if "device" in options:
        options["device"] = "cpu"
    if "generator" in options:
        options["generator"] = torch.Generator("cpu").manual_seed(native.ops.draw_seed(max(card, 0)))
    return tree_map_only(Tensor, returned, operator(*arguments, **options))
