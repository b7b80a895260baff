"""Asking torch whether there is a device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, calling_frame, fix

if TYPE_CHECKING:
    from ...backends import Backend

# The fork-safe answer can be yes where the driver would not start, so a user's own question is left alone.
_LIBRARIES = ("accelerate", "diffusers", "kernels", "peft", "torch", "transformers", "trl")


@fix(
    "fork-safe-availability",
    "torch",
    "torch_mlu",
    symptom="Importing the libraries starts the driver, so that forked workers cannot use the device.",
    devices="ROCm, MLU",
    versions="all",
    upstream="https://github.com/huggingface/transformers/pull/34326",
)
def fork_safe_availability(imported: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if (variable := backend.fork_safe_variable) is None:
        raise NotNeeded("this runtime has no fork-safe check")
    runtime = getattr(torch, backend.device_type, None)
    if runtime is None or hasattr(runtime.is_available, "asks_fork_safely"):
        raise NotNeeded("the runtime is not imported")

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
