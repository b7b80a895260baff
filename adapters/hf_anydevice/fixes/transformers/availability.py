"""Choosing the device and the card in transformers."""

from __future__ import annotations

import contextvars
import os
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import NotNeeded, Original, Patcher, fix
from .._conditions import OWN_DISTRIBUTED_BACKEND
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "hub-kernels",
    "transformers.modeling_utils",
    prevents="errors",
    symptom='Loading a model onto the device, or training one moved there, raises "Unsupported device type".',
    upstream=f"{SOURCE}/integrations/hub_kernels.py",
    releases={"transformers": ">=5.25"},
)
def hub_kernels(modeling: Any, backend: Backend, patch: Patcher) -> None:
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
    import torch

    import kernels

    try:
        kernels.kernelize(torch.nn.Module(), device=device_type, mode=kernels.Mode.INFERENCE)
    except ValueError:
        return False
    return True


@fix(
    "tensor-parallel-backend",
    "transformers.distributed.utils",
    prevents="errors",
    symptom='Tensor parallelism raises "No distributed backend found".',
    upstream=f"{SOURCE}/distributed/utils.py",
    when=[OWN_DISTRIBUTED_BACKEND],
    releases={"transformers": ">=5.19"},
)
def tensor_parallel_backend(distributed: Any, backend: Backend, patch: Patcher) -> None:
    if backend.device_type in distributed.DISTRIBUTED_BACKEND_MAP:
        raise NotNeeded("transformers knows this device's backend")
    patch.set_item(distributed.DISTRIBUTED_BACKEND_MAP, backend.device_type, backend.distributed_backend)


@fix(
    "device-map-rank",
    "transformers.integrations.accelerate",
    prevents="out of memory",
    symptom="With the bare device name as device_map, every process loads onto card 0.",
    upstream=f"{SOURCE}/integrations/accelerate.py",
    when=[OWN_DISTRIBUTED_BACKEND],
    releases={"transformers": ">=5"},
)
def device_map_rank(integration: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(integration, "check_and_set_device_map")
    def with_rank(original: Original, device_map: Any) -> Any:
        if device_map == backend.device_type and "LOCAL_RANK" in os.environ and backend.card_count() > 1:
            device_map = f"{device_map}:{int(os.environ['LOCAL_RANK'])}"
        return original(device_map)


@fix(
    "idle-cards-notice",
    "transformers.trainer",
    prevents="confusion",
    symptom="One process trains on one card of several, where CUDA would use them all, and does not say so.",
    upstream=f"{SOURCE}/training_args.py",
    when=[OWN_DISTRIBUTED_BACKEND],
)
def idle_cards_notice(trainer: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(trainer.Trainer, "train")
    def train(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        is_alone = self.args.world_size == 1 and not self.is_model_parallel
        if is_alone and backend.owns(self.args.device) and (cards := backend.card_count()) > 1:
            warn_once(
                f"this process trains on one of {cards} {backend.name} cards, so its total batch is smaller "
                f"than it would be on {cards} CUDA cards. Start it with `accelerate launch` to use them all."
            )
        return original(self, *arguments, **options)
