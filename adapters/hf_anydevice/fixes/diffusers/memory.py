"""Offloading and quantizing in diffusers."""

from __future__ import annotations

import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Condition, Original, Patcher, fix
from .._conditions import NOT_CUDA
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

_CANNOT_COPY_ON_A_STREAM = Condition(
    lambda backend: (
        not (backend.is_known_upstream and backend.pins_memory and backend.copies_safely_without_blocking)
    ),
    "this device copies on a stream, from pinned memory",
)


@fix(
    "group-offloading",
    "diffusers.hooks.group_offloading",
    prevents="errors",
    symptom="Group offloading raises with use_stream=True, and with non_blocking=True computes on garbage.",
    upstream=f"{SOURCE}/hooks/group_offloading.py",
    when=[_CANNOT_COPY_ON_A_STREAM],
    releases={"diffusers": ">=0.33"},
)
def group_offloading(offloading: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(offloading, "apply_group_offloading")
    def offload(original: Original, model: Any, onload_device: Any, **options: Any) -> Any:
        if backend.owns(onload_device):
            if options["use_stream"]:
                warn_once(f"{backend.name} cannot copy while it computes, so use_stream=True is left out.")
            options |= {
                name: False for name in ("use_stream", "record_stream", "non_blocking") if name in options
            }
        return original(model, onload_device, **options)


@fix(
    "pipeline-offloading",
    "diffusers.pipelines.*",
    prevents="errors",
    symptom="enable_model_cpu_offload() asks for CUDA in AudioLDM 2, and in every pipeline of old releases.",
    upstream="https://github.com/huggingface/diffusers/issues/4197",
    when=[NOT_CUDA],
)
def pipeline_offloading(module: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    def offload(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        if options["device"] == "cuda" and not torch.cuda.is_available() and backend.is_available():
            options["device"] = backend.device_type
        return original(self, *arguments, **options)

    for pipeline in list(vars(module).values()):
        if issubclass(type(pipeline), type) and pipeline.__module__ == module.__name__:
            for name in ("enable_model_cpu_offload", "enable_sequential_cpu_offload"):
                if _defaults_to_cuda(vars(pipeline).get(name)):
                    patch.around(pipeline, name)(offload)


def _defaults_to_cuda(method: object) -> bool:
    device = inspect.signature(method).parameters.get("device") if inspect.isfunction(method) else None
    return device is not None and device.default == "cuda"


@fix(
    "diffusers-bitsandbytes",
    "diffusers.quantizers.bitsandbytes.bnb_quantizer",
    prevents="errors",
    symptom='Quantizing a diffusion model with bitsandbytes raises "No GPU found".',
    upstream=f"{SOURCE}/quantizers/bitsandbytes/bnb_quantizer.py",
    when=[NOT_CUDA],
    releases={"diffusers": ">=0.31"},
)
def bitsandbytes(quantizers: Any, backend: Backend, patch: Patcher) -> None:
    from ...backends import best_device

    torch = quantizers.torch

    class TorchWithThisDevice:
        """The quantizers ask `torch.cuda` only whether there is a GPU, and which."""

        def __getattr__(self, name: str) -> Any:
            if name == "cuda" and backend.is_available():
                return SimpleNamespace(is_available=backend.is_available, current_device=best_device)
            return getattr(torch, name)

    def place(original: Original, self: Any, device_map: Any) -> Any:
        is_open = device_map is None and backend.is_available()
        return original(
            self, {"": str(torch.empty(0, device=best_device()).device)} if is_open else device_map
        )

    patch.set(quantizers, "torch", TorchWithThisDevice())
    for quantizer in (quantizers.BnB4BitDiffusersQuantizer, quantizers.BnB8BitDiffusersQuantizer):
        if "update_device_map" in vars(quantizer):
            patch.around(quantizer, "update_device_map")(place)
