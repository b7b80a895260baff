"""Mixed precision in accelerate."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import ABSENT_FROM_OLD_LISTS, NOT_CUDA, OWN_DISTRIBUTED_BACKEND

if TYPE_CHECKING:
    import torch

    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/accelerate/blob/v1.10.1/src/accelerate/accelerator.py"


@fix(
    "accelerator-bf16",
    "accelerate.accelerator",
    prevents="errors",
    symptom="bf16 is refused where the device has it, or accepted and then run in float32 with no error.",
    upstream=_SOURCE,
    when=[NOT_CUDA],
    releases_on={"mps": {"accelerate": "<1.16"}, "mlu": {"accelerate": "<1.16"}},
)
def accelerator_bf16(accelerator: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    @patch.around(accelerator, "is_bf16_available")
    def is_bf16_available(original: Original, *arguments: Any, **options: Any) -> bool:
        if backend.is_available():
            return backend.why_no_autocast(torch.bfloat16) is None
        return original(*arguments, **options)

    _refuse_what_would_not_run(accelerator, backend, patch, "bf16", torch.bfloat16)


@fix(
    "accelerator-fp16",
    "accelerate.accelerator",
    prevents="errors",
    symptom="fp16 is refused where the device has it, or accepted and then run in float32 with no error.",
    upstream=_SOURCE,
    when=[ABSENT_FROM_OLD_LISTS],
    releases_on={"mps": {"accelerate": "<1.11"}},
)
def accelerator_fp16(accelerator: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    _refuse_what_would_not_run(accelerator, backend, patch, "fp16", torch.float16)

    # `__init__` raises halfway for a device that is not on its list. So it is told that there is no mixed
    # precision, and the two attributes that it would have set are set afterwards.
    is_hidden = contextvars.ContextVar("fp16_is_hidden", default=False)

    @patch.around(accelerator.AcceleratorState, "mixed_precision")
    def mixed_precision(original: Original, state: Any) -> str:
        value = original(state)
        return "no" if value == "fp16" and is_hidden.get() and backend.owns(state.device) else value

    @patch.around(accelerator.Accelerator, "__init__")
    def init(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        token = is_hidden.set(True)
        try:
            original(self, *arguments, **options)
        finally:
            is_hidden.reset(token)
        if self.state.mixed_precision == "fp16" and backend.owns(self.device):
            settings = self.scaler_handler.to_kwargs() if self.scaler_handler is not None else {}
            self.native_amp = True
            self.scaler = torch.amp.GradScaler(backend.device_type, **settings)


def _refuse_what_would_not_run(
    accelerator: Any, backend: Backend, patch: Patcher, name: str, dtype: torch.dtype
) -> None:
    # The state is where the argument and the environment variable, which Trainer uses, have both been read.
    @patch.around(accelerator.AcceleratorState, "__init__")
    def init(original: Original, state: Any, *arguments: Any, **options: Any) -> None:
        is_new = not state._shared_state
        original(state, *arguments, **options)
        is_asked_for = is_new and state._mixed_precision == name and backend.owns(state.device)
        if is_asked_for and (reason := backend.why_no_autocast(dtype)):
            state._reset_state()  # so that the caller can try another precision
            raise ValueError(f"{name} mixed precision cannot run on {backend.name}: {reason}.")


@fix(
    "fsdp2-loss-scaler",
    "accelerate.accelerator",
    prevents="wrong results",
    symptom="FSDP2 with fp16 runs without loss scaling, so small gradients vanish.",
    upstream=_SOURCE,
    when=[OWN_DISTRIBUTED_BACKEND],
    releases={"accelerate": ">=1.6,<1.11"},
)
def fsdp2_loss_scaler(accelerator: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(accelerator, "get_fsdp2_grad_scaler")
    def scaler(original: Original, **options: Any) -> Any:
        return original(**{"device": backend.device_type, **options})
