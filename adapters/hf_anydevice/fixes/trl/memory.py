"""trl's two ways to save memory: offloaded activations, and a loss in tiles."""

from __future__ import annotations

import contextlib
import sys
import threading
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Condition, Original, Patcher, fix
from ..transformers.liger import lacks_liger

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/trl/blob/v1.20.0/trl"


class _Switch(threading.local):
    """Whether this thread runs a trainer that asked for Liger and cannot have it."""

    is_on = False


_switch = _Switch()


@fix(
    "activation-offloading",
    "trl.models.activation_offloading",
    prevents="errors",
    symptom="activation_offloading=True raises for want of streams, or copies within one memory.",
    upstream=f"{_SOURCE}/models/activation_offloading.py",
    when=[
        Condition(
            lambda backend: backend.shares_host_memory or not backend.is_known_upstream,
            "this device has streams, and memory of its own",
        )
    ],
    releases={"trl": ">=1.20"},
)
def activation_offloading(offloading: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(offloading.OffloadActivations, "__init__")
    def build(original: Original, self: Any, **options: Any) -> None:
        options["use_streams"] = False
        options["use_pin_memory"] &= backend.pins_memory
        if backend.shares_host_memory:
            warn_once(
                f"activation offloading saves nothing on {backend.name}, where host and device share one "
                "memory, so nothing is copied. `gradient_checkpointing=True` does save."
            )
            options["min_offload_size"] = sys.maxsize
        original(self, **options)
        self.device_module = SimpleNamespace(
            current_stream=lambda: None, stream=contextlib.nullcontext, empty_cache=backend.empty_cache
        )


@fix(
    "liger-loss-tiles",
    "trl.trainer.utils",
    prevents="out of memory",
    symptom="With use_liger_kernel=True and no Triton, each tile of trl's loss takes gigabytes.",
    upstream=f"{_SOURCE}/kernels/chunked_logprob.py",
    releases={"trl": ">=1.20"},
)
def liger_loss_tiles(utils: Any, backend: Backend, patch: Patcher) -> None:
    from transformers import Trainer

    from ...memory.loss.chunks import rows_at_a_time

    tokens = sys.modules["trl.kernels.chunked_logprob"].TOKEN_CHUNK_SIZE

    def with_the_switch(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        was_on, _switch.is_on = _switch.is_on, lacks_liger(self.args, backend)
        try:
            return original(self, *arguments, **options)
        finally:
            _switch.is_on = was_on

    for name in ("train", "evaluation_loop"):
        patch.around(Trainer, name)(with_the_switch)

    # The backward pass uses the size that the forward pass was given.
    @patch.around(utils._ChunkedLogProbFunction, "forward")
    def in_small_tiles(original: Original, ctx: Any, hidden: Any, *rest: Any, **options: Any) -> Any:
        *others, size = rest  # the last parameter without a default
        if _switch.is_on:
            size = min(size, rows_at_a_time(tokens, hidden.device, backend))
        return original(ctx, hidden, *others, size, **options)
