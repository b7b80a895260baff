"""Turns CUDA device arguments into this machine's."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...backends import Backend, best_device
from ...patching import Original, Patcher

_CUDA_NAME = re.compile(r"cuda(?::(0|[1-9][0-9]*))?")
# Few enough to remember. A tensor, which `Tensor.to` also takes, must not be kept alive.
_REMEMBERED = (str, int, torch.device, torch.dtype, type(None))


class Devices:
    """`devices[argument]` is the true device for a CUDA one or a card's number, else the argument itself."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.type: str = backend.device_type
        # The answers so far. Hot paths look here first, because a call would double their cost.
        self.known: dict[Any, Any] = {}
        self._is_translating = True

    def __getitem__(self, argument: Any) -> Any:
        if type(argument) not in _REMEMBERED:
            return self[str(argument)] if isinstance(argument, str) and self.is_cuda(argument) else argument
        if argument in self.known or not self._is_translating:
            return self.known.get(argument, argument)
        true = argument
        if isinstance(argument, int) and argument >= 0:
            true = self._card(argument)
        elif self.is_cuda(argument):
            true = self._card(torch.device(argument).index)
        elif isinstance(argument, torch.device) and argument.type == self.type:
            # `Module.to(1)` has already turned its number into a true device.
            index = argument.index
            if index and self.count and not self._sole_card:
                self._check_number(index)
        self.known[argument] = true
        return true

    def stop_translating(self) -> None:
        """Switches off the wrappers that the program still holds after `deactivate()`."""
        self._is_translating = False
        self.known.clear()

    @functools.cached_property
    def count(self) -> int:
        # Hiding every card is how CUDA scripts are kept on the CPU. Like CUDA, read it at the first use.
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
        if is_hidden or not self.backend.is_available():
            return 0
        return 1 if self._sole_card else self.backend.card_count()

    @property
    def have_streams(self) -> bool:
        """Whether they work like CUDA's. Those that MPS has from torch 2.15 take no card and no priority."""
        return hasattr(self.backend.module, "Stream") and hasattr(self.backend.module, "set_device")

    @functools.cached_property
    def _sole_card(self) -> int | None:
        """What cuda:0 means where a plug-in's card 0 is not the one to use: OpenCL may list the CPU first."""
        return best_device().index or None

    @staticmethod
    def is_cuda(argument: object) -> bool:
        if isinstance(argument, torch.device):
            return argument.type == "cuda"
        return isinstance(argument, str) and _CUDA_NAME.fullmatch(argument) is not None

    def card(self, argument: Any = None) -> int:
        """The number that a `torch.cuda` function means by its `device` argument."""
        device = self["cuda" if argument is None else argument]
        if argument is not None and (device := torch.device(device)).type != self.type:
            raise ValueError(f"Expected a cuda device, but got: {argument}")
        if device.index is not None:
            return device.index
        return self.backend.module.current_device() if hasattr(self.backend.module, "current_device") else 0

    def like(self, argument: Any) -> Any:
        """Translate but keep the form, for libraries that tell a name, a number and a device apart."""
        if isinstance(argument, Mapping):  # a device_map: its keys name modules
            translated = {key: self.like(value) for key, value in argument.items()}
            return argument if translated == argument else translated
        if isinstance(argument, int) and argument > 0:
            self._card(argument)
        if not self.is_cuda(argument):
            return argument
        return str(self[argument]) if isinstance(argument, str) else self[argument]

    def each_like(self, cards: Any) -> Any:
        return cards and [self.like(card) for card in cards]

    def kind(self, device_type: Any) -> Any:
        """For `device_type` arguments, where no card need exist."""
        return self.type if self.is_cuda(device_type) else device_type

    def _card(self, index: int | None) -> torch.device:
        if not self.count:
            raise RuntimeError(
                f"No CUDA GPUs are available: hf-anydevice finds no {self.type} device to run on. Check that "
                "CUDA_VISIBLE_DEVICES does not hide it, then run `hf-anydevice doctor`."
            )
        if index is not None:
            self._check_number(index)
        return torch.device(self.type, self._sole_card or index)  # type: ignore[arg-type]

    def _check_number(self, index: int) -> None:
        if index >= self.count and index != self._sole_card:
            cards = (
                "one card, cuda:0" if self.count == 1 else f"{self.count} cards, up to cuda:{self.count - 1}"
            )
            raise RuntimeError(
                f"Invalid device ordinal: the script asks for cuda:{index}, but this machine's {self.type} "
                f"has {cards}. Choose a card that exists, and start no more processes than there are cards."
            )


class CudaFunctions:
    """Each public method of a subclass takes the place of the `torch.cuda` function of the same name."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._backend = devices.backend
        self._module = devices.backend.module


def rewrite_arguments(patch: Patcher, owner: object, name: str, **rewrites: Callable[[Any], Any]) -> None:
    """Pass the named arguments of a Python function through `rewrites`, by position or by keyword."""
    function = inspect.getattr_static(owner, name)
    parameters = inspect.signature(getattr(function, "__func__", function)).parameters.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    by_position = {positional.index(key): rewrites[key] for key in rewrites if key in positional}

    @patch.around(owner, name)
    def rewritten(original: Original, /, *arguments: Any, **options: Any) -> Any:
        given = [by_position[at](value) if at in by_position else value for at, value in enumerate(arguments)]
        for key, rewrite in rewrites.items():
            if key in options:
                options[key] = rewrite(options[key])
        return original(*given, **options)


def accepting_cuda(real: Any, devices: Devices) -> type:
    """Wraps a class whose first argument is a device. Its instances are those of the real class."""

    class Delegating(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is wrapper else cls in type(instance).__mro__

        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            if arguments:
                arguments = (devices.like(arguments[0]), *arguments[1:])
            elif "device" in options:
                options["device"] = devices.like(options["device"])
            return real(*arguments, **options) if cls is wrapper else super().__call__(*arguments, **options)

    wrapper: type = Delegating(
        real.__name__, (real,), {"__module__": real.__module__, "__doc__": real.__doc__}
    )
    return wrapper
