"""float64 in a script, on a device that refuses it. Nothing here runs until the device has refused a call.

Data that is only moved arrives as float32, unless a model in float64 waits for it. What the script asks for
by name is computed on the CPU. While such a tensor lives, a function mode takes each call that uses it there
too, and brings narrower results back.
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
from torch.utils import checkpoint
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..._messages import warn_once
from ..._modes import is_traced
from ...backends import Backend
from ...ops.float64 import NARROW, Refused, names_cpu, names_float64
from ...ops.narrowing import is_refusal, retry_narrowed
from ...ops.schemas import tensors_in
from ...patching import Original, Patcher
from ._homes import Homes, memory_of


class Float64(Refused):
    def __init__(self, backend: Backend, patch: Patcher) -> None:
        super().__init__(backend)
        self._patch = patch
        self._homes = Homes()
        # The parameters that the mode has met. Each may since have left float64, or the device.
        self._weights = WeakIdKeyDictionary()
        self._is_moving_model = False
        # Whether the mode has ever been on. Hot paths look here first.
        self.has_begun = False

    @property
    def is_at_work(self) -> bool:  # type: ignore[override]
        return len(self._homes) > 0

    def install(self) -> None:
        self._patch.around(torch.nn.Module, "_apply")(self._moving_model)
        self._patch.around(torch._utils, "_rebuild_tensor")(self._loading)
        self._patch.set_item(checkpoint._allowed_determinism_checks_to_fns, "default", _to_compare)

    def retry(
        self, error: TypeError, function: Original, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Tensor | None:
        """The result of a call that has raised, or None if the error stands."""
        # Probes run with the modes off, and must learn the truth.
        is_served = self._patch.is_live and torch._C._is_torch_function_enabled() and not is_traced()
        if not (is_served and is_refusal(error)):
            return None
        if not (self._must_stay_wide(*arguments[:1]) or names_float64(function, arguments, options)):
            return retry_narrowed(error, function, arguments, options, self._backend)
        if self._is_device_generator(options.get("generator")):
            return None
        with torch._C.DisableTorchFunction():
            copies = tree_map(self._to_cpu, (arguments, options))
            result = function(*copies[0], **copies[1])
            if names_cpu((*arguments, *options.values())):
                return result
            if function.__name__ in ("as_tensor", "asarray"):
                result = result.clone()  # or a write would reach numpy's array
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
        self._weights.update((one, None) for one in tensors_in((args, kwargs)) if _is_weight(one))
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
        if attribute in ("is_cpu", f"is_{self._backend.device_type}"):
            return attribute != "is_cpu"
        if name in ("to", "type", "type_as") and len(args) > 1 and self._is_of_the_cpu(args[1]):
            return func(args[0].clone(), *args[1:], **kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if name == "type" and isinstance(result, str):
            return result.replace("torch.", f"torch.{self._backend.device_type}.")
        if attribute == "grad":
            self._keep_together([args[0]], [result])
        elif func is torch.autograd.grad and isinstance(result, tuple):
            self._keep_together(args[1], result)
        return result

    def _is_of_the_cpu(self, like: Any) -> bool:
        """A tensor there, or a type such as `torch.FloatTensor`."""
        if isinstance(like, Tensor):
            return like.is_cpu and like not in self._homes
        return type(like) is type(torch.FloatTensor) or (isinstance(like, str) and like.endswith("Tensor"))

    def _keep_together(self, tensors: Any, gradients: Any) -> None:
        for tensor, gradient in zip(tensors, gradients, strict=False):
            if gradient is not None and isinstance(tensor, Tensor) and tensor in self._homes:
                self._homes[gradient] = self._homes[tensor]

    def _place(self, result: Any, home: torch.device, call: functools.partial[Any], copies: Any) -> Any:
        """A view of one of the CPU's own tensors is copied, or that tensor would move with it."""
        given = tensors_in((call.args, call.keywords))
        own = {id(memory_of(tensor)) for tensor in given if tensor.is_cpu and tensor not in self._homes}
        result = tree_map_only(Tensor, lambda one: one.clone() if id(memory_of(one)) in own else one, result)
        return super()._place(result, home, call, copies)

    def _must_stay_wide(self, data: Any = None) -> bool:
        with torch._C.DisableTorchFunction():
            if _is_weight(data) or (isinstance(data, Tensor) and data in self._homes):
                return True
            return self._is_moving_model or any(weight in self._homes for weight in list(self._weights))

    def _moving_model(self, original: Original, model: Any, *arguments: Any, **options: Any) -> Any:
        """The buffers of a model in float64 keep it too, even those that move before its first weight."""
        if self._is_moving_model or not any(weight.dtype in NARROW for weight in model.parameters()):
            return original(model, *arguments, **options)
        self._is_moving_model = True
        try:
            return original(model, *arguments, **options)
        finally:
            self._is_moving_model = False

    def _loading(self, original: Original, storage: Any, *layout: Any) -> Any:
        """`torch.load` has put a tensor's bytes on the device already."""
        memory = storage._untyped_storage
        if storage.dtype not in NARROW or not self._backend.owns(memory.device):
            return original(storage, *layout)
        on_cpu = torch.storage.TypedStorage(wrap_storage=memory.cpu(), dtype=storage.dtype, _internal=True)
        return original(on_cpu, *layout).to(memory.device, storage.dtype)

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


def _to_compare(saved: Tensor) -> dict[str, Any]:
    """What a checkpoint's two passes must agree on. The mode answers `device` in only one of them."""
    device = None if saved.dtype in NARROW else saved.device
    return {"shape": saved.shape, "dtype": saved.dtype, "device": device}


def _is_weight(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


@contextlib.contextmanager
def _lifted_modes() -> Iterator[list[Any]]:
    """This thread's function modes, lowest first, as a list to edit."""
    modes = [_pop_mode() for _ in range(_len_torch_function_stack())][::-1]
    yield modes
    for mode in modes:
        _push_mode(mode)
