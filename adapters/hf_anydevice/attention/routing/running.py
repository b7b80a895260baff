"""Records which model is running, since a call of attention does not say how many layers make such calls.

Each thread has its own record. A checkpoint carries the record along to the pass that recomputes it.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Hashable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn import Module

from ...patching import Original, Patcher
from ..packing.models import wrap_forwards


@dataclasses.dataclass
class Record:
    # The models that have been called and have not returned, outermost first.
    models: tuple[Module, ...] = ()
    # The size of the outermost one's weights on each device, filled in when it is first needed.
    weight_bytes: dict[torch.device, int] = dataclasses.field(default_factory=dict)
    is_in_checkpoint: bool = False
    # The user asked to save memory, with `use_liger_kernel=True`.
    saves_memory: bool = False
    # False where a checkpoint lies between the innermost model and the call.
    keeps_every_layer: bool = True
    # The kinds of call that were left to torch. A model's layers make the same call, so it is weighed once.
    left_alone: set[Hashable] = dataclasses.field(default_factory=set, init=False)

    def weights_on(self, device: torch.device) -> int:
        if self.models and device not in self.weight_bytes:
            weights = self.models[0].parameters()
            self.weight_bytes[device] = sum(weight.nbytes for weight in weights if weight.device == device)
        return self.weight_bytes.get(device, 0)


class _Current(threading.local):
    def __init__(self) -> None:
        self.record = Record()


current = _Current()


def record_models(base: type, patch: Patcher) -> None:
    wrap_forwards(base, patch, lambda _: _forward)
    patch.around(torch.utils.checkpoint, "checkpoint")(_checkpoint)
    patch.replace_aliases()


def _forward(original: Original, model: Module, /, *arguments: Any, **options: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return original(model, *arguments, **options)
    outer = current.record
    weight_bytes = outer.weight_bytes if outer.models else {}
    current.record = Record((*outer.models, model), weight_bytes, outer.is_in_checkpoint, outer.saves_memory)
    try:
        return original(model, *arguments, **options)
    finally:
        current.record = outer


def _checkpoint(original: Original, /, function: Original, *arguments: Any, **options: Any) -> Any:
    if not torch.compiler.is_compiling():
        record = dataclasses.replace(current.record, is_in_checkpoint=True, keeps_every_layer=False)
        function = functools.partial(_under, record, function)
    return original(function, *arguments, **options)


def _under(record: Record, function: Original, /, *arguments: Any, **options: Any) -> Any:
    outer, current.record = current.record, record
    try:
        return function(*arguments, **options)
    finally:
        current.record = outer
