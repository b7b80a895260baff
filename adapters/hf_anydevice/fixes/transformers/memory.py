"""Memory figures and caches in Trainer and in generation."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

from ...patching import (
    Condition,
    NotNeeded,
    Original,
    Patcher,
    fix,
    is_older,
)
from .._conditions import ABSENT_FROM_OLD_LISTS, NOT_CUDA
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# A cache within this share of the device's memory is worth more full than empty.
_CACHE_SHARE = 0.25


@fix(
    "trainer-memory-metrics",
    "transformers.trainer_utils",
    prevents="errors",
    symptom="With skip_memory_metrics=False, log_metrics raises TypeError, or the device is left out.",
    upstream=f"{SOURCE}/trainer_utils.py",
    when=[ABSENT_FROM_OLD_LISTS],
)
def trainer_memory_metrics(trainer_utils: Any, backend: Backend, patch: Patcher) -> None:
    if not backend.is_known_upstream and not hasattr(backend.module, "memory_allocated"):
        raise NotNeeded("this device has no memory figures")
    tracker_class = trainer_utils.TrainerMemoryTracker

    # `start` reads its caller's name and so cannot be wrapped. It ends by calling this method, and the
    # thread that it starts calls it over and over, which finds the peak where the runtime keeps none.
    @patch.around(tracker_class, "cpu_mem_used")
    def sample(original: Original, self: Any) -> int:
        if (
            self.cur_stage is not None
            and backend.is_available()
            and (now := backend.allocated_memory()) is not None
        ):
            if "_device_stage" not in vars(self):
                backend.reset_peak_memory()
            running = vars(self).setdefault("_device_stage", {"begin": now, "peak": now})
            running["peak"] = max(running["peak"], now)
        return original(self)

    @patch.around(tracker_class, "stop")
    def stop(original: Original, self: Any, stage: str) -> None:
        original(self, stage)
        if self.cur_stage is None and (running := vars(self).pop("_device_stage", None)):
            end = backend.allocated_memory() or 0
            peak = max(running["peak"], backend.peak_memory() or 0, end)
            figures = {
                "begin": running["begin"],
                "end": end,
                "alloc": end - running["begin"],
                "peaked": peak - end,
            }
            vars(self).setdefault("gpu", {})[stage] = figures

    @patch.around(tracker_class, "update_metrics")
    def update_metrics(original: Original, self: Any, stage: str, metrics: dict[str, Any]) -> None:
        import torch

        # The tracker reports its `gpu` figures only if it found a device itself.
        found = getattr(self, "torch", None)
        self.torch = found or (torch if "init" in getattr(self, "gpu", ()) else None)
        try:
            original(self, stage, metrics)
        finally:
            self.torch = found


@fix(
    "evaluation-cache",
    "transformers.trainer",
    prevents="out of memory",
    symptom="eval_accumulation_steps and batch_eval_metrics never empty the device's cache, however large.",
    upstream=f"{SOURCE}/trainer.py",
    when=[NOT_CUDA],
)
def evaluation_cache(trainer: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if not hasattr(backend.module, "empty_cache"):
        raise NotNeeded("this device has no cache to empty")

    # Only within Trainer's loop: scripts call it at every step, which on MPS would drop the compiled graphs.
    evaluating_on: contextvars.ContextVar[Any] = contextvars.ContextVar("evaluating_on", default=None)

    @patch.around(trainer.Trainer, "evaluation_loop")
    def evaluate(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        token = evaluating_on.set(self.args.device)
        try:
            return original(self, *arguments, **options)
        finally:
            evaluating_on.reset(token)

    @patch.around(torch.cuda, "empty_cache")
    def empty_cache(original: Original) -> None:
        original()
        if not torch.compiler.is_compiling() and backend.owns(device := evaluating_on.get()):
            cached, total = backend.cached_memory(), backend.total_memory(device)
            if cached is None or total is None or cached > total * _CACHE_SHARE:
                backend.empty_cache()


@fix(
    "pinned-memory",
    "transformers.training_args",
    prevents="confusion",
    symptom="Every data loader warns, or raises, about pinned memory.",
    upstream=f"{SOURCE}/training_args.py",
    when=[
        Condition(
            lambda backend: not (backend.is_known_upstream and backend.pins_memory), "this device pins memory"
        )
    ],
)
def pinned_memory(training_args: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(training_args.TrainingArguments, "__post_init__")
    def post_init(original: Original, self: Any) -> None:
        original(self)
        if self.dataloader_pin_memory and backend.is_available() and not backend.pins_memory:
            self.dataloader_pin_memory = False


@fix(
    "continuous-batching-memory",
    "transformers.generation.continuous_batching.utils",
    "transformers.generation.continuous_batching.requests",
    prevents="out of memory",
    symptom="Continuous batching sizes its cache from the host's memory, from mixed-up figures, or raises.",
    upstream=f"{SOURCE}/generation/continuous_batching/utils.py",
    when=[NOT_CUDA],
    releases={"transformers": ">=4.57"},
    releases_on={"mps": {"transformers": "<5.11"}},
)
def continuous_batching_memory(module: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if module.__name__.endswith("requests") != is_older("transformers", "5.21"):
        raise NotNeeded("this release asks in another module")
    if not backend.is_known_upstream and not hasattr(backend.module, "mem_get_info"):
        raise NotNeeded("this device has no memory figures")

    @patch.around(module, "get_device_and_memory_breakdown")
    def figures(original: Original) -> tuple[Any, int, int, int]:
        if not backend.is_available() or (memory := backend.memory()) is None:
            return original()
        used = memory.total - memory.free
        return torch.device(backend.device_type), memory.total, used, used
