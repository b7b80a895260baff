"""Memory figures, errors and copies in accelerate."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ...patching import Condition, NotNeeded, Original, Patcher, absent_before, fix
from .._conditions import UNKNOWN_UPSTREAM

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils"
# What both libraries leave a single numbered card for the model; the rest is for activations.
_SHARE_FOR_WEIGHTS = 0.9


@fix(
    "out-of-memory-errors",
    "accelerate.utils.memory",
    prevents="out of memory",
    symptom="Automatic batch size crashes on an out-of-memory error instead of trying a smaller batch.",
    upstream=f"{_SOURCE}/memory.py",
)
def out_of_memory_errors(memory: Any, backend: Backend, patch: Patcher) -> None:
    known = [memory.should_reduce_batch_size(RuntimeError(text)) for text in backend.out_of_memory_texts]
    if backend.is_known_upstream and all(known):
        raise NotNeeded("accelerate knows this device's messages")

    @patch.around(memory, "should_reduce_batch_size")
    def should_reduce(original: Original, exception: Exception) -> bool:
        return backend.is_out_of_memory(exception) or original(exception)


@fix(
    "clear-device-cache",
    "accelerate.utils.memory",
    prevents="out of memory",
    symptom="clear_device_cache and free_memory leave the device's cache full.",
    upstream=f"{_SOURCE}/memory.py",
    when=[UNKNOWN_UPSTREAM],
    releases={"accelerate": "<1.16"},
)
def clear_device_cache(memory: Any, backend: Backend, patch: Patcher) -> None:
    if not hasattr(backend.module, "empty_cache"):
        raise NotNeeded("this device has no cache to empty")

    @patch.around(memory, "clear_device_cache")
    def clear(original: Original, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        backend.empty_cache()


@fix(
    "device-map-shared-memory",
    "accelerate.utils.modeling",
    "transformers.integrations.accelerate",
    prevents="out of memory",
    symptom='device_map="auto" counts all free RAM as the GPU\'s, so a large model swaps or fails to load.',
    upstream=f"{_SOURCE}/modeling.py",
    when=[Condition(lambda backend: backend.shares_host_memory, "this device has memory of its own")],
)
def device_map_shared_memory(module: Any, backend: Backend, patch: Patcher) -> None:
    key = backend.device_type

    if module.__name__.startswith("accelerate"):

        @patch.around(module, "get_max_memory")
        def room(original: Original, max_memory: Any = None) -> Any:
            limits = original(max_memory)
            if max_memory is None and key in limits and (memory := backend.memory()):
                limits[key] = min(limits[key], memory.free)
            return limits

    else:
        absent_before("transformers", "5")
    keep_margin(module, lambda: [key], patch)


def keep_margin(module: Any, places: Callable[[], Iterable[Any]], patch: Patcher) -> None:
    """Leaves room for activations. It sets a limit, so it does nothing if upstream has left room."""

    @patch.around(module, "get_balanced_memory")
    def balanced(original: Original, model: Any, max_memory: Any = None, *rest: Any, **options: Any) -> Any:
        limits = original(model, max_memory, *rest, **options)
        if max_memory is None and (ours := limits.keys() & places()):
            rooms = module.get_max_memory()
            limits |= {at: int(min(limits[at], rooms[at] * _SHARE_FOR_WEIGHTS)) for at in ours}
        return limits


@fix(
    "blocking-copies",
    "accelerate.utils.modeling",
    "accelerate.utils.operations",
    prevents="wrong results",
    symptom="Weights and batches copied with non_blocking=True can arrive as garbage, with no error.",
    upstream="https://github.com/huggingface/diffusers/issues/13227",
    when=[
        Condition(
            lambda backend: not backend.copies_safely_without_blocking,
            "this device keeps a copy's source alive",
        )
    ],
)
def blocking_copies(module: Any, backend: Backend, patch: Patcher) -> None:
    name = "send_to_device"
    if not module.__name__.endswith("operations"):
        absent_before("accelerate", "1.9")
        name = "set_module_tensor_to_device"
    parameters = list(inspect.signature(getattr(module, name)).parameters)

    @patch.around(module, name)
    def copy(original: Original, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(parameters, arguments, strict=False)) | options
        if given.get("non_blocking") and backend.owns(given.get("device")):
            return original(**given | {"non_blocking": False})
        return original(*arguments, **options)
