"""float64 in a script, on a device that refuses it. Nothing here runs until the device has refused a call.

Data that is only moved arrives as float32. What the script asks for by name is computed on the CPU. While
such a tensor lives, a function mode takes each call that uses it there too, and brings narrower results back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_function_stack
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map

from ..._messages import warn_once
from ..._modes import is_traced
from ...backends import Backend
from ...ops.float64 import NARROW, Refused, names_cpu, names_float64
from ...ops.narrowing import is_refusal, retry_narrowed
from ...patching import Original, Patcher


class Float64(Refused):
    def __init__(self, backend: Backend, patch: Patcher) -> None:
        super().__init__(backend)
        self._patch = patch
        # Whether the mode has ever been on. Hot paths look here first.
        self.has_begun = False

    @property
    def is_at_work(self) -> bool:  # type: ignore[override]
        return len(self._homes) > 0

    def retry(
        self, error: TypeError, function: Original, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Tensor | None:
        """The result of a call that has raised, or None if the error stands."""
        # Probes run with the modes off, and must learn the truth.
        is_served = self._patch.is_live and torch._C._is_torch_function_enabled() and not is_traced()
        if not (is_served and is_refusal(error)):
            return None
        is_weight = function.__name__ == "to" and isinstance(arguments[0], torch.nn.Parameter)
        if not (is_weight or names_float64(function, arguments, options)):
            return retry_narrowed(error, function, arguments, options, self._backend)
        if self._is_device_generator(options.get("generator")):
            return None
        with torch._C.DisableTorchFunction():
            copies = tree_map(self._to_cpu, (arguments, options))
            result = function(*copies[0], **copies[1])
            if names_cpu((*arguments, *options.values())):
                return result
            home = torch.empty(0, dtype=torch.uint8, device=self._backend.device_type).device
            result = self._place(result, home, functools.partial(function, *arguments), copies)
        warn_once(f"{self._backend.name} has no float64, so what the script computes in it runs on the CPU.")
        self._enter()
        return result

    def leave_if_unused(self) -> None:
        if _len_torch_function_stack() and not self.is_at_work:
            self._leave()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if _len_torch_function_stack():
            self._leave()  # torch hides a mode during its own call, where `retry` may have entered it again
        for given in (*args, *kwargs.values()):
            for value in given if type(given) in (list, tuple) else (given,):
                if isinstance(value, Tensor) and value.dtype in NARROW and value in self._homes:
                    return self._follow(func, types, args, kwargs)
        return func(*args, **kwargs)

    def _follow(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func != Tensor.data.__set__:  # type: ignore[attr-defined]
            return super().__torch_function__(func, types, args, kwargs)
        # This is how a module converts and moves its weights.
        func(*args)
        self._homes.pop(args[0], None)
        if args[1] in self._homes:
            self._homes[args[0]] = self._homes[args[1]]
        return None

    def _enter(self) -> None:
        """Below the other modes, each of which takes the topmost one off when its `with` ends."""
        if not self.has_begun:
            self.has_begun = True
            self._patch.on_undo(self._homes.clear)
            self._patch.on_undo(self._leave)
            self._patch.around(DeviceContext, "__exit__")(self._making_way)
        if self not in _get_current_function_mode_stack():
            with _lifted_modes() as modes:
                modes.insert(0, self)

    def _leave(self) -> bool:
        if self not in _get_current_function_mode_stack():
            return False
        with _lifted_modes() as modes:
            modes[:] = [mode for mode in modes if mode is not self]
        return True

    def _making_way(self, original: Original, *arguments: Any) -> Any:
        """A default device insists on being the lowest mode when it ends."""
        if torch.compiler.is_dynamo_compiling() or not self._leave():
            return original(*arguments)
        try:
            return original(*arguments)
        finally:
            self._enter()


@contextlib.contextmanager
def _lifted_modes() -> Iterator[list[Any]]:
    """This thread's function modes, lowest first, as a list to edit."""
    modes = [_pop_mode() for _ in range(_len_torch_function_stack())][::-1]
    yield modes
    for mode in modes:
        _push_mode(mode)
