"""Hooks that keep a model's head from running on a whole batch, while nothing but its own loss needs it."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..._messages import warn_once
from ..._modes import is_ordinary, is_watched
from ...backends import Backend
from .chunks import Head, is_plain, rows_at_a_time
from .deferred import DeferredLogits

_GIVEN = (
    "You get its main saving: the loss never holds the logits of a whole batch. "
    "Its norm, rotary and activation kernels are not used."
)
_LIBRARIES = ("transformers.", "transformers_modules.", "peft.", "torch.distributed.")


class Deferral(threading.local):
    """The hooks for one call of the loss. Other threads that call the model meanwhile get real logits."""

    def __init__(self, trainer: Any, backend: Backend) -> None:
        self._trainer, self._backend = trainer, backend
        self._head: Any = getattr(trainer.model, "get_output_embeddings", lambda: None)()
        self._ended = threading.Event()
        self._is_hooked = self._is_for_a_loss = False
        self._hidden: Tensor | None = None

    def hook(self, stack: contextlib.ExitStack[Any]) -> None:
        reason = self._why_not()
        warn_once(
            f"Liger's kernels need Triton and liger-kernel, which do not serve {self._backend.name} here. "
            + (f"The logits are built whole, since {reason}." if reason else _GIVEN)
        )
        if not reason:
            self._is_hooked = True
            stack.callback(self._ended.set)
            stack.enter_context(
                self._trainer.model.register_forward_pre_hook(self._before_model, with_kwargs=True)
            )
            stack.enter_context(self._head.register_forward_pre_hook(self._before_head))
            stack.enter_context(self._head.register_forward_hook(self._after_head))

    def _why_not(self) -> str | None:
        trainer, model, settings = self._trainer, self._trainer.model, self._trainer.args
        if not isinstance(self._head, Module):
            return "the model has no head over a vocabulary"
        config = getattr(settings, "liger_kernel_config", None) or {}
        path = next((name for name, part in model.named_modules() if part is self._head), "").split(".")
        callers = [model.get_submodule(".".join(path[:end])) for end in range(len(path))]
        obstacles = {
            "`liger_kernel_config` turns its loss off": config.get("fused_linear_cross_entropy") is False,
            "the loss is not the model's own": trainer.compute_loss_func or trainer.label_smoother,
            "the model is compiled": settings.torch_compile or hasattr(model, "_orig_mod"),
            "DataParallel gathers them (launch a process for each card)": settings.n_gpu > 1,
            "a hook watches the model's head": is_watched(self._head),
            "your own `forward`, hook or loss function gets them": any(map(_runs_user_code, callers)),
            # Such a head runs again in the backward pass, and must then be as it was.
            "your `compute_loss` may switch the head's adapter": has_own_loss(trainer)
            and not is_plain(self._head),
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _before_model(self, _: Module, __: Any, options: dict[str, Any]) -> None:
        self._is_for_a_loss = self._is_hooked and options.get("labels") is not None

    def _before_head(self, _: Module, arguments: tuple[Any, ...]) -> Tensor | None:
        """Lets the head run on one row, which shows the width and the dtype of its result."""
        self._hidden = None
        if not (self._is_for_a_loss and len(arguments) == 1 and is_ordinary(hidden := arguments[0])):
            return None
        if hidden.shape[:-1].numel() < 2:
            return None
        self._hidden = hidden
        return hidden.detach()[(slice(1),) * (hidden.ndim - 1)]

    def _after_head(self, module: Module, _: Any, sample: Tensor) -> Tensor | None:
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            return None
        rows = rows_at_a_time(sample.shape[-1], sample.device, self._backend)
        return DeferredLogits(hidden, Head.as_now(module, sample, rows, self._ended), sample.detach())


def has_own_loss(trainer: Any) -> bool:
    return "compute_loss" in vars(trainer) or type(trainer).compute_loss.__module__ != "transformers.trainer"


def _runs_user_code(module: Module) -> bool:
    own = vars(module)
    # accelerate wraps `forward` for device maps and mixed precision, and keeps what it wrapped.
    forward = own.get("_old_forward") or own.get("_original_forward") or module.forward
    if getattr(forward, "__func__", None) is not type(module).forward:
        return True
    functions = [forward, own.get("_loss_function", forward), *module._forward_hooks.values()]
    return not all(str(getattr(function, "__module__", "")).startswith(_LIBRARIES) for function in functions)
