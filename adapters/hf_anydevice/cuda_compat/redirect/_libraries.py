"""Translates the device arguments that a library reads by itself, before any tensor is moved."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from ...patching import Patcher
from ._nvidia_only import refuse_cuda_sources

if TYPE_CHECKING:
    from ._devices import Devices

_Adapter = Callable[[ModuleType, "Devices", Patcher], None]
_PARAMETERS = ("device", "device_map", "execution_device", "main_device", "onload_device", "torch_device")


def _translating(*paths: str) -> _Adapter:
    def adapt(module: ModuleType, devices: Devices, patch: Patcher) -> None:
        from ._devices import rewrite_arguments

        for path in paths:
            holder, _, name = path.rpartition(".")
            owner = getattr(module, holder) if holder else module
            rewrite_arguments(patch, owner, name, **dict.fromkeys(_PARAMETERS, devices.like))

    return adapt


def _adapt_compiler(module: ModuleType, devices: Devices, patch: Patcher) -> None:
    """torch.compile must take each wrapper for the operator that it stands for, and never trace it."""
    from ._tensors import factories, widening_methods

    skip_code = importlib.import_module("torch._dynamo.eval_frame").skip_code
    tensor = importlib.import_module("torch").Tensor
    methods = ((tensor, name) for name in ("to", "cuda", "type", *widening_methods(devices)))
    for owner, name in (*factories(), *methods):
        wrapper = getattr(owner, name)
        skip_code(wrapper.__code__)
        module.allow_in_graph(wrapper)  # a method too, since a function mode is handed it as a function
    # The tensors that it traces with have a `cuda` of their own.
    functional = importlib.import_module("torch._subclasses.functional_tensor")
    patch.set(functional.FunctionalTensor, "cuda", tensor.cuda)


ADAPTERS: dict[str, _Adapter] = {
    "accelerate.big_modeling": _translating(
        "cpu_offload",
        "cpu_offload_with_hook",
        "disk_offload",
        "dispatch_model",
        "load_checkpoint_and_dispatch",
    ),
    "accelerate.utils.modeling": _translating("load_checkpoint_in_model", "set_module_tensor_to_device"),
    "diffusers.hooks.group_offloading": _translating("apply_group_offloading"),
    "peft.peft_model": _translating("PeftModel.from_pretrained", "PeftModel.load_adapter"),
    "safetensors.torch": _translating("load_file"),
    "torch._dynamo": _adapt_compiler,
    "torch.utils.cpp_extension": refuse_cuda_sources,
    "transformers.modeling_utils": _translating("PreTrainedModel.from_pretrained"),
    "transformers.pipelines.base": _translating("Pipeline.__init__"),
}
