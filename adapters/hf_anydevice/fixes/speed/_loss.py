"""A step's loss, which keeps NaN out of Trainer's log without being read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._modes import unobserved

_ADDITIONS = (Tensor.add, Tensor.add_, Tensor.__iadd__, Tensor.__add__)


class FilteredLoss(Tensor):
    """It tells Trainer's loop that it is finite. If it is not, it adds what the loop would have added."""

    steps_in_total: int

    @staticmethod
    def of(loss: Tensor, trainer: Any) -> Tensor:
        with unobserved():  # under a dispatch mode, torch 2.4 cannot make a subclass
            filtered = loss.as_subclass(FilteredLoss)
        filtered.steps_in_total = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        return filtered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            if func in _ADDITIONS and type(args[0]) is Tensor:
                total, loss = args
                args = total, torch.where(loss.abs() < torch.inf, loss, total / loss.steps_in_total)
            return func(*args, **kwargs or {})
