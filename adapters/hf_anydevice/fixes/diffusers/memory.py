"""Offloading and quantizing in diffusers."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import NotNeeded, Original, Patcher, absent_before, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "group-offloading",
    "diffusers.hooks.group_offloading",
    symptom="Group offloading raises with use_stream=True, and with non_blocking=True computes on garbage.",
    devices="MPS, plug-ins",
    versions="diffusers 0.33 and later",
    upstream=f"{SOURCE}/hooks/group_offloading.py",
)
def group_offloading(offloading: Any, backend: Backend, patch: Patcher) -> None:
    if backend.is_known_upstream and backend.pins_memory and backend.copies_safely_without_blocking:
        raise NotNeeded("this device copies on a stream, from pinned memory")
    absent_before("diffusers", "0.33")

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
    "diffusers-bitsandbytes",
    "diffusers.quantizers.bitsandbytes.bnb_quantizer",
    symptom='Quantizing a diffusion model with bitsandbytes raises "No GPU found".',
    devices="MPS, MLU, plug-ins",
    versions="diffusers 0.31 and later",
    upstream=f"{SOURCE}/quantizers/bitsandbytes/bnb_quantizer.py",
)
def bitsandbytes(quantizers: Any, backend: Backend, patch: Patcher) -> None:
    if backend.poses_as_cuda:
        raise NotNeeded("diffusers takes this device for CUDA")
    absent_before("diffusers", "0.31")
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
