"""Tells whoever starts code for CUDA with plain `python` how to reach the device."""

from __future__ import annotations

import atexit
import re
import sys
from typing import TYPE_CHECKING, Any

from ... import _notebook
from ..._messages import warn
from ..._variables import redirect_is_on
from ...patching import Original, Patcher, fix
from .._conditions import NOT_CUDA

if TYPE_CHECKING:
    from ...backends import Backend

_UPSTREAM = "https://github.com/pytorch/pytorch/blob/main/torch/cuda/__init__.py"
# torch's errors for want of CUDA, and then what scripts say when they check for it themselves.
_WANTS_CUDA = re.compile(
    r"(?i)(not compiled with|compiled without) CUDA|ATen_cuda|support for cuda devices"
    r"|from the 'CUDA' backend|object on a CUDA device|NVTX functions not installed|NCCL built in"
    r"|no attribute '_cuda_|'torch\.mps' has no attribute 'current_device'|dummy base class"
    r"|No module named 'flash_attn'|invalid type: 'torch\.mps\."
    r"|\b(no|needs?|requires?) (an? )?(CUDA|NVIDIA)|\bCUDA (\w+ ){0,2}(required|not available|unavailable)"
)


@fix(
    "idle-device-hint",
    "torch",
    "torch._dynamo",
    "transformers.modeling_utils",
    "transformers.pipelines.base",
    "peft.peft_model",
    prevents="slowness",
    symptom="A script that looks only for CUDA runs its model on the CPU without a word.",
    upstream=_UPSTREAM,
    when=[NOT_CUDA],
)
def idle_device_hint(module: Any, backend: Backend, patch: Patcher) -> None:
    from ._idle import watch_for

    def tell() -> None:
        warn(
            f"a model is working on the CPU while {backend.name} stands idle. If the program looks for CUDA, "
            f'{_way_out()}. Otherwise move the model with .to("{backend.device_type}").'
        )

    watch_for(backend, tell, patch).follow(module)


@fix(
    "cuda-error-hint",
    "torch",
    prevents="confusion",
    symptom="An error for want of CUDA does not say that `hf-anydevice run` would serve the script.",
    upstream=_UPSTREAM,
    when=[NOT_CUDA],
)
def cuda_error_hint(torch: Any, backend: Backend, patch: Patcher) -> None:
    def pointer(error: BaseException) -> str | None:
        from ...ops.narrowing import is_refusal

        if backend.is_redirected_to:
            return None
        if _WANTS_CUDA.search(str(error)):
            return f"this machine has {backend.name} in place of CUDA. To use it here, {_way_out()}."
        if is_refusal(error):
            return f"to run a program that uses float64 on {backend.name}, {_way_out()}."
        return None

    # A note is shown only with the traceback, so a program that catches the error hears nothing.
    @patch.around(torch.cuda, "_lazy_init")
    def start_cuda(original: Original) -> None:
        try:
            original()
        except (AssertionError, RuntimeError) as error:
            if hasattr(error, "add_note") and (text := pointer(error)):  # from Python 3.11
                error.add_note(f"hf-anydevice: {text}")
            raise

    def explain(uncaught: BaseException | None) -> None:
        """Most other errors come from torch's C++, where nothing can be wrapped."""
        chain = _with_causes(uncaught)
        notes = (str(note) for error in chain for note in getattr(error, "__notes__", ()))
        text = next(filter(None, map(pointer, chain)), None)
        if text and not any(note.startswith("hf-anydevice:") for note in notes):
            warn(text)

    def at_exit() -> None:
        explain(getattr(sys, "last_value", None))

    def after_cell(result: Any) -> None:
        atexit.unregister(at_exit)  # or the last error would be explained twice
        explain(getattr(result, "error_in_exec", None))

    atexit.register(at_exit)
    patch.on_undo(lambda: atexit.unregister(at_exit))
    patch.on_undo(_notebook.listen("post_run_cell", after_cell))


def _way_out() -> str:
    if redirect_is_on():
        return (
            "start it with `hf-anydevice run`. HF_ANYDEVICE_REDIRECT was set too late: once torch is "
            "imported, follow that line with `hf_anydevice.activate()`"
        )
    return "start it with `hf-anydevice run`, or begin a notebook with `%load_ext hf_anydevice`"


def _with_causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain
