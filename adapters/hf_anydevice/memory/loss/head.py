"""Hooks that keep a model's head from running on a whole batch. They last for one call of the loss."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..._layers import is_watched
from ..._messages import warn_once
from ..._modes import is_ordinary
from ...backends import Backend
from .chunks import Head, rows_at_a_time
from .deferred import DeferredLogits

_GIVEN = (
    "You get its main saving: the loss never holds the logits of a whole batch. "
    "Its norm, rotary and activation kernels are not used."
)


class Deferral:
    def __init__(self, trainer: Any, backend: Backend) -> None:
        self._model, self._settings, self._backend = trainer.model, trainer.args, backend
        self._head = getattr(self._model, "get_output_embeddings", lambda: None)()
        self._is_for_a_loss = False
        self._hidden: Tensor | None = None

    def hook(self, stack: contextlib.ExitStack[Any]) -> None:
        stack.enter_context(self._model.register_forward_pre_hook(self._before_model, with_kwargs=True))
        if isinstance(self._head, Module) and not self._why_not():
            stack.enter_context(self._head.register_forward_pre_hook(self._before_head))
            stack.enter_context(self._head.register_forward_hook(self._after_head))

    def _why_not(self) -> str | None:
        config = getattr(self._settings, "liger_kernel_config", None) or {}
        obstacles = {
            "`liger_kernel_config` turns its loss off": config.get("fused_linear_cross_entropy") is False,
            "the model is compiled": self._settings.torch_compile or hasattr(self._model, "_orig_mod"),
            "DataParallel gathers the logits (launch a process for each card)": self._settings.n_gpu > 1,
        }
        if not isinstance(self._head, Module):
            return "the model has no head over a vocabulary"
        if is_watched(self._head):
            return "a hook watches the model's head"
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _before_model(self, _: Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._is_for_a_loss = options.get("labels") is not None
        reason = self._why_not() if self._is_for_a_loss else "the loss is not the model's own"
        if options.get("fused_lm_head"):  # trl's loss, which goes in tiles
            reason = None
        warn_once(
            f"Liger's kernels need Triton and liger-kernel, which do not serve {self._backend.name} here. "
            + (f"None of its savings is given, since {reason}." if reason else _GIVEN)
        )
        # Trainer adds an argument that only Liger's own `forward` takes.
        return arguments, {name: value for name, value in options.items() if name != "skip_logits"}

    def _before_head(self, _: Module, arguments: tuple[Any, ...]) -> Tensor | None:
        """The head runs on one row, which shows the width and the dtype of its answer."""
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
        return DeferredLogits(hidden, Head.as_now(module, sample, rows), sample.detach())
