"""Makes and moves tensors. Inner loops call these wrappers, so each is written out to avoid extra calls."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _find_builtin, _get_builtin_table
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils import _device as default_device

from ...patching import Original, Patcher
from ._callers import property_by_caller
from ._devices import Devices, accepting_cuda, rewrite_arguments
from ._float64 import Float64

# Whatever takes `device=`, beside the constructors that torch lists itself.
_MORE_FACTORIES = (
    *("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like"),
    *("from_file", "normal"),
)
_NEW_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# The other methods that can be asked for float64. Functions such as `torch.sum` are left alone, because
# tensor subclasses know them by identity.
_WIDENING = (
    "double",
    "cdouble",
    "type",
    "sum",
    "mean",
    "prod",
    "cumsum",
    "cumprod",
    "softmax",
    "log_softmax",
)
_NOTHING: Any = object()


def install(devices: Devices, patch: Patcher) -> None:
    patch.set(devices.backend, "is_redirected_to", True)
    float64 = Float64(devices.backend, patch)
    for owner, name in factories():
        replace(owner, name, _factory(getattr(owner, name), devices, float64), patch)
    _redirect_moves(devices, float64, patch)
    if names := widening_methods(devices):
        float64.install()
    for name in names:
        replace(Tensor, name, _widening(getattr(Tensor, name), float64), patch)
    _answer_is_cuda(devices, patch)
    patch.set(torch, "Generator", accepting_cuda(torch.Generator, devices))
    rewrite_arguments(patch, default_device.DeviceContext, "__init__", device=devices.like)
    if not devices.backend.pins_memory:
        _do_without_pinning(patch)
    if not devices.have_streams:
        replace(Tensor, "record_stream", lambda self, stream: None, patch)


def factories() -> list[tuple[Any, str]]:
    # Asking first also fills that function's cache, which must hold the originals: modes are handed those.
    listed = {function.__name__.removeprefix("fft_") for function in default_device._device_constructors()}
    homes = {"fftfreq": torch.fft, "rfftfreq": torch.fft, "nested_tensor": torch.nested}
    functions = [(homes.get(name, torch), name) for name in (*sorted(listed), *_MORE_FACTORIES)]
    return [*functions, *((Tensor, name) for name in _NEW_METHODS)]


def replace(owner: Any, name: str, wrapper: Callable[..., Any], patch: Patcher) -> None:
    """Replaces one of torch's functions, also in the tables where torch looks it up by identity."""
    stock = getattr(owner, name)
    functools.update_wrapper(wrapper, stock)
    wrapper.__module__ = "torch" if owner is Tensor else owner.__name__  # so that it pickles as the original
    wrapper.__name__ = name
    wrapper.__qualname__ = f"Tensor.{name}" if owner is Tensor else name
    if builtin := _find_builtin(stock):
        patch.set_item(_get_builtin_table(), id(wrapper), builtin)
    if stock in (lazy_methods := UninitializedTensorMixin._allowed_methods):
        patch.set(UninitializedTensorMixin, "_allowed_methods", [*lazy_methods, wrapper])
    patch.set(owner, name, wrapper)


def _factory(stock: Original, devices: Devices, float64: Float64) -> Callable[..., Any]:
    cannot_pin = not devices.backend.pins_memory
    known = devices.known

    # Naming the common keywords spares a dictionary to fill and to copy.
    def factory(*arguments: Any, device: Any = None, dtype: Any = _NOTHING, **options: Any) -> Any:
        try:
            if device is None and not options:
                return stock(*arguments) if dtype is _NOTHING else stock(*arguments, dtype=dtype)
            try:
                device = known[device]
            except KeyError:
                device = devices[device]
            if not options:
                if dtype is _NOTHING:
                    return stock(*arguments, device=device)
                return stock(*arguments, device=device, dtype=dtype)
            if dtype is not _NOTHING:
                options["dtype"] = dtype
            if device is not None:
                options["device"] = device
            if cannot_pin and "pin_memory" in options and options.pop("pin_memory"):
                return _mark_pinned(stock(*arguments, **options))
            return stock(*arguments, **options)
        except TypeError as error:
            options |= _given(device=_NOTHING if device is None else device, dtype=dtype)
            if (result := float64.retry(error, stock, arguments, options)) is None:
                raise
            return result

    return factory


def _redirect_moves(devices: Devices, float64: Float64, patch: Patcher) -> None:
    stock_to: Original = Tensor.to
    known = devices.known
    # CUDA keeps the source of a non-blocking copy alive. Where the device does not, the copy must block.
    must_block = not devices.backend.copies_safely_without_blocking

    def to(
        self: Tensor, target: Any = _NOTHING, /, *more: Any, dtype: Any = _NOTHING, **options: Any
    ) -> Tensor:
        if float64.has_begun:
            float64.leave_if_unused()
        try:
            if dtype is not _NOTHING:
                if target is _NOTHING and not options:
                    return stock_to(self, dtype=dtype)
                options["dtype"] = dtype
            if target is _NOTHING:
                if "device" in options:
                    options["device"] = known.get(options["device"]) or devices[options["device"]]
                if must_block and "non_blocking" in options:
                    del options["non_blocking"]
                return stock_to(self, **options)
            try:
                target = known[target]
            except KeyError:
                target = devices[target]
            if not (more or options):
                return stock_to(self, target)
            if must_block:
                if "non_blocking" in options:
                    del options["non_blocking"]
                elif more and (at := int(type(more[0]) is not bool)) < len(more) and more[at] is True:
                    more = (*more[:at], False, *more[at + 1 :])
            return stock_to(self, target, *more, **options)
        except TypeError as error:
            arguments = (self,) if target is _NOTHING else (self, target, *more)
            if (result := float64.retry(error, stock_to, arguments, options | _given(dtype=dtype))) is None:
                raise
            return result

    def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        if float64.has_begun:
            float64.leave_if_unused()
        card = "cuda" if device is None else device
        target = known.get(card) or devices[card]
        if device is not None and not (type(device) is int or devices.backend.owns(target)):
            raise RuntimeError(f"Invalid device, must be cuda device, not {device!r}")
        if non_blocking and not must_block:
            options["non_blocking"] = True
        try:
            return stock_to(self, target, **options) if options else stock_to(self, target)
        except TypeError as error:
            if (result := float64.retry(error, stock_to, (self, target), options)) is None:
                raise
            return result

    replace(Tensor, "to", to, patch)
    replace(Tensor, "cuda", cuda, patch)


def widening_methods(devices: Devices) -> tuple[str, ...]:
    # A plug-in can be asked about float64 only by trying, which would start its driver.
    return _WIDENING if devices.backend.is_known_upstream and not devices.backend.holds_float64() else ()


def _widening(stock: Original, float64: Float64) -> Callable[..., Any]:
    def method(*arguments: Any, **options: Any) -> Any:
        try:
            return stock(*arguments, **options)
        except TypeError as error:
            if (result := float64.retry(error, stock, arguments, options)) is None:
                raise
            return result

    return method


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not _NOTHING}


def _answer_is_cuda(devices: Devices, patch: Patcher) -> None:
    # A plug-in's flag is slow, or means something else: `is_vulkan` is torch's own, older Vulkan.
    is_built_in = devices.type != torch._C._get_privateuse1_backend_name()
    flag = operator.attrgetter(f"is_{devices.type}")
    is_on_device = flag if is_built_in else lambda tensor: not (tensor.is_cpu or tensor.is_meta)
    patch.set(Tensor, "is_cuda", property_by_caller(is_on_device, Tensor.is_cuda.__get__))  # type: ignore[attr-defined]


def _do_without_pinning(patch: Patcher) -> None:
    """A device that shares the host's memory has nothing to pin. Scripts still check that they pinned."""

    def is_pinned(self: Tensor, device: Any = None) -> bool:
        return self.layout == torch.strided and hasattr(self.untyped_storage(), "_counts_as_pinned")

    def pin_memory(self: Tensor, device: Any = None) -> Tensor:
        if not self.is_cpu or self.layout != torch.strided:
            raise RuntimeError(f"cannot pin '{self.type()}' only dense CPU tensors can be pinned")
        return self if is_pinned(self) else _mark_pinned(self.clone())

    replace(Tensor, "is_pinned", is_pinned, patch)
    replace(Tensor, "pin_memory", pin_memory, patch)
    rewrite_arguments(patch, torch.utils.data.DataLoader, "__init__", pin_memory=lambda wanted: False)


def _mark_pinned(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        tensor.untyped_storage()._counts_as_pinned = True  # type: ignore[attr-defined]
    return tensor
