"""Values that the libraries read from the device, each of which drains its queue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, fix, is_older
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# Only the point at which the choice turns depends on it. Apple's chips have from 68 to 819 GB/s.
_BYTES_A_SECOND = 200e9


@fix(
    "experts-decoding",
    "transformers.integrations.moe",
    symptom="A mixture of experts waits for the device twice in each layer, for each generated token.",
    devices="MPS, MLU",
    versions="transformers 5.27 and later",
    upstream=f"{SOURCE}/integrations/moe.py",
)
def experts_decoding(moe: Any, backend: Backend, patch: Patcher) -> None:
    _retire_on_plugins(backend)
    absent_before("transformers", "5.27")
    if backend.device_type in moe._DEVICE_STRATEGIES:
        raise NotNeeded("transformers chooses for this device")
    _retire_with_grouped_kernel(backend)
    from ..._modes import is_ordinary

    patch.set_item(moe._DEVICE_STRATEGIES, backend.device_type, _without_grouped_kernel)

    @patch.around(moe, "get_best_experts_implementation")
    def choose(original: Original, experts: Any, *arguments: Any) -> str:
        # To pick experts from a packed weight would expand them all.
        is_packed = (
            not is_ordinary(experts.down_proj) and experts.down_proj.device.type == backend.device_type
        )
        return "grouped_mm" if is_packed else original(experts, *arguments)


@fix(
    "experts-offsets",
    "transformers.integrations.moe",
    symptom="In training, each layer of experts waits for the device six times, for the same numbers.",
    devices="MPS",
    versions="transformers 5.27 and later, on torch 2.9 and later",
    upstream="https://github.com/pytorch/pytorch/pull/194933",
)
def experts_offsets(moe: Any, backend: Backend, patch: Patcher) -> None:
    if not backend.compiles_each_shape:
        raise NotNeeded("this device's own code may want the offsets on the device")
    absent_before("transformers", "5.27")
    absent_before("torch", "2.9")
    _retire_with_grouped_kernel(backend)
    from ...ops.eager import is_plain
    from ._offsets import on_host

    @patch.around(moe, "_grouped_mm")
    def product(original: Original, rows: Any, weights: Any, offsets: Any) -> Any:
        is_ours = is_plain(backend.device_type, rows, weights)
        return original(rows, weights, on_host(offsets) if is_ours else offsets)


@fix(
    "experts-counting",
    "transformers.integrations.moe",
    symptom="A mixture of experts counts its tokens with a histogram kernel that is very slow.",
    devices="MPS",
    versions="transformers 5.27 and later",
    upstream="https://github.com/pytorch/pytorch/issues/198304",
)
def experts_counting(moe: Any, backend: Backend, patch: Patcher) -> None:
    if not backend.compiles_each_shape:
        raise NotNeeded("no measurement shows that this is slow on this device")
    absent_before("transformers", "5.27")
    from ...ops.eager import is_plain
    from ...ops.replacing import Replacing
    from ...ops.triangular import count_ids

    @patch.around(moe, "grouped_mm_experts_forward", [moe.ExpertsInterface._global_mapping])
    def forward(original: Original, experts: Any, states: Any, *arguments: Any) -> Any:
        if not is_plain(backend.device_type, states):
            return original(experts, states, *arguments)
        with Replacing({moe.torch.histc: count_ids}):
            return original(experts, states, *arguments)


def _without_grouped_kernel(device: object) -> tuple[float, bool]:
    return _BYTES_A_SECOND, False


def _retire_with_grouped_kernel(backend: Backend) -> None:
    from ...backends.probes import has_kernel

    if not is_older("torch", "2.9") and has_kernel("_grouped_mm", backend.device_type):
        raise NotNeeded("this device has a kernel for grouped products")


def _retire_on_plugins(backend: Backend) -> None:
    if not backend.is_known_upstream:
        raise NotNeeded("a plug-in may run the operators that this needs on the CPU")
