"""Calls of torch's attention that go to our kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


def take_sdpa(name: str, backend: Backend, patch: Patcher) -> None:
    import torch

    from ...attention.routing import reasons, route

    patch.set_item(reasons, name, backend.device_type)
    patch.around(torch.nn.functional, "scaled_dot_product_attention")(route.sdpa)


@fix(
    "sdpa-memory",
    "torch",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
    prevents="out of memory",
    symptom="Attention that the device cannot fuse keeps every score matrix, and runs out of memory.",
    upstream="https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/transformers/attention.cpp",
)
def memory(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "torch":
        take_sdpa("sdpa-memory", backend, patch)
    else:
        from ...attention.routing.running import record_models

        is_diffusers = module.__name__.startswith("diffusers")
        record_models(module.ModelMixin if is_diffusers else module.PreTrainedModel, patch)
