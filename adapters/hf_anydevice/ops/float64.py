"""Computes a function's float64 steps on the CPU, and leaves everything else on the device."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .._messages import warn_once
from .._modes import may_leave_graph, runs_eagerly
from ..backends import Backend
from ..patching import Original
from .schemas import tensors_in

NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_share_memory = vars(torch._C)["_is_alias_of"]
_WIDENING = ("double", "cdouble")
_WRITING = re.compile(r"__setitem__|__i(add|sub|mul|\w*div|pow|mod)__|.*[^_]_(\.\w+)?")
# These change how a tensor is seen, and not its values.
_RESHAPING = ("requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "resize_")
# These need the very tensors that are in the graph, and not copies.
_DIFFERENTIATING = ("backward", "grad")
_VIEWS = ("T", "mT", "H", "mH", "data", "real", "imag")


@functools.cache
def guard(backend: Backend) -> Original:
    """A wrapper for such a function. It is always the same one, so that wrapping twice runs it once."""

    def run(original: Original, /, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            return _run(original, arguments, options, backend)
        # The compiler cannot follow the mode. Leaving the graph is worth it only to avoid an error.
        if backend.float64() == "refused" and may_leave_graph():
            return torch.compiler.disable(_run)(original, arguments, options, backend)
        return original(*arguments, **options)

    return run


def _run(original: Original, arguments: tuple[Any, ...], options: dict[str, Any], backend: Backend) -> Any:
    support = backend.float64()
    is_nested = any(
        isinstance(mode, _OnCpu) and mode.is_at_work for mode in _get_current_function_mode_stack()
    )
    if is_nested or support == "true" or (support == "rounded" and not runs_eagerly()):
        return original(*arguments, **options)
    with (_Rounded if backend.holds_float64() else Refused)(backend) as mode:
        result = original(*arguments, **options)
    if mode.has_computed:
        warn_once(
            f"{original.__qualname__} needs float64, which {backend.name} lacks, so it runs on the CPU."
        )
    return mode.finish(result)


class _OnCpu(TorchFunctionMode):
    """Runs each call that involves float64 and the device on the CPU. A subclass places what comes of it."""

    is_at_work = True

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self.has_computed = False
        # For a tensor on the CPU, the device that the code believes it to be on.
        self._homes = WeakIdKeyDictionary()
        # For a tensor on the device, its unrounded values on the CPU.
        self._exact = WeakIdKeyDictionary()

    def finish(self, result: Any) -> Any:
        return result

    def _place(self, result: Any, home: torch.device, call: functools.partial[Any], copies: Any) -> Any:
        """`result` is what `call` gave for `copies`, which are its arguments on the CPU."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **kwargs or {})
        values, name = tree_leaves((args, call.keywords)), getattr(func, "__name__", "")
        is_wide = name in _WIDENING or any(map(_is_wide, values))
        home = next(filter(None, map(self._home, values)), None) if is_wide else None
        if home is None or name in _DIFFERENTIATING or any(map(self._is_device_generator, values)):
            return call()
        # A property, as `is_cuda` is under `hf-anydevice run`, may have no name.
        if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) not in _VIEWS:
            return home if attribute == "device" else call()
        if name == "__set__" or name in _RESHAPING:
            self._forget(args[0])
            return call()
        self.has_computed = True
        copies, options = tree_map(self._to_cpu, (args, call.keywords))
        result = func(*copies, **options)
        if _WRITING.fullmatch(name) and args:
            return _written_back(args[0], copies[0], result)
        if getattr(func, "__module__", "") == "torch.nn.init":  # it passes its target by keyword
            with torch.no_grad():
                return _written_back(call.keywords["tensor"], options["tensor"], result)
        if options.get("out") is not None:
            return _written_back(call.keywords["out"], options["out"], result)
        if name == "cpu" or names_cpu(values):
            return tree_map_only(Tensor, Tensor.clone, result)  # these are now the CPU's own
        return self._place(result, home, call, (copies, options))

    def _forget(self, tensor: Tensor) -> None:
        """With its views, whose values would otherwise miss what is written to it from now on."""
        for known in list(self._exact) if tensor in self._exact else ():
            if _share_memory(known, tensor):
                del self._exact[known]

    def _is_device_generator(self, value: object) -> bool:
        return isinstance(value, torch.Generator) and self._backend.owns(value.device)

    def _home(self, value: object) -> torch.device | None:
        if isinstance(value, Tensor):
            return value.device if self._backend.owns(value.device) else self._homes.get(value)
        is_named = isinstance(value, str | torch.device) and self._backend.owns(value)
        return torch.device(str(value)) if is_named else None

    def _to_cpu(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return "cpu" if self._home(value) else value
        if value in self._exact:
            return self._exact[value]
        return value.cpu() if self._backend.owns(value.device) else value


class Refused(_OnCpu):
    """For a device that cannot hold float64. Such tensors stay on the CPU while the function runs."""

    def finish(self, result: Any) -> Any:
        """A result that is still in float64 is rounded once, and moved."""

        def narrowed(tensor: Tensor) -> Tensor:
            return (
                tensor.to(NARROW[tensor.dtype]).to(self._homes[tensor]) if tensor in self._homes else tensor
            )

        is_any_away = any(tensor in self._homes for tensor in tensors_in(result))
        return tree_map_only(Tensor, narrowed, result) if is_any_away else result

    def _place(self, result: Any, home: torch.device, call: functools.partial[Any], copies: Any) -> Any:
        def placed(tensor: Tensor) -> Tensor:
            if tensor.dtype not in NARROW:
                return tensor.to(home)
            if tensor not in self._homes and any(tensor is given for given in call.args):
                tensor = tensor.clone()  # after `constant.to(device)`, the constant is still the CPU's
            self._homes[tensor] = home
            return tensor

        return tree_map_only(Tensor, placed, result)


class _Rounded(_OnCpu):
    """For a device that holds float64, but rounds it. The code gets the tensors that it would get without us.

    So views, writes and tensors that it keeps behave as ever. Only the function's own later steps read the
    unrounded values.
    """

    def _place(self, result: Any, home: torch.device, call: functools.partial[Any], copies: Any) -> Any:
        exact = tensors_in(result)
        given = zip(tensors_in((call.args, call.keywords)), tensors_in(copies), strict=True)
        viewed = [one for one, copy in given if any(_share_memory(copy, part) for part in exact)]
        placed = call() if viewed else tree_map_only(Tensor, lambda tensor: tensor.to(home), result)
        # A tensor from outside the function may be written through another of its views, so it is read anew.
        if all(tensor in self._exact for tensor in viewed):
            for tensor, values in zip(tensors_in(placed), exact, strict=True):
                if tensor.dtype in NARROW:
                    self._exact[tensor] = values
        return placed


def _written_back(targets: Any, copies: Any, result: Any) -> Any:
    for target, copy in zip(tensors_in(targets), tensors_in(copies), strict=True):
        if copy is not target:
            (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)
    return None if result is None else targets


def names_cpu(values: Iterable[Any]) -> bool:
    return any(isinstance(value, str | torch.device) and str(value) == "cpu" for value in values)


def names_float64(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether the call asks for float64, and does not merely move data that has it."""
    values = (*arguments, *options.values(), torch.get_default_dtype())
    is_named = any(value is dtype for value in values for dtype in (*NARROW, float, complex))
    return is_named or function.__name__ in _WIDENING


def _is_wide(value: object) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype in NARROW
