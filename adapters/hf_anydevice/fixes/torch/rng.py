"""Random state in torch."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, fix, is_older

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "checkpoint-rng",
    "torch.utils.checkpoint",
    prevents="wrong results",
    symptom="Gradient checkpointing with dropout gives wrong gradients, with no error.",
    upstream="https://github.com/pytorch/pytorch/issues/127676",
)
def checkpoint_rng(checkpoint: Any, backend: Backend, patch: Patcher) -> None:
    # Both variants save a generator only if its module is `_initialized`, and then enter `device(card)`.
    if backend.replays_rng_in_checkpoints or hasattr(backend.module, "_initialized"):
        raise NotNeeded("checkpointing replays this device's generator")
    patch.set(backend.module, "_initialized", True)
    if not hasattr(backend.module, "device"):
        patch.set(backend.module, "device", lambda card: contextlib.nullcontext())
    if is_older("torch", "2.5"):
        # It looks for the device in the states, which are on the CPU, and so gives them to CUDA.
        @patch.around(checkpoint, "set_device_states")
        def _(original: Original, devices: Any, states: Any) -> None:
            if checkpoint.torch.cuda.is_initialized():
                original(devices, states)
                return
            for card, state in zip(devices, states, strict=True):
                with backend.module.device(card):
                    backend.module.set_rng_state(state)
