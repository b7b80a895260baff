"""Choosing the device and the card in transformers."""

from __future__ import annotations

import contextvars
import os
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import NotNeeded, Original, Patcher, absent_before, fix

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers"


@fix(
    "hub-kernels",
    "transformers.modeling_utils",
    symptom='Loading a model onto the device, or training one moved there, raises "Unsupported device type".',
    devices="MLU, plug-ins",
    versions="transformers 5.25 and later",
    upstream=f"{_SOURCE}/integrations/hub_kernels.py",
)
def hub_kernels(modeling: Any, backend: Backend, patch: Patcher) -> None:
    absent_before("transformers", "5.25")
    if not modeling.is_kernels_available() or _kernels_accepts(backend.device_type):
        raise NotNeeded("the kernels package is not installed, or accepts this device")
    model_class = modeling.PreTrainedModel
    is_unasked = contextvars.ContextVar("kernels_are_unasked", default=False)

    @patch.around(model_class, "from_pretrained")
    def from_pretrained(original: Original, *arguments: Any, **options: Any) -> Any:
        token = is_unasked.set(options.get("use_kernels") is None and options.get("kernel_config") is None)
        try:
            return original(*arguments, **options)
        finally:
            is_unasked.reset(token)

    @patch.around(model_class, "set_use_kernels")
    def set_use_kernels(original: Original, self: Any, use_kernels: bool, *rest: Any, **options: Any) -> Any:
        if is_unasked.get() and is_on_device(self):
            use_kernels = False
        return original(self, use_kernels, *rest, **options)

    @patch.around(model_class, "train")
    def train(original: Original, self: Any, mode: bool = True) -> Any:
        if self.use_kernels and is_on_device(self):  # it was loaded on the CPU, and has been moved since
            self._kernels_device = "cpu"  # taking kernels out also asks for a device that `kernels` knows
            self.reset_kernels()
            del self._kernels_device
        return original(self, mode)

    def is_on_device(model: Any) -> bool:
        # Offloaded weights are on `meta`, and only the map says where they will run.
        places = [weight.device for weight in model.parameters()]
        return any(map(backend.owns, [*places, *(getattr(model, "hf_device_map", None) or {}).values()]))


def _kernels_accepts(device_type: str) -> bool:
    import kernels
    import torch

    try:
        kernels.kernelize(torch.nn.Module(), device=device_type, mode=kernels.Mode.INFERENCE)
    except ValueError:
        return False
    return True


@fix(
    "tensor-parallel-backend",
    "transformers.distributed.utils",
    symptom='Tensor parallelism raises "No distributed backend found".',
    devices="MLU",
    versions="transformers 5.19 and later",
    upstream=f"{_SOURCE}/distributed/utils.py",
)
def tensor_parallel_backend(distributed: Any, backend: Backend, patch: Patcher) -> None:
    absent_before("transformers", "5.19")
    if backend.distributed_backend is None or backend.device_type in distributed.DISTRIBUTED_BACKEND_MAP:
        raise NotNeeded("transformers knows the device's backend, or there is none")
    patch.set_item(distributed.DISTRIBUTED_BACKEND_MAP, backend.device_type, backend.distributed_backend)


@fix(
    "device-map-rank",
    "transformers.integrations.accelerate",
    symptom="With the bare device name as device_map, every process loads onto card 0.",
    devices="MLU",
    versions="transformers 5",
    upstream=f"{_SOURCE}/integrations/accelerate.py",
)
def device_map_rank(integration: Any, backend: Backend, patch: Patcher) -> None:
    if backend.distributed_backend is None or backend.poses_as_cuda:
        raise NotNeeded("the device serves one process, or gets its rank as CUDA does")
    absent_before("transformers", "5")

    @patch.around(integration, "check_and_set_device_map")
    def with_rank(original: Original, device_map: Any) -> Any:
        if device_map == backend.device_type and "LOCAL_RANK" in os.environ and backend.card_count() > 1:
            device_map = f"{device_map}:{int(os.environ['LOCAL_RANK'])}"
        return original(device_map)


@fix(
    "idle-cards-notice",
    "transformers.trainer",
    symptom="One process trains on one card of several, where CUDA would use them all, and does not say so.",
    devices="MLU",
    versions="all",
    upstream=f"{_SOURCE}/training_args.py",
)
def idle_cards_notice(trainer: Any, backend: Backend, patch: Patcher) -> None:
    if backend.poses_as_cuda or backend.distributed_backend is None:
        raise NotNeeded("Trainer uses every card, or no launcher could")

    @patch.around(trainer.Trainer, "train")
    def train(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        is_alone = self.args.world_size == 1 and not self.is_model_parallel
        if is_alone and backend.owns(self.args.device) and (cards := backend.card_count()) > 1:
            warn_once(
                f"this process trains on one of {cards} {backend.name} cards, so its total batch is smaller "
                f"than it would be on {cards} CUDA cards. Start it with `accelerate launch` to use them all."
            )
        return original(self, *arguments, **options)
