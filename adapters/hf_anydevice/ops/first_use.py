"""Notices a device's first tensor. By then its driver has started, so asking it things does no harm."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..patching import Patcher
from . import schemas
from .guard import hide_from_compiler, lay_over
from .kernels import stock_kernel

_ALLOCATORS = ("empty.memory_format", "empty_strided")


class FirstUse:
    """Calls `action` once. Other threads that allocate meanwhile wait for it, unless `may_pass` is true."""

    def __init__(
        self, key: str, action: Callable[[torch.device], None], may_pass: Callable[[], bool], patch: Patcher
    ) -> None:
        self._key, self._action, self._may_pass = key, action, may_pass
        self._lock = threading.RLock()
        self._is_due = True
        self._libraries: list[Any] = []
        self._arm()
        patch.on_undo(self._disarm)

    def _arm(self) -> None:
        self._libraries.append(library := torch.library.Library("aten", "IMPL"))
        for operator in map(schemas.operator, _ALLOCATORS):
            stock = stock_kernel(operator, self._key) or functools.partial(self._disarmed, operator)
            lay_over(library, operator, functools.partial(self._allocate, stock), self._key)

    def _disarm(self) -> None:
        while self._libraries:
            self._libraries.pop()._destroy()

    def _allocate(self, stock: Callable[..., Tensor], /, *arguments: Any, **options: Any) -> Tensor:
        tensor = stock(*arguments, **options)
        if not self._may_pass():
            with self._lock:
                if self._is_due:
                    self._action(tensor.device)
                    self._is_due = False
                    self._disarm()
        return tensor

    def _disarmed(self, operator: Any, /, *arguments: Any, **options: Any) -> Tensor:
        """An older torch gives the device's own kernel back only once ours is gone."""
        self._disarm()
        try:
            return operator.redispatch(*arguments, **options)
        except RuntimeError:
            self._arm()
            raise


hide_from_compiler(FirstUse._allocate)
