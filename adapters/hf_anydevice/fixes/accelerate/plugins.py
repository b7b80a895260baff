"""Makes accelerate choose a plug-in's device, and ask the plug-in about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Original, Patcher, fix, is_older
from .._conditions import PLUGIN, imported_plugin
from .memory import keep_margin

if TYPE_CHECKING:
    from ...backends import Backend, Generic

_SOURCE = "https://github.com/huggingface/accelerate/blob/main/src/accelerate"


@fix(
    "plugin-accelerator-module",
    "accelerate.utils.imports",
    prevents="errors",
    symptom='Trainer and Accelerator.free_memory stop at an internal assertion: "not a DeviceAllocator".',
    upstream=f"{_SOURCE}/utils/imports.py",
    when=[PLUGIN],
    releases={"accelerate": ">=1.16"},
)
def prefer_the_plugins_module(imports: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    from ... import backends

    plugin = imported_plugin()

    @patch.around(imports, "get_torch_accelerator_backend")
    def get_backend(original: Original, check_available: bool = True) -> tuple[str | None, Any]:
        if not check_available:  # asked before a fork, so the driver must stay untouched
            return original(check_available)
        device_type = plugin.device_type if plugin.is_available() else backends.best_device().type
        return (None, None) if device_type == "cpu" else (device_type, getattr(torch, device_type))


@fix(
    "plugin-accelerator-device",
    "accelerate.state",
    prevents="slowness",
    symptom="Accelerator stays on the CPU without a word, or takes a software renderer before a GPU.",
    upstream=f"{_SOURCE}/state.py",
    when=[PLUGIN],
)
def choose_the_plugin(state: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()

    @patch.around(state.PartialState, "default_device")
    def default_device(original: Original, self: Any) -> Any:
        return plugin.default_device() if plugin.is_available() else original(self)


@fix(
    "plugin-device-map",
    "accelerate.utils.modeling",
    prevents="slowness",
    symptom='device_map="auto" puts the whole model on the CPU.',
    upstream=f"{_SOURCE}/utils/modeling.py",
    when=[PLUGIN],
)
def offer_the_plugins_memory(modeling: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()

    @patch.around(modeling, "get_max_memory")
    def get_max_memory(original: Original, max_memory: dict[Any, Any] | None = None) -> dict[Any, Any]:
        if not plugin.is_available():
            return original(max_memory)
        if max_memory is None:
            host = {place: room for place, room in original().items() if not isinstance(place, int)}
            return {card: _room_on(plugin, card) for card in plugin.cards} | host
        # Callers count on the sizes in their own dictionary becoming numbers.
        for place, room in max_memory.items():
            max_memory[place] = modeling.convert_file_size_to_int(room) if isinstance(room, str) else room
        # Older releases would warn that the cards do not exist.
        cards = sorted(place for place in max_memory if place in range(plugin.card_count()))
        others = original({place: room for place, room in max_memory.items() if place not in cards})
        return {card: max_memory[card] for card in cards} | others

    if is_older("accelerate", "1.16"):
        keep_margin(modeling, lambda: plugin.cards, patch)


def _room_on(plugin: Generic, card: int) -> int:
    import psutil
    import torch

    if (memory := plugin.memory(card)) is not None:
        return memory.free
    # Half, because a plain allocator may round every block up to a power of two.
    total = plugin.total_memory(torch.device(plugin.device_type, card))
    guess = "half of the card's" if total else "as much as the host's"
    warn_once(
        f"the {plugin.device_type} plug-in does not say how much memory is free, so device_map takes it to "
        f'be {guess}. To set the sizes, pass max_memory={{{card}: "4GiB", "cpu": "16GiB"}}.'
    )
    return total // 2 if total else psutil.virtual_memory().available
