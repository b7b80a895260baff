"""Watches the layers that a program calls, until it is clear whether it was left on the CPU unawares.

The watch ends, and takes back all that it added, as soon as a model meets the device, the program chooses the
CPU, the compiler starts, or enough work has been seen.
"""

from __future__ import annotations

import importlib._bootstrap
import multiprocessing
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import _get_current_function_mode_stack

from ..._libraries import DEVICE_AWARE
from ..._modes import is_ordinary, runs_eagerly
from ..._variables import redirect_is_on
from ...backends import Backend
from ...patching import Original, Patcher

# Real work, in multiply-adds: much of it at once, or less in a loop that calls one layer again and again.
_MUCH_WORK, _LOOPED_WORK, _LOOP = 2e10, 1e9, 10
# Reading a weight from memory is taken to cost as much as multiplying this many rows by it.
_ROWS_FOR_READING = 16
# A model that has done no real work in so many calls of its layers is too small to gain from a GPU.
_MOST_CALLS = 5_000

_watches: list[Watch] = []


def watch_for(backend: Backend, tell: Callable[[], None], patch: Patcher) -> Watch:
    """The fix comes here once for each module that it waits for, and gets the same watch."""
    if not _watches:
        _watches.append(watch := Watch(backend, tell))
        patch.on_undo(_watches.clear)
        patch.on_undo(watch.end)
        if redirect_is_on():
            watch.end()
    return _watches[0]


class Watch:
    def __init__(self, backend: Backend, tell: Callable[[], None]) -> None:
        self._backend, self._tell = backend, tell
        self._patch, self._ending = Patcher(), threading.Lock()
        # Until the program has asked for CUDA, "cpu" is its own choice. After that, it is its fallback.
        self._has_asked_for_cuda = False
        self._is_loading = False
        self._work, self._calls = 0, 0
        self._calls_by_layer: Counter[int] = Counter()

    def follow(self, module: Any) -> None:
        around = self._patch.around
        if not self._patch.is_live:
            return
        if module is torch:
            self._patch.on_undo(register_module_forward_pre_hook(self._see_layer).remove)
            # Others hold `is_available`, `device_count` and `Module.to` by identity. They call these two.
            around(torch.cuda, "_is_compiled")(self._see_question)
            around(torch._C._nn, "_parse_to")(self._see_move)
            around(torch.nn.Module, "cpu")(self._end_before)
        elif module.__name__ == "torch._dynamo":
            # The compiler would warn of the hook, trace it, and compile again once it is gone.
            around(module.eval_frame.OptimizedModule, "__init__")(self._end_before)
            around(module.output_graph.OutputGraph, "__init__")(self._end_before)
        elif module.__name__ == "transformers.modeling_utils":
            around(module.PreTrainedModel, "from_pretrained")(self._see_loading)
        elif module.__name__ == "transformers.pipelines.base":
            around(module.Pipeline, "__init__")(self._see_loading)
        else:  # peft moves each new adapter to the CPU if the model is there, which is nobody's choice
            around(module.BaseTuner, "inject_adapter")(self._see_loading)
            around(module.PeftModel, "load_adapter")(self._see_loading)

    def end(self) -> bool:
        """True for the one caller that ended it."""
        if is_first := self._ending.acquire(blocking=False):
            self._patch.undo()
        return is_first

    def _end_before(self, original: Original, /, *arguments: Any, **options: Any) -> Any:
        self.end()
        return original(*arguments, **options)

    def _see_question(self, original: Original) -> Any:
        """The libraries ask too, as they are imported and as they load a model."""
        if not (self._has_asked_for_cuda or self._is_loading or self._backend.is_redirected_to):
            importing = list(getattr(importlib._bootstrap, "_module_locks", ()))
            self._has_asked_for_cuda = DEVICE_AWARE.isdisjoint(name.partition(".")[0] for name in importing)
        return original()

    def _see_move(self, original: Original, /, *arguments: Any, **options: Any) -> Any:
        parsed = original(*arguments, **options)
        if not self._is_loading:
            self._see_place(parsed[0])
        return parsed

    def _see_loading(self, original: Original, /, *arguments: Any, **options: Any) -> Any:
        given = options.get("device", options.get("device_map"))
        for place in given.values() if isinstance(given, Mapping) else [given]:
            self._see_place(place)
        was_loading, self._is_loading = self._is_loading, True
        try:
            return original(*arguments, **options)
        finally:
            self._is_loading = was_loading

    def _see_place(self, place: Any) -> None:
        kind = "cpu" if isinstance(place, int) and place < 0 else str(place).partition(":")[0]
        if kind == self._backend.device_type or (kind == "cpu" and not self._has_asked_for_cuda):
            self.end()

    def _see_layer(self, layer: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if not (layer._parameters and runs_eagerly()):
            return
        with torch._C.DisableTorchFunction():
            weights: list[Any] = list(filter(is_ordinary, layer._parameters.values()))
            given = list(filter(is_ordinary, inputs[:1]))
            if not all(tensor.is_cpu for tensor in given + weights):
                if not all(tensor.is_cpu or tensor.is_meta for tensor in given + weights):
                    self.end()
                return
            self._work += _multiply_adds(layer, weights, *given) if given else 0
        self._calls += 1
        self._calls_by_layer[id(layer)] += 1
        if self._work >= (_LOOPED_WORK if self._calls_by_layer[id(layer)] >= _LOOP else _MUCH_WORK):
            if self.end() and not self._has_chosen_cpu() and self._has_idle_device():
                self._tell()
        elif self._calls >= _MOST_CALLS:
            self.end()

    def _has_chosen_cpu(self) -> bool:
        # Trainer's `use_cpu` and accelerate's `cpu` end up in this state.
        state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
        has_default_device = any(hasattr(mode, "device") for mode in _get_current_function_mode_stack())
        return (
            str(getattr(state, "_shared_state", {}).get("device")).startswith("cpu")
            or os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
            or multiprocessing.parent_process() is not None  # a worker that prepares data
            or (not self._has_asked_for_cuda and (has_default_device or self._backend.is_redirected_to))
        )

    def _has_idle_device(self) -> bool:
        """It starts no driver, which a process that is forked later could then not use."""
        return self._backend.seems_idle() and not torch.cuda.is_initialized()


def _multiply_adds(layer: torch.nn.Module, weights: list[Tensor], given: Tensor) -> int:
    """An estimate for linear, recurrent and convolution layers. A table of embeddings counts nothing."""
    if not (given.is_floating_point() and given.dim() and given.numel()):
        return 0
    features = layer.in_channels if isinstance(layer, torch.nn.modules.conv._ConvNd) else given.shape[-1]
    rows = given.numel() // max(features, 1)
    return (rows + _ROWS_FOR_READING) * sum(weight.numel() for weight in weights if weight.dim() > 1)
