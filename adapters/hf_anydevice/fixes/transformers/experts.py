"""Mixtures of experts, which wait for the device or take a slow kernel in each layer."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...patching import Condition, NotNeeded, Original, Patcher, fix, is_older
from .._conditions import COMPILES_EACH_SHAPE, NOT_CUDA
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


def _lacks_grouped_kernel(backend: Backend) -> bool:
    from ...backends.probes import has_kernel

    return is_older("torch", "2.9") or not has_kernel("_grouped_mm", backend.device_type)


_NO_GROUPED_KERNEL = Condition(
    _lacks_grouped_kernel, "this device has a kernel for grouped products", "grouped products have no kernel"
)


@fix(
    "experts-decoding",
    "transformers.integrations.moe",
    prevents="slowness",
    symptom="A mixture of experts waits for the device twice in each layer, for each generated token.",
    upstream=f"{SOURCE}/integrations/moe.py",
    when=[
        NOT_CUDA,
        Condition(lambda backend: backend.is_known_upstream, "a plug-in may run the other way on the CPU"),
        _NO_GROUPED_KERNEL,
    ],
    releases={"transformers": ">=5.27"},
)
def experts_decoding(moe: Any, backend: Backend, patch: Patcher) -> None:
    if backend.device_type in moe._DEVICE_STRATEGIES:
        raise NotNeeded("transformers chooses for this device")
    from ..._modes import is_ordinary

    # transformers estimates which way is faster from the bandwidth, and whether there is a grouped kernel.
    strategy = functools.cache(lambda _: (backend.memory_bandwidth(), False))  # asked in every layer
    patch.set_item(moe._DEVICE_STRATEGIES, backend.device_type, strategy)

    @patch.around(moe, "get_best_experts_implementation")
    def choose(original: Original, experts: Any, states: Any, chosen: Any, *others: Any) -> str:
        best, stack = original(experts, states, chosen, *others), experts.down_proj
        if best == "grouped_mm" or stack.device.type != backend.device_type:
            return best
        # The other way copies an expert for each choice. For a prompt that would be more than the layer
        # holds, and to pick experts from a packed weight would expand them all.
        return best if is_ordinary(stack) and chosen.numel() <= stack.shape[0] else "grouped_mm"


@fix(
    "experts-offsets",
    "transformers.integrations.moe",
    prevents="slowness",
    symptom="In training, each layer of experts waits for the device six times, for the same numbers.",
    upstream="https://github.com/pytorch/pytorch/pull/194933",
    when=[COMPILES_EACH_SHAPE, _NO_GROUPED_KERNEL],
    releases={"transformers": ">=5.27", "torch": ">=2.9"},
)
def experts_offsets(moe: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops.eager import is_plain
    from ._experts import on_host

    @patch.around(moe, "_grouped_mm")
    def product(original: Original, rows: Any, weights: Any, offsets: Any) -> Any:
        is_ours = is_plain(backend.device_type, rows, weights)
        return original(rows, weights, on_host(offsets) if is_ours else offsets)


@fix(
    "experts-counting",
    "transformers.integrations.moe",
    prevents="slowness",
    symptom="A mixture of experts counts its tokens with a histogram kernel that is very slow.",
    upstream="https://github.com/pytorch/pytorch/issues/198304",
    when=[COMPILES_EACH_SHAPE],
    releases={"transformers": ">=5.27"},
)
def experts_counting(moe: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops.eager import is_plain
    from ...ops.replacing import Replacing
    from ._experts import count_ids

    @patch.around(moe, "grouped_mm_experts_forward", [moe.ExpertsInterface._global_mapping])
    def forward(original: Original, experts: Any, states: Any, *arguments: Any) -> Any:
        if not is_plain(backend.device_type, states):
            return original(experts, states, *arguments)
        with Replacing({moe.torch.histc: count_ids}):
            return original(experts, states, *arguments)
