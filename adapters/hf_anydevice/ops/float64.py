"""Keeps a function's float64 tensors on the CPU, and everything else on the device.

Only functions whose code names float64 run under the mode, so no other operator pays for it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .._messages import warn_once
from .._modes import may_leave_graph
from ..backends import Backend
from ..patching import Original, Patcher

_NAMES = frozenset(("float64", "double", "complex128", "cdouble"))
NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_WIDENING = ("double", "cdouble")
_WRITING = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


def guard_steps(module: ModuleType, backend: Backend, patch: Patcher, unless: Collection[str] = ()) -> None:
    """Wrap each function of the module that names float64, and none of the names in `unless`."""
    for owner, name, function in list(functions(module)):
        if is_step(function, backend) and set(code_of(function).co_names).isdisjoint(unless):
            patch.around(owner, name)(guard(backend))


@functools.cache
def guard(backend: Backend) -> Original:
    """Always the same wrapper, so that a step that is guarded again runs in it once."""

    def run(original: Original, /, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            return _run(original, arguments, options, backend)
        # The compiler cannot follow the mode. Leaving the graph is worth it only to avoid an error.
        if backend.float64() == "refused" and may_leave_graph():
            return torch.compiler.disable(_run)(original, arguments, options, backend)
        return original(*arguments, **options)

    return run


def functions(module: ModuleType) -> Iterator[tuple[object, str, FunctionType]]:
    own = vars(module).get("__name__")
    classes = [
        value for value in vars(module).values() if type(value) is not FunctionType and _is_class(value, own)
    ]
    for owner in (module, *classes):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType and function.__module__ == own:
                yield owner, name, function


def _is_class(value: object, module_name: str | None) -> bool:
    return issubclass(type(value), type) and value.__module__ == module_name


def code_of(function: FunctionType) -> CodeType:
    return getattr(inspect.unwrap(function), "__code__", function.__code__)


def is_step(function: FunctionType, backend: Backend) -> bool:
    code = code_of(function)
    uses_torch = "torch" in code.co_names or "double" in code.co_names
    # A function that names the device has chosen what to do there.
    if _NAMES.isdisjoint(code.co_names) or not uses_torch or backend.device_type in code.co_consts:
        return False
    # Whisper's timestamps: slowing all of decoding for them is worth it only where they would raise.
    return code.co_name != "generate" or not backend.is_known_upstream


def _run(original: Original, arguments: tuple[Any, ...], options: dict[str, Any], backend: Backend) -> Any:
    is_nested = any(isinstance(mode, _WideOnCpu) for mode in _get_current_function_mode_stack())
    if is_nested or backend.float64() == "true":
        return original(*arguments, **options)
    with _WideOnCpu(backend) as mode:
        result = original(*arguments, **options)
    if not mode.has_moved:
        return result
    warn_once(f"{original.__qualname__} needs float64, which {backend.name} lacks, so it runs on the CPU.")
    return (
        tree_map_only(Tensor, mode.narrowed, result)
        if any(map(mode.is_away, tree_leaves(result)))
        else result
    )


class _WideOnCpu(TorchFunctionMode):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        # For each wide tensor that stands in on the CPU, the device that the code believes it is on.
        self.homes = WeakIdKeyDictionary()
        self.has_moved = False

    def is_away(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self.homes

    def narrowed(self, tensor: Tensor) -> Tensor:
        """A result that is still wide is rounded once, at the end, since the device cannot hold it."""
        return tensor.to(NARROW[tensor.dtype]).to(self.homes[tensor]) if tensor in self.homes else tensor

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        values = tree_leaves((args, kwargs))
        name = getattr(func, "__name__", "")
        is_wide = name in _WIDENING or any(map(_is_wide, values))
        home = next(filter(None, map(self._home, values)), None) if is_wide else None
        if home is None:
            return func(*args, **kwargs)
        if func is Tensor.cpu and self.is_away(args[0]):
            return args[0].clone()  # now truly a CPU tensor
        self.has_moved = True
        cpu_args = tree_map(self._to_cpu, args)
        result = func(*cpu_args, **tree_map(self._to_cpu, kwargs))
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(args[0], Tensor) and cpu_args[0] is not args[0]:
            args[0].copy_(cpu_args[0])
            return None if result is None else args[0]
        return tree_map_only(Tensor, lambda tensor: self._place(tensor, home, args), result)

    def _home(self, value: object) -> torch.device | None:
        if isinstance(value, Tensor):
            return value.device if self._backend.owns(value.device) else self.homes.get(value)
        return (
            torch.device(value)
            if isinstance(value, str | torch.device) and self._backend.owns(value)
            else None
        )

    def _to_cpu(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.cpu() if self._backend.owns(value.device) else value
        return "cpu" if self._home(value) else value

    def _place(self, tensor: Tensor, home: torch.device, inputs: tuple[Any, ...]) -> Tensor:
        if tensor.dtype not in NARROW:
            return tensor.to(home)
        if tensor not in self.homes and any(tensor is value for value in inputs):
            # `constant.to(device)` must not turn the caller's own tensor into a stand-in.
            tensor = tensor.clone()
        self.homes[tensor] = home
        return tensor


def _is_wide(value: object) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype in NARROW
