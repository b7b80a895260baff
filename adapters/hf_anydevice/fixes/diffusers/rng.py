"""Noise from a generator that is on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import NOT_CUDA
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "diffusers-generator",
    "diffusers.utils.torch_utils",
    prevents="errors",
    symptom="Some pipelines draw their noise on the CPU, and raise when given a generator of the device.",
    upstream=f"{SOURCE}/pipelines/ddpm/pipeline_ddpm.py",
    when=[NOT_CUDA],
)
def generator(torch_utils: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(torch_utils, "randn_tensor")
    def draw(original: Original, shape: Any, generator: Any, device: Any, **options: Any) -> Any:
        first = generator[0] if isinstance(generator, list) and generator else generator
        if backend.owns(device) or not backend.owns(getattr(first, "device", None)):
            return original(shape, generator=generator, device=device, **options)
        return original(shape, generator=generator, device=first.device, **options).to(device or "cpu")
