"""Makes transformers choose a plug-in's device, and an optimizer that runs on it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, fix
from .._conditions import PLUGIN, imported_plugin

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/main/src/transformers"


@fix(
    "plugin-trainer-device",
    "transformers.training_args",
    prevents="slowness",
    symptom="TrainingArguments answers with the CPU while Accelerator uses the device.",
    upstream=f"{_SOURCE}/training_args.py",
    when=[PLUGIN],
)
def follow_accelerate(training_args: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()

    @patch.around(training_args.TrainingArguments, "_setup_devices")
    def setup_devices(original: Original, self: Any) -> Any:
        device = original(self)
        # accelerate's choice has heeded ACCELERATE_USE_CPU and ACCELERATE_TORCH_DEVICE.
        chosen = getattr(self.distributed_state, "device", None)
        if self.use_cpu or chosen is None or not plugin.owns(chosen):
            return device
        self._n_gpu = 1
        return chosen


@fix(
    "plugin-pipeline-device",
    "transformers.pipelines.base",
    prevents="slowness",
    symptom="A pipeline runs on the CPU, or sends its inputs there while the model is on the device.",
    upstream=f"{_SOURCE}/pipelines/base.py",
    when=[PLUGIN],
)
def place_pipelines(pipelines: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    plugin = imported_plugin()
    signature = inspect.signature(pipelines.Pipeline.__init__)

    @patch.around(pipelines.Pipeline, "__init__")
    def initialise(original: Original, *arguments: Any, **options: Any) -> None:
        call = signature.bind(*arguments, **options)
        model, device = call.arguments["model"], call.arguments.get("device")
        is_open = device is None or (isinstance(device, int) and device >= 0)
        if not (is_open and isinstance(model, torch.nn.Module) and plugin.is_available()):
            return original(*arguments, **options)
        if getattr(model, "hf_device_map", None) is not None:
            with _cards_named(model, plugin.device_type):
                return original(*arguments, **options)
        call.arguments["device"] = (
            plugin.default_device() if device is None else torch.device(plugin.device_type, device)
        )
        return original(*call.args, **call.kwargs)


@fix(
    "plugin-listed-device",
    "transformers.utils",
    prevents="confusion",
    symptom="get_available_devices() leaves the device out.",
    upstream=f"{_SOURCE}/utils/__init__.py",
    when=[PLUGIN],
)
def list_the_plugin(utils: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()

    @patch.around(utils, "get_available_devices")
    def get_available_devices(original: Original) -> frozenset[str]:
        return original() | {plugin.device_type} if plugin.is_available() else original()


@fix(
    "plugin-default-optimizer",
    "transformers.training_args",
    prevents="errors",
    symptom="The default optimizer needs a fused kernel, so each step raises or crosses to the CPU.",
    upstream=f"{_SOURCE}/training_args.py",
    when=[PLUGIN],
)
def unfuse_the_optimizer(training_args: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()
    names = training_args.OptimizerNames
    if training_args.TrainingArguments.optim != names.ADAMW_TORCH_FUSED:
        raise NotNeeded("the default optimizer is not fused")
    if plugin.fuses_adamw():
        raise NotNeeded("the plug-in has a fused AdamW")

    @patch.around(training_args.TrainingArguments, "__post_init__")
    def post_init(original: Original, self: Any) -> None:
        original(self)
        # The default cannot be told from the same name typed out; both get the same update, unfused.
        if self.optim == names.ADAMW_TORCH_FUSED and plugin.owns(self.device):
            self.optim = names.ADAMW_TORCH


@contextlib.contextmanager
def _cards_named(model: Any, device_type: str) -> Iterator[None]:
    """A pipeline takes its device from the model's map, and reads a bare number there as NVIDIA's card."""
    device_map = model.hf_device_map
    model.hf_device_map = {
        part: f"{device_type}:{place}" if isinstance(place, int) else place
        for part, place in device_map.items()
    }
    try:
        yield
    finally:
        model.hf_device_map = device_map
