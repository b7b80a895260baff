"""Stands for a head's logits on their way to the model's own cross-entropy, which then runs in chunks.

Each model has its own lines between its head and its loss: a scale, a soft cap, a shift, a mask. They run
unchanged on this tensor, so no list of models is needed. `head.py` makes one only where no user code sees it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ..._messages import warn_once
from ...ops.autocast import autocast_is_on
from . import chunks

_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_floating_point", "__len__"}
_ON_EACH_LOGIT = {"add", "sub", "mul", "div", "__rsub__", "neg", "tanh", "sigmoid", "clamp"}
_CONVERSIONS = {"float", "to", "type", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class DeferredLogits(Tensor):
    _hidden: Tensor
    _head: chunks.Head
    _sample: Tensor  # one row
    _whole: Tensor | None

    @staticmethod
    def __new__(cls: Any, hidden: Tensor, head: chunks.Head, sample: Tensor) -> Any:
        shape = (*hidden.shape[:-1], sample.shape[-1])
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=sample.dtype, device=sample.device)
        self._hidden, self._head, self._sample, self._whole = hidden, head, sample.reshape(1, -1), None
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        if arguments and isinstance(self := arguments[0], cls) and self._whole is None:
            result = self._defer(name, function, arguments[1:], options)
            if result is not None:
                return result
        return cls.__torch_dispatch__(function, (), arguments, options)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        arguments, options = tree_map_only(cls, cls._computed, (arguments, options or {}))
        return function(*arguments, **options)

    def _computed(self) -> Tensor:
        if self._whole is None:
            if self._head.ended.is_set():
                raise RuntimeError(
                    "use_liger_kernel=True kept no logits of this call. Switch it off to read them."
                )
            if self._head.has_grad and self.shape[:-1].numel() > self._head.rows:
                warn_once("this model reads its logits itself, so use_liger_kernel=True cannot avoid them.")
            self._whole = self._head.logits(self._hidden)
        return self._whole

    def _defer(self, name: str, function: Callable[..., Any], rest: Any, options: Any) -> Tensor | None:
        if name == "cross_entropy":
            return self._loss(_CROSS_ENTROPY.bind(self, *rest, **options))
        if name in _ON_EACH_LOGIT | _CONVERSIONS and all(
            map(_is_the_same_for_each_row, (*rest, *options.values()))
        ):
            sample = function(self._sample, *rest, **options)
            if isinstance(sample, Tensor) and sample.device == self.device:
                head = self._head.then(lambda logits: function(logits, *rest, **options))
                return DeferredLogits(self._hidden, head, sample)
        if name in _RESHAPES:
            shaped = function(torch.empty(self.shape, dtype=self.dtype, device="meta"), *rest, **options)
            if shaped.shape[-1] == self.shape[-1] and shaped.dtype == self.dtype:
                hidden = self._hidden.reshape(*shaped.shape[:-1], self._hidden.shape[-1])
                return DeferredLogits(hidden, self._head, self._sample)
        if name == "__getitem__" and _takes_whole_rows(rest[0], self.ndim):
            return DeferredLogits(self._hidden[rest[0]], self._head, self._sample)
        return None

    def _loss(self, call: inspect.BoundArguments) -> Tensor | None:
        call.apply_defaults()
        given = call.arguments
        is_usual = all(given[name] is None for name in ("weight", "size_average", "reduce"))
        if not (is_usual and self.ndim == 2 and given["target"].shape == self.shape[:1]):
            return None
        options = {name: given[name] for name in ("reduction", "ignore_index", "label_smoothing")}
        loss = chunks.cross_entropy(self._head, self._hidden, given["target"], **options)
        return loss if autocast_is_on(self.device) else loss.to(self.dtype)


def _is_the_same_for_each_row(operand: object) -> bool:
    if not isinstance(operand, Tensor):
        return True
    is_constant = type(operand) is Tensor and not operand.requires_grad
    return is_constant and operand.ndim <= 2 and operand.shape[:-1].numel() == 1


def _takes_whole_rows(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if parts and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    if not all(isinstance(part, int | slice | Tensor) for part in parts):
        return False
    is_mask = [isinstance(part, Tensor) and part.dtype == torch.bool for part in parts]
    return sum(part.ndim if masks else 1 for part, masks in zip(parts, is_mask, strict=True)) < dimensions
