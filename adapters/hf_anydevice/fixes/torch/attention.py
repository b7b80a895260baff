"""Calls of torch's attention that go to our kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/pytorch/pytorch/blob/main"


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
    upstream=f"{_SOURCE}/aten/src/ATen/native/transformers/attention.cpp",
)
def memory(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "torch":
        take_sdpa("sdpa-memory", backend, patch)
    else:
        from ...attention.routing.running import record_models

        is_diffusers = module.__name__.startswith("diffusers")
        record_models(module.ModelMixin if is_diffusers else module.PreTrainedModel, patch)


@fix(
    "sdpa-kernel-choice",
    "torch",
    prevents="errors",
    symptom='Code that allows only a fused kernel for attention stops with "No available kernel".',
    upstream=f"{_SOURCE}/torch/nn/attention/__init__.py",
)
def kernel_choice(torch: Any, backend: Backend, patch: Patcher) -> None:
    take_sdpa("sdpa-kernel-choice", backend, patch)


@fix(
    "flex-attention",
    "torch.nn.attention.flex_attention",
    prevents="errors",
    symptom="Flex attention refuses the device or gradients on it, or needs a compiler that it lacks.",
    upstream=f"{_SOURCE}/torch/nn/attention/flex_attention.py",
    releases={"torch": ">=2.6"},
)
def flex_attention(flex: Any, backend: Backend, patch: Patcher) -> None:
    from ...attention.flex import route
    from ...attention.routing import reasons

    patch.set_item(reasons, "flex-attention", backend.device_type)
    patch.around(flex, "flex_attention")(route.flex_attention)
    patch.around(flex, "create_block_mask")(route.create_block_mask)
