"""The redirect of `hf-anydevice run`: a script's CUDA calls go to this machine's device.

A device argument such as "cuda:0" is translated for every caller, since a library has one only because the
script passed it. A question such as `torch.cuda.is_available()` is answered with yes for the script, and
truly for the libraries, which choose their kernels by the answer.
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

# The modules whose import must be reported to `on_import`.
WAITS_FOR = frozenset(_libraries.ADAPTERS)


class _Redirect:
    def __init__(self, backend: Backend | None) -> None:
        self.backend = backend
        self.devices: Devices | None = None
        self.patchers: dict[str, Patcher] = {}

    def apply(self, what: str, install: Callable[..., None], *arguments: object) -> None:
        """A part that fails on this release of a library is undone. The other parts stay."""
        patch = self.patchers[what] = Patcher()
        try:
            install(*arguments, patch)
        except Exception as error:
            patch.undo()
            warn_once(f"CUDA calls in {what} are not redirected ({type(error).__name__}: {error}).")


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
    if redirect and redirect.devices and module in WAITS_FOR and module not in redirect.patchers:
        redirect.apply(module, _libraries.ADAPTERS[module], sys.modules[module], redirect.devices)


def stop() -> None:
    global _current
    redirect, _current = _current, None
    if redirect is not None:
        for patch in reversed(redirect.patchers.values()):
            patch.undo()
        if redirect.devices is not None:
            redirect.devices.stop_translating()
