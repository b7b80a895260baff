"""The offloaded key-value cache, without CUDA's streams."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix, is_older
from .._conditions import NOT_CUDA

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "offloaded-cache",
    "transformers.cache_utils",
    prevents="errors",
    symptom="Generating with the offloaded cache raises.",
    upstream="https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/cache_utils.py",
    when=[NOT_CUDA],
)
def offloaded_cache(cache_utils: Any, backend: Backend, patch: Patcher) -> None:
    if is_older("transformers", "4.56"):
        _mend_cache_of_lists(cache_utils, backend, patch)
    else:
        _mend_cache_of_layers(cache_utils.Cache, backend, patch)


def _mend_cache_of_layers(cache_class: Any, backend: Backend, patch: Patcher) -> None:
    position = list(inspect.signature(cache_class.__init__).parameters).index("offloading") - 1

    def move(layer: Any, copy: Callable[[], None]) -> None:
        sources = list(vars(layer).values())  # the layer's copies do not block: keep what they read alive
        copy()
        backend.synchronize()
        sources.clear()

    @patch.around(cache_class, "__init__")
    def init(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        offloads = options.get("offloading") or any(arguments[position : position + 1])
        if not (offloads and backend.is_available()):
            original(self, *arguments, **options)
            return
        wrap_update()
        call = inspect.signature(original).bind(self, *arguments, **options)
        call.apply_defaults()
        call.arguments["offloading"] = False  # or it would make a stream
        original(*call.args, **call.kwargs)
        self.offloading, self.only_non_sliding = True, call.arguments["offload_only_non_sliding"]

    @functools.cache
    def wrap_update() -> None:
        """Only once a cache offloads, since every layer calls this method for every token."""
        patch.around(cache_class, "update")(update)

    def update(
        original: Original,
        self: Any,
        key_states: Any,
        value_states: Any,
        layer_idx: int,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if not (self.offloading and backend.is_available()):
            return original(self, key_states, value_states, layer_idx, *rest, **options)
        if layer_idx < len(self.layers):
            move(self.layers[layer_idx], self.layers[layer_idx].prefetch)
        self.offloading = False
        try:
            states = original(self, key_states, value_states, layer_idx, *rest, **options)
        finally:
            self.offloading = True
        move(self.layers[layer_idx], lambda: self.offload(layer_idx, self.only_non_sliding))
        return states


def _mend_cache_of_lists(cache_utils: Any, backend: Backend, patch: Patcher) -> None:
    """Before caches had layer objects, each step of the offloaded one named CUDA."""
    cache_class = cache_utils.OffloadedCache

    def move(cache: Any, layer: int, device: Any) -> None:
        for states in (cache.key_cache, cache.value_cache):
            states[layer] = states[layer].to(device)

    @patch.around(cache_class, "__init__")
    def init(original: Original, self: Any) -> None:
        if not backend.is_available():
            original(self)
            return
        cache_utils.DynamicCache.__init__(self)
        self.original_device, self.beam_idx = [], None

    @patch.around(cache_class, "evict_previous_layer")
    def evict(original: Original, self: Any, layer_idx: int) -> None:
        if not backend.is_available():
            original(self, layer_idx)
        elif len(self) > 1:
            move(self, (layer_idx - 1) % len(self), "cpu")

    @patch.around(cache_class, "__getitem__")
    def fetch(original: Original, self: Any, layer_idx: int) -> Any:
        if layer_idx >= len(self) or not backend.is_available():
            return original(self, layer_idx)
        self.evict_previous_layer(layer_idx)
        device = self.original_device[layer_idx]
        move(self, layer_idx, device)
        beams = slice(None) if self.beam_idx is None else self.beam_idx.to(device)
        return self.key_cache[layer_idx][beams], self.value_cache[layer_idx][beams]
