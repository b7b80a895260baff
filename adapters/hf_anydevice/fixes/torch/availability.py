"""Asking torch whether there is a device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, calling_frame, fix, mentions

if TYPE_CHECKING:
    from ...backends import Backend

# The fork-safe answer can be yes where the driver would not start, so a user's own question is left alone.
_LIBRARIES = ("accelerate", "diffusers", "kernels", "peft", "torch", "transformers", "trl")


@fix(
    "fork-safe-availability",
    "torch",
    "accelerate.utils.imports",
    "transformers.utils.import_utils",
    symptom="Importing the libraries starts the driver, so that forked workers cannot use the device.",
    devices="ROCm, MLU",
    versions="all for ROCm; transformers 4.46 and accelerate 1.0 for MLU",
    upstream="https://github.com/huggingface/transformers/pull/34326",
)
def fork_safe_availability(imported: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if (variable := backend.fork_safe_variable) is None:
        raise NotNeeded("this runtime has no fork-safe check")
    # Everyone asks `torch.cuda` directly. For another device, each library has one function that asks.
    if not backend.poses_as_cuda:
        names = (f"is_{backend.device_type}_available", f"is_torch_{backend.device_type}_available")
        if all(mentions(vars(imported)[name], variable) for name in names if name in vars(imported)):
            raise NotNeeded("the libraries use the fork-safe check")
    # The runtime's function, not the library's: that one may be running now, as it imports torch itself.
    runtime = backend.module
    if hasattr(runtime.is_available, "asks_fork_safely"):
        return

    @patch.around(runtime, "is_available")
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

    runtime.is_available.asks_fork_safely = True
