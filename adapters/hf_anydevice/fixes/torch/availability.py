"""Asking torch whether there is a device."""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING, Any

from ..._libraries import DEVICE_AWARE
from ...patching import Condition, NotNeeded, Original, Patcher, fix, mended_in
from ...patching.frames import calling_module

if TYPE_CHECKING:
    from ...backends import Backend

_ASKS_SAFELY_FROM = {"accelerate": "1.1", "transformers": "4.47"}


@fix(
    "fork-safe-availability",
    "torch",
    "accelerate.utils.imports",
    "transformers.utils.import_utils",
    prevents="errors",
    symptom="Importing the libraries starts the driver, so that forked workers cannot use the device.",
    upstream="https://github.com/huggingface/transformers/pull/34326",
    when=[
        Condition(
            lambda backend: backend.fork_safe_variable is not None, "this runtime has no fork-safe check"
        )
    ],
)
def fork_safe_availability(imported: Any, backend: Backend, patch: Patcher) -> None:
    # Everyone asks `torch.cuda` directly. For another device, each library has one function that asks.
    if not backend.poses_as_cuda:
        library = imported.__name__.partition(".")[0]
        if library not in _ASKS_SAFELY_FROM:
            raise NotNeeded("the libraries use the fork-safe check")
        mended_in(library, _ASKS_SAFELY_FROM[library])
    # The runtime's function, not the library's: that one may be running now, as it imports torch itself.
    patch.around(backend.module, "is_available")(_asking_safely(backend.module, backend.fork_safe_variable))


@functools.cache
def _asking_safely(runtime: Any, variable: str) -> Original:
    import torch

    # Another thread must neither take our variable for the user's, nor remove it while it is needed.
    lock = threading.RLock()

    def is_available(original: Original) -> bool:
        if torch.compiler.is_compiling() or runtime.is_initialized():
            return original()
        with lock:
            # The fork-safe answer can be yes where the driver would not start, so the user gets the other.
            if variable in os.environ or calling_module().partition(".")[0] not in DEVICE_AWARE:
                return original()
            os.environ[variable] = "1"
            try:
                return original()
            finally:
                del os.environ[variable]

    return is_available
