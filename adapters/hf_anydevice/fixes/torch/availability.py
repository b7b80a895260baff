"""Asking torch whether there is a device."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from ...patching import Condition, NotNeeded, Original, Patcher, calling_frame, fix, mended_in

if TYPE_CHECKING:
    from ...backends import Backend

# The fork-safe answer can be yes where the driver would not start, so a user's own question is left alone.
_LIBRARIES = ("accelerate", "diffusers", "kernels", "peft", "torch", "transformers", "trl")
_ASKS_SAFELY_FROM = {"accelerate": "1.1", "transformers": "4.47"}


@fix(
    "fork-safe-availability",
    "torch",
    "accelerate.utils.imports",
    "transformers.utils.import_utils",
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

    def is_available(original: Original) -> bool:
        if torch.compiler.is_compiling() or runtime.is_initialized() or variable in os.environ:
            return original()
        if calling_frame().f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return original()
        os.environ[variable] = "1"
        try:
            return original()
        finally:
            os.environ.pop(variable, None)

    return is_available
