"""Runs code written for NVIDIA on this machine's device. Nothing here is public API.

Two rules cover it. A CUDA *device argument* is translated whoever passes it on, since a library has one only
because the script gave it. A *question* (`torch.cuda.is_available()`, `is_cuda`) is answered by who asks: the
script hears CUDA, and the libraries, which pick their kernels by the answer, hear the truth.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..._messages import warn_once
from ...patching import Patcher
from . import _libraries, _nvidia_only

if TYPE_CHECKING:
    from ...backends import Backend
    from ._devices import Devices

__all__ = ["WAITS_FOR", "on_import", "start", "stop"]

# The modules that `on_import` wants to hear of.
WAITS_FOR = frozenset(_libraries.ADAPTERS)


class _Redirect:
    def __init__(self, backend: Backend | None) -> None:
        self.backend = backend
        self.devices: Devices | None = None
        self.patchers: list[Patcher] = []
        self.adapted: set[str] = set()

    def apply(self, what: str, install: Callable[..., None], *arguments: object) -> None:
        """A part that does not fit this release is taken back whole; the others go on."""
        patch = Patcher()
        try:
            install(*arguments, patch)
        except Exception as error:
            patch.undo()
            warn_once(f"CUDA calls in {what} are not redirected ({type(error).__name__}: {error}).")
        else:
            self.patchers.append(patch)


_current: _Redirect | None = None


def start(backend: Backend | None) -> None:
    """Call it once torch is imported. With no backend, nothing is replaced."""
    global _current
    if _current is not None and _current.backend is backend:
        return
    stop()
    _current = redirect = _Redirect(backend)
    redirect.apply("NVIDIA's packages", _nvidia_only.install, backend)
    if backend is None or backend.poses_as_cuda:
        return

    from . import _checkpoints, _distributed, _precision, _runtime, _tensor_types, _tensors
    from ._devices import Devices

    redirect.devices = Devices(backend)
    for part in (_tensors, _tensor_types, _runtime, _precision, _checkpoints, _distributed):
        redirect.apply(part.__name__.rpartition("._")[2].replace("_", " "), part.install, redirect.devices)
    for name in WAITS_FOR:
        # One that is in the middle of its own import is reported when that ends.
        if name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False):
            on_import(name)


def on_import(module: str) -> None:
    redirect = _current
    if redirect is None or redirect.devices is None:
        return
    if module in WAITS_FOR and module not in redirect.adapted:
        redirect.adapted.add(module)
        redirect.apply(module, _libraries.ADAPTERS[module], sys.modules[module], redirect.devices)


def stop() -> None:
    global _current
    redirect, _current = _current, None
    if redirect is not None:
        for patch in reversed(redirect.patchers):
            patch.undo()
        if redirect.devices is not None:
            redirect.devices.stop_translating()
