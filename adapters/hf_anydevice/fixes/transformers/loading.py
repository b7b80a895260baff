"""Loading a model's weights onto the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Condition, Original, Patcher, fix
from .._conditions import NOT_CUDA, NUMBERED_CARDS
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# What the warm-up leaves free on a CUDA card.
_WARM_UP_RESERVE = 1.2 * 2**30


@fix(
    "allocator-warm-up",
    "transformers.modeling_utils",
    prevents="out of memory",
    symptom="A model that fits fails to load: the warm-up asks for one huge block, or for a negative size.",
    upstream=f"{SOURCE}/modeling_utils.py",
    releases={"transformers": ">=4.50"},
    releases_on={"mps": {"transformers": "<5.11"}, "rocm": {"transformers": ">=5.2"}},
)
def allocator_warm_up(modeling: Any, backend: Backend, patch: Patcher) -> None:
    def is_safe(place: Any) -> bool:
        if not backend.owns(place):
            return True
        # Only for a CUDA card is the block sized.
        return backend.poses_as_cuda and (backend.total_memory(place) or 0) > _WARM_UP_RESERVE

    @patch.around(modeling, "caching_allocator_warmup")
    def warm(original: Original, model: Any, expanded_device_map: Any, *rest: Any, **options: Any) -> None:
        safe = set(filter(is_safe, set(expanded_device_map.values())))
        original(
            model, {name: at for name, at in expanded_device_map.items() if at in safe}, *rest, **options
        )


@fix(
    "device-map-cached-memory",
    "transformers.integrations.accelerate",
    prevents="slowness",
    symptom='device_map="auto" counts cached memory as taken, so a second model is offloaded needlessly.',
    upstream=f"{SOURCE}/integrations/accelerate.py",
    when=[NOT_CUDA, NUMBERED_CARDS],
    releases={"transformers": ">=5.4"},
)
def device_map_cached_memory(integration: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(integration, "get_max_memory")
    def with_cache(original: Original, max_memory: Any = None) -> Any:
        limits = original(max_memory)
        if max_memory is None and backend.is_available():
            for card in limits:
                if isinstance(card, int) and (memory := backend.memory(card)):
                    limits[card] = max(limits[card], memory.free)
        return limits


@fix(
    "threaded-loading",
    "transformers.core_model_loading",
    prevents="errors",
    symptom="Loading with a change of dtype can crash Python, as several threads copy to the device at once.",
    upstream="https://github.com/huggingface/transformers/issues/48029",
    when=[
        Condition(
            lambda backend: not backend.copies_safely_from_threads, "several threads may copy to this device"
        )
    ],
    releases={"transformers": ">=5"},
)
def threaded_loading(loading: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(loading, "spawn_materialize")
    def spawn(
        original: Original, thread_pool: Any, tensor: Any, device: Any = None, *rest: Any, **options: Any
    ) -> Any:
        return original(None if backend.owns(device) else thread_pool, tensor, device, *rest, **options)
