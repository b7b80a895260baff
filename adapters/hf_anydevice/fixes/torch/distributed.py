"""A torch that was built without torch.distributed, as AMD's for Windows is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Patcher, fix
from .._conditions import NO_DISTRIBUTED

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "no-process-group",
    "torch",
    prevents="errors",
    symptom="Accelerator.end_training and peft's EVA raise, since torch.distributed has no is_initialized.",
    upstream="https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/state.py",
    when=[NO_DISTRIBUTED],
)
def no_process_group(torch: Any, backend: Backend, patch: Patcher) -> None:
    def is_initialized() -> bool:
        """Whether there is a process group. This build of torch cannot make one."""
        return False

    if not hasattr(torch.distributed, "is_initialized"):
        patch.set(torch.distributed, "is_initialized", is_initialized)
